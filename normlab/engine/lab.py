"""Runs an example's cases for the search, and decides what counts as a failure."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from normlab.core.cases import Case
from normlab.core.measurement import Measurement
from normlab.core.variety import Search, Space

CERTAINLY = 30  # this far past its limit, a failure is no accident of the seed
OTHER_SEEDS = 2


@dataclass
class Lab:
    measure: Callable[[list[Case]], list[Measurement]]
    shaped: Callable[[Case], Case | None]  # None for sizes or values that the reference refuses
    base: Case  # the example as given
    space: Space
    search: Search = field(default_factory=Search)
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

    def fails(self, case: Case | None) -> bool:
        """Among a hundred cases, one may pass its limit by chance. It would not do so on other values too."""
        for measurement in self.run([case]):
            worst = max((measurement.tensors[name].excess for name in measurement.faulty), default=None)
            if worst is not None and worst <= CERTAINLY and not measurement.having("unwritten"):
                seeds = range(measurement.case.seed + 1, measurement.case.seed + 1 + OTHER_SEEDS)
                return any(self.measure([measurement.case.but(seed=seed)])[0].faulty for seed in seeds)
            return worst is not None
        return False
