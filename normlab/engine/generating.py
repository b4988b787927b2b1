"""The cases that are tried: one change at a time, and then pairs."""

import random
from collections.abc import Iterable, Iterator

from normlab.core.cases import Case
from normlab.core.measurement import Measurement
from normlab.core.variety import MASKED
from normlab.engine.lab import Lab

SMALL = 2**13  # elements. A larger example is cut down first, so that its size costs only its own call
MOST_ELEMENTS = 2**20
USUAL_SIZES = (1, 2, 3, 13, 48)
UNEVEN_SIZES = (5, 7, 11, 19, 23, 37)
MANY_ROWS = 277  # more than twice a GPU's processors, over which a kernel may share its rows
LONG_ROWS = (4099, 70001)  # the second is past the largest block that is in common use
MULTIPLES = (1, 2, 8, 16)  # for a reference that takes, say, only even sizes
GRADIENT_OFFSET = 4
CASES_PER_EFFORT = 60


def _near(lab: Lab, case: Case, name: str, size: int) -> Case | None:
    rounded = dict.fromkeys(-(-size // step) * step for step in MULTIPLES)
    found = next(filter(None, (lab.variant(case, {name: each}) for each in rounded)), None)
    return found if found and found.elements <= MOST_ELEMENTS else None


def _runs(lab: Lab, case: Case | None) -> bool:
    return any(each.ran or each.faulty for each in lab.run([case]))


def ground(lab: Lab) -> Case:
    """The small case that the others start from."""
    case = lab.base
    for name, sizes in lab.search.sizes.items():
        case = (lab.variant(case, {name: min(sizes)}) or case) if lab.sizes(case)[name] not in sizes else case
    for most in (256, 64, 16, 4) if "sizes" in lab.search.axes else ():
        for name in sorted(lab.space.sizes, key=lambda name: name in lab.space.innermost):
            is_large = case.elements > SMALL and lab.sizes(case)[name] > most
            smaller = lab.variant(case, {name: most}) if is_large else None
            if smaller and (smaller.elements > MOST_ELEMENTS or _runs(lab, smaller)):
                case = smaller
    lab.start = case
    return case


def _sizes_for(lab: Lab, start: Case, name: str, blocks: Iterable[int]) -> Iterable[int]:
    if name in lab.search.sizes:
        return lab.search.sizes[name]
    own, longest = lab.sizes(start)[name], LONG_ROWS[0] if name in lab.space.innermost else MANY_ROWS
    around = [size for block in blocks for size in (block, block + 1, 2 * block + 3) if size < longest]
    sizes = dict.fromkeys([*USUAL_SIZES, own - 1, own + 1, own * 3 // 4, 2 * own, *around])
    return [
        size for size in sizes if size > 0 and start.elements * size <= 8 * own * max(SMALL, start.elements)
    ]


def one_size_at_a_time(lab: Lab, start: Case) -> Iterator[Case | None]:
    blocks = lab.run([start])[0].evidence.blocks[-3:]
    for name in lab.space.sizes:
        yield from (_near(lab, start, name, size) for size in _sizes_for(lab, start, name, blocks))


def _taken(lab: Lab, passed: list[Measurement], name: str) -> list[int]:
    return sorted({lab.sizes(each.case)[name] for each in passed})


def _with_sizes(lab: Lab, case: Case, choices: dict[str, list[int]]) -> Case:
    """For each name, the first size that the reference and the target take."""
    for name, sizes in choices.items():
        found = (_near(lab, case, name, size) for size in sizes)
        case = next((each for each in found if each and _runs(lab, each)), case)
    return case


def uneven(lab: Lab, start: Case) -> Case:
    """No two sizes are equal, and none is a power of two, as far as the target allows."""
    picks = {
        name: [UNEVEN_SIZES[place % 6] + 32 * (name in lab.space.innermost), 48 + 32 * (place % 2)]
        for place, name in enumerate(lab.space.sizes)
    }
    return _with_sizes(lab, start, picks)


def one_long_size(lab: Lab, start: Case, passed: list[Measurement]) -> Iterator[Case | None]:
    """The others are as small as they can be without being 1."""
    short = {name: [size for size in _taken(lab, passed, name) if size > 1][:1] for name in lab.space.sizes}
    least = _with_sizes(lab, start, short)
    for name in lab.space.sizes:
        is_row = name in lab.space.innermost and not lab.space.has_products
        for size in LONG_ROWS if is_row else (MANY_ROWS,):
            yield _with_sizes(lab, least, {name: [size, -(-size // 64) * 64]})


def other_values(lab: Lab, starts: list[Case], widest: list[Case]) -> Iterator[Case | None]:
    """The further starts get the changes to the largest tensor only. The widest get a mask over a block."""
    masks = [each for each in lab.space.changes if each[1] == MASKED][:1]
    yield from (lab.variant(case, change=mask) for case in widest for mask in masks)
    for place, start in enumerate(starts):
        changes = [each for each in lab.space.changes if not place or each[0] == lab.space.changes[0][0]]
        yield from (lab.variant(start, change=change) for change in changes)
        yield lab.variant(start, gradient_offset=GRADIENT_OFFSET) if start.backward else None
    for name, value in lab.space.numbers.items():
        # One below 1 may be a probability. One near 0 is an eps, which matters only when it is larger.
        factors = (0.25, 2) if abs(value) >= 1 else (0.25,) if abs(value) > 1e-3 else (0.25, 0.1 / abs(value))
        yield from (lab.variant(starts[0], number=(name, value * factor)) for factor in factors)


def each_config(lab: Lab, starts: list[Case]) -> Iterator[Case]:
    for start in lab.run(starts):
        count = max((count for _, count, _ in start.evidence.configs), default=0)
        yield from (start.case.but(config=index) for index in range(count if count > 1 else 0))


def at_random(lab: Lab, start: Case) -> Iterator[Case | None]:
    draw, axes = random.Random(start.seed), lab.search.axes
    for _ in range(CASES_PER_EFFORT * (lab.search.effort - 1)):
        case = start
        for name in lab.space.sizes if "sizes" in axes else ():
            size = draw.choice(lab.search.sizes.get(name) or [int(2 ** draw.uniform(0, 8))])
            found = _near(lab, case, name, size)
            case = found if found and found.elements <= 8 * SMALL else case
        changes = lab.space.changes if "values" in axes else ()
        yield lab.variant(case, change=draw.choice([None, *changes]))
