"""Works out which dimensions of an example must move together, by asking its reference."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

Slot = tuple[int, int | None]  # a leaf of the arguments, and one of its dimensions. A whole number has none
MOST_QUESTIONS = 150


@dataclass(frozen=True)
class Size:
    value: int
    factors: dict[Slot, int]  # each slot holds the size times its factor

    def at(self, value: int) -> dict[Slot, int]:
        return {slot: value * factor for slot, factor in self.factors.items()}


def find_sizes(slots: dict[Slot, int], accepts: Callable[[dict[Slot, int]], bool]) -> list[Size]:
    """`accepts` says whether the reference runs with some slots changed."""
    questions, smaller = itertools.count(), dict[Slot, int]()

    def movable(chosen: tuple[Slot, ...]) -> Size | None:
        unit = math.gcd(*(slots[slot] for slot in chosen))
        size = Size(unit, {slot: slots[slot] // unit for slot in chosen})
        if all(dimension is None for _, dimension in chosen):
            return None  # a number alone is no size: it may be an axis or a mode
        for value in (6 if unit != 6 else 10, *[32] * (unit > 64), *[2 * unit] * (unit <= 512)):
            if next(questions) < MOST_QUESTIONS and accepts(smaller | size.at(value)):
                return size
        return None

    def smallest_sets(groups: list[tuple[Slot, ...]]) -> tuple[list[Size], list[tuple[Slot, ...]]]:
        found, count = [], 1
        while count <= min(len(groups), 4):
            unions = (sum(chosen, ()) for chosen in itertools.combinations(groups, count))
            if size := next(filter(None, map(movable, unions)), None):
                found.append(size)
                groups = [group for group in groups if group[0] not in size.factors]
            else:
                count += 1
        return found, groups

    def tensors_first(value: int) -> tuple[Slot, ...]:
        return tuple(
            sorted((slot for slot in slots if slots[slot] == value), key=lambda slot: slot[1] is None)
        )

    # Equal dimensions first move as one, the largest first, so that a large example soon costs little.
    whole, stuck = [], []
    for group in map(tensors_first, sorted(set(slots.values()) - {0, 1}, reverse=True)):
        size = movable(group)
        whole += [size] if size else []
        stuck += [] if size else [group]
        if size and size.value > 64 and accepts(smaller | size.at(64)):
            smaller |= size.at(64)
    sizes = []
    for size in whole:
        parts, rest = smallest_sets([(slot,) for slot in size.factors]) if len(size.factors) > 1 else ([], [])
        others = movable(sum(rest, ())) if rest and parts else None
        sizes += [*parts, *filter(None, [others])] if parts and (others or not rest) else [size]
    multiples, stuck = smallest_sets(stuck)
    multiples += smallest_sets([(slot,) for group in stuck for slot in group])[0]
    return sorted(sizes + multiples, key=lambda size: min((leaf, at or 0) for leaf, at in size.factors))
