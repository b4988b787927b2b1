"""Makes a failing case as simple as it can be, and finds a passing one beside it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from normlab.core.cases import Case
from normlab.engine.lab import Lab

MOST_TRIES = 50
MOST_NEIGHBOURS = 16
# Each choice that a case can have, with its value when it is not made.
UNMADE: dict[str, Any] = {"config": None, "change": None, "number": None, "gradient_offset": 0}


@dataclass(frozen=True)
class Shrunk:
    failing: Case
    passing: Case | None


def _undone(lab: Lab, case: Case) -> Iterator[Case | None]:
    return (
        lab.variant(case, **{name: plain})
        for name, plain in UNMADE.items()
        if case.but(**{name: plain}) != case
    )


def _smaller_sizes(size: int) -> list[int]:
    """A fault mostly starts just past a power of two. Size 1, where much degenerates, comes last."""
    past_powers = [2**exponent + 1 for exponent in range(1, size.bit_length())]
    return [
        each
        for each in dict.fromkeys([2, *past_powers[:3], *past_powers[3::2], 6, 48, size // 2, 1])
        if 0 < each < size
    ]


def _simpler(lab: Lab, case: Case) -> Iterator[Case | None]:
    yield from _undone(lab, case)
    for name, size in lab.sizes(case).items() if "sizes" in lab.search.axes else ():
        smaller = lab.search.sizes.get(name) or _smaller_sizes(size)
        yield from (lab.variant(case, {name: each}) for each in smaller if each < size)


def _neighbours(lab: Lab, case: Case) -> Iterator[Case | None]:
    yield from _undone(lab, case)
    sizes = lab.sizes(case) if "sizes" in lab.search.axes else {}
    steps = {
        name: [size - 1, size + 1, 1 << size.bit_length() - 1, 1 << size.bit_length(), lab.space.sizes[name]]
        for name, size in sizes.items()
    }
    for nearest in zip(*steps.values(), strict=True):
        moves = ({name: size} for name, size in zip(steps, nearest, strict=True) if 0 < size != sizes[name])
        yield from (lab.variant(case, move) for move in moves)


def _at_threshold(lab: Lab, case: Case, name: str) -> Case:
    """Bisects a size that is still large."""
    right, wrong = lab.sizes(case)[name] // 2, lab.sizes(case)[name]
    while wrong > right + 1 and wrong > 8:
        middle = wrong - 1 if (wrong - 1).bit_count() == 1 else (right + wrong) // 2
        smaller = lab.variant(case, {name: middle})
        if smaller and lab.fails(smaller):
            case, wrong = smaller, middle
        else:
            right = middle
    return case


def shrink(lab: Lab, case: Case) -> Shrunk:
    tried: set[Case] = set()

    def still_fails(candidate: Case) -> bool:
        if candidate in tried or len(tried) >= MOST_TRIES:
            return False
        tried.add(candidate)
        return lab.fails(candidate)

    is_costly = lab.run([case])[0].having("crashed")  # each try may take a new worker
    while not is_costly and (simpler := next(filter(still_fails, filter(None, _simpler(lab, case))), None)):
        case = simpler
    for name in lab.space.sizes if "sizes" in lab.search.axes and not is_costly else ():
        case = _at_threshold(lab, case, name)
    near = itertools.islice(filter(None, _neighbours(lab, case)), 0 if is_costly else MOST_NEIGHBOURS)
    return Shrunk(case, next(filter(lab.passes, near), None))
