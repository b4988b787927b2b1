"""The search, phase by phase. Each phase starts from cases that passed, so its failures are its own."""

from collections.abc import Iterable
from dataclasses import dataclass

from normlab.core.cases import Case
from normlab.core.measurement import Measurement
from normlab.engine import generating
from normlab.engine.lab import Lab
from normlab.engine.shrinking import Shrunk, shrink

MOST_CONFIRMED = 4  # failures of one phase that are tried on other seeds


@dataclass(frozen=True)
class Failure:
    shrunk: Shrunk
    cases: tuple[Case, ...]  # all that failed in its phase


def search(lab: Lab, dtypes: Iterable[str]) -> list[Failure]:
    failures, axes = list[Failure](), lab.search.axes

    def phase(cases: Iterable[Case | None]) -> list[Measurement]:
        """Gives those that passed."""
        measured = lab.run(cases)
        for each in measured:
            if each.evidence.strays:
                failures.append(Failure(Shrunk(each.case, None), (each.case,)))
        failing = [
            each for each in measured if each.faulty and not (each.evidence.strays or lab.is_let_off(each))
        ]
        failing.sort(key=lambda each: -min(max(row.excess for row in each.tensors.values()), 1e3))
        if first := next((each for each in failing[:MOST_CONFIRMED] if lab.fails(each.case)), None):
            failures.append(Failure(shrink(lab, first.case), tuple(each.case for each in failing)))
        return [each for each in measured if each.is_right]

    start = generating.ground(lab)
    if start.elements > generating.MOST_ELEMENTS or not phase([start]):
        return failures
    starts, widest = [start], list[Case]()
    if "sizes" in axes:
        passed = phase(generating.one_size_at_a_time(lab, start))
        uneven = generating.uneven(lab, start)
        if not failures:
            long = list(filter(None, generating.one_long_size(lab, start, passed)))
            others = [uneven.but(dtype=dtype) for dtype in dtypes]
            passed = phase([uneven, *others, *long, uneven.but(bounds_checked=True)])
            widest = sorted((each.case for each in passed if each.case in long), key=lambda case: case.width)
            starts += [case for case in widest if case.width <= generating.SMALL][-1:]
        starts += [uneven] * lab.passes(uneven)
    starts = list(dict.fromkeys(starts))
    if "configs" in axes:
        phase(generating.each_config(lab, starts))
    if "values" in axes:
        in_other_dtypes = [
            each.case for each in lab.run(start.but(dtype=dtype) for dtype in dtypes) if each.is_right
        ]
        phase(generating.other_values(lab, list(dict.fromkeys(starts + in_other_dtypes)), widest[-1:]))
    if not failures:
        phase(generating.at_random(lab, start))
    return failures
