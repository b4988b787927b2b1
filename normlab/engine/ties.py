"""Finds the sizes that the target wants equal though its reference does not, as self-attention's lengths."""

import itertools
from collections.abc import Iterator

from normlab.core.cases import Case
from normlab.core.measurement import Measurement
from normlab.engine.lab import Lab

LARGEST = 64  # size in a case that is run for this
MOST_UNIONS = 16


def _is_refused(measurement: Measurement) -> bool:
    return not measurement.ran and not measurement.faulty


def _among(lab: Lab, start: Case, names: list[str]) -> Iterator[tuple[str, ...]]:
    """The smallest sets of these that the target takes together, and refuses one by one."""
    own = lab.sizes(start)[names[0]]
    wanted = [size for name in names for size in lab.search.sizes.get(name, ()) if size != own]
    other = min(wanted, default=own // 2 if own > 8 else 2 * own)
    alone = {name: case for name in names if (case := lab.variant(start, {name: other}))}
    results = dict(zip(alone, lab.run(alone.values()), strict=True))
    left = [name for name in alone if _is_refused(results[name])]
    unions = (union for count in range(2, len(left) + 1) for union in itertools.combinations(left, count))
    tried = {
        union: case
        for union in itertools.islice(unions, MOST_UNIONS)
        if (case := lab.variant(start, dict.fromkeys(union, other)))
    }
    for union, result in zip(tried, lab.run(tried.values()), strict=True):
        if not _is_refused(result) and set(union) <= set(left):
            left = [name for name in left if name not in union]
            lab.probe(alone[name] for name in union)  # an error there may be a fault, not a refusal
            yield union


def leaders(lab: Lab, case: Case) -> dict[str, str]:
    """For each size that has to follow another, that other. Moved alone, neither would ever be judged."""
    sizes = lab.sizes(case)
    named_first = sorted(sizes, key=lambda name: name not in lab.search.sizes)
    groups = [[name for name in named_first if sizes[name] == size] for size in dict.fromkeys(sizes.values())]
    small = {name: min(size, LARGEST) for name, size in sizes.items() if name not in lab.search.sizes}
    if not (groups := [names for names in groups if len(names) > 1]) or not (
        start := lab.variant(case, small)
    ):
        return {}
    return {
        name: leader
        for names in groups
        for leader, *others in _among(lab, start, names)
        for name in others
        if name not in lab.search.sizes
    }
