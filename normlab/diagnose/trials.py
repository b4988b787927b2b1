"""What a detector has to work with: small cases on one target, and controls for a failure."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from normlab.core.cases import Case
from normlab.core.measurement import Measurement
from normlab.session.session import Session

PROBE_SHAPE = (8, 64)
CURED_BY = 30  # an error that falls this far had its cause removed, even if another cause remains


@dataclass
class Trials:
    session: Session
    base: Case  # small, eager, with plain input, in the most exact dtype that the target runs in
    dtypes: tuple[str, ...]  # those asked for that the target runs in
    huge: bool = False
    on_run: Callable[[], Any] = lambda: None

    def run(self, case: Case) -> Measurement:
        self.on_run()
        return self.session.measure(case)

    def passes(self, case: Case, tensors: tuple[str, ...]) -> bool:
        return set(tensors) <= set(self.run(case).having("ok"))

    def vary(self, failure: Measurement, **changes: Any) -> Measurement:
        return self.run(failure.case.but(repeat=False, **changes))

    def cures(self, failure: Measurement, **changes: Any) -> bool:
        """Whether changing this one thing makes the failure go away."""
        control = self.vary(failure, **changes)
        return all(
            self.improved(failure, control, name) for name in failure.faulty or failure.having("raised")
        )

    @staticmethod
    def improved(failure: Measurement, control: Measurement, name: str) -> bool:
        before, after = failure.tensors[name], control.tensors.get(name)
        if after is None or after.verdict not in ("ok", "wrong"):
            return False
        return after.verdict == "ok" or after.excess * CURED_BY < before.excess < float("inf")
