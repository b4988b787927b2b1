"""What a detector has to work with: small cases of one target, and controls for a failure."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from normlab.core.cases import Case
from normlab.core.measurement import Measurement
from normlab.core.profile import Profile
from normlab.core.variety import Search
from normlab.session.session import Session
from normlab.worker.jobs import Describe

CURED_BY = 30  # an error that falls this far had its cause removed, even if another cause remains
CLEARLY = 2  # this far past the limit, a failure is no accident of the seed or the hardware
MOST_CRASHES = 3  # among the probes. Each costs a new worker, and perhaps a whole time limit


def is_clear(measurement: Measurement) -> bool:
    tensors = [measurement.tensors[name] for name in measurement.faulty]
    return any(tensor.excess > CLEARLY or tensor.far_off for tensor in tensors)


@dataclass
class Trials:
    session: Session
    base: Case  # eager, with plain input; small and in the most exact dtype, where the op allows that
    dtypes: tuple[str, ...]  # those asked for that the target runs in
    huge: bool = False
    on_run: Callable[[], Any] = lambda: None
    search: Search = field(default_factory=Search)
    settled: set[str] = field(default_factory=set)  # tensors that have their finding, and are left out

    def profile_of(self, case: Case) -> Profile:
        return self.session.remembered(Describe(case))

    @property
    def profile(self) -> Profile:
        return self.profile_of(self.base)

    @property
    def bases(self) -> list[Case]:
        """The base in each dtype, since a kernel may have a path of its own for each."""
        return [self.base.but(dtype=dtype) for dtype in dict.fromkeys([self.base.dtype, *self.dtypes])]

    def unsettled(self, measurement: Measurement) -> Measurement:
        tensors = {name: each for name, each in measurement.tensors.items() if name not in self.settled}
        return replace(measurement, tensors=tensors)

    def run(self, case: Case) -> Measurement:
        return self.unsettled(self.session.measure_all([case], on_measured=self.on_run)[0])

    def run_probes(self, cases: Iterable[Case]) -> list[Measurement]:
        return self.session.measure_all(dict.fromkeys(cases), True, self.on_run, MOST_CRASHES)

    def arrays(self, case: Case) -> dict[str, np.ndarray]:
        return {name: array.values for name, array in self.session.tensors(case).items()}

    def passes(self, case: Case, tensors: tuple[str, ...]) -> bool:
        return set(tensors) <= set(self.run(case).having("ok"))

    def vary(self, failure: Measurement, **changes: Any) -> Measurement:
        return self.run(failure.case.but(repeat=False, **changes))

    def cures(self, failure: Measurement, **changes: Any) -> bool:
        """Whether changing this one thing makes the failure go away."""
        control = self.vary(failure, **changes)
        if not failure.ran:  # its one row stands for the whole call
            return control.ran and not control.faulty
        return all(
            self.improved(failure, control, name) for name in failure.faulty or failure.having("raised")
        )

    @staticmethod
    def improved(failure: Measurement, control: Measurement, name: str) -> bool:
        before, after = failure.tensors[name], control.tensors.get(name)
        if after is None:  # an extra output has a row only while it is unwritten
            return (
                control.ran and before.verdict == "unwritten" and before.error_rms is None and not before.nan
            )
        if after.verdict not in ("ok", "wrong"):
            return False
        return after.verdict == "ok" or after.excess * CURED_BY < before.excess < float("inf")
