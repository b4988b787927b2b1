"""Runs an example's cases for the search, and decides what counts as a failure."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from normlab.core.cases import PLAIN_ATTENTION, Case
from normlab.core.measurement import Comparison, Measurement
from normlab.core.variety import Search, Space

CERTAINLY = 30  # this far past its limit, a failure is no accident of the seed
OTHER_SEEDS = 2
PEAK = 4  # a sound tensor's largest error, over its RMS error


def _is_slight(row: Comparison, usual: Comparison | None) -> bool:
    return bool(usual and row.max_abs and row.max_abs <= PEAK * (usual.limit_rms or 0))


@dataclass
class Lab:
    measure: Callable[[list[Case]], list[Measurement]]
    shaped: Callable[[Case], Case | None]  # None for sizes or values that the reference refuses
    base: Case  # the example as given
    space: Space
    search: Search = field(default_factory=Search)
    start: Case | None = None  # the small case that the others come from
    ran: dict[Case, Measurement] = field(default_factory=dict)

    def sizes(self, case: Case) -> dict[str, int]:
        return self.space.sizes | dict(case.input.sizes)

    def variant(self, case: Case, sizes: dict[str, int] | None = None, **changes: Any) -> Case | None:
        if any(size not in self.search.sizes.get(name, [size]) for name, size in (sizes or {}).items()):
            return None
        every = self.sizes(case) | (sizes or {})
        moved = tuple((name, size) for name, size in every.items() if size != self.space.sizes[name])
        return self.shaped(case.but(sizes=moved, **changes))

    def run(self, cases: Iterable[Case | None]) -> list[Measurement]:
        chosen = list(dict.fromkeys(filter(None, cases)))
        self.ran |= zip(chosen, self.measure(chosen), strict=True)
        return [self.ran[case] for case in chosen]

    def passes(self, case: Case | None) -> bool:
        return any(each.is_right and each.having("ok") for each in self.run([case]))

    def is_let_off(self, failure: Measurement) -> bool:
        return self._is_residue(failure) or self._is_torchs_own(failure)

    def _is_torchs_own(self, failure: Measurement) -> bool:
        """A target that calls torch's fused attention can do nothing about that op's faults."""
        may_be = self.space.has_products and not failure.evidence.launches and failure.case != self.base
        return may_be and self.measure([failure.case.but(steadied=PLAIN_ATTENTION)])[0].is_right

    def _is_residue(self, failure: Measurement) -> bool:
        """At a tiny size a result may cancel, and leave an error that the usual size would be allowed."""
        usual, own = self.sizes(self.start or self.base), self.sizes(failure.case)
        rows = {name: failure.tensors[name] for name in failure.faulty}
        is_finite = all(row.verdict == "wrong" and not row.nan + row.inf for row in rows.values())
        if own == usual or any(own[name] > usual[name] for name in own) or not is_finite:
            return False
        return any(
            all(_is_slight(row, fuller.tensors.get(name)) for name, row in rows.items())
            for fuller in self.run([self.variant(failure.case, usual)])
        )

    def fails(self, case: Case | None) -> bool:
        """Among a hundred cases, one may pass its limit by chance. It would not do so on other values too."""
        for measurement in self.run([case]):
            worst = max((measurement.tensors[name].excess for name in measurement.faulty), default=None)
            if worst is None or self.is_let_off(measurement):
                return False
            if worst <= CERTAINLY and not measurement.having("unwritten"):
                seeds = range(measurement.case.seed + 1, measurement.case.seed + 1 + OTHER_SEEDS)
                return any(self.measure([measurement.case.but(seed=seed)])[0].faulty for seed in seeds)
            return True
        return False
