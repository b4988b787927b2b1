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


# Gives the sizes of the reference's steps with some slots changed, or nothing if it refuses that.
Question = Callable[[dict[Slot, int]], object]


def _leading_one(slots: dict[Slot, int], dimension: int, runs: Question) -> Size | None:
    """A batch of 1, unless a tensor of another form may as well be shared by the whole batch."""
    forms: dict[int, list[bool]] = {}  # which of each tensor's dimensions are 1
    for (leaf, at), length in slots.items():
        forms.setdefault(leaf, []).extend([length == 1] * (at is not None))
    forms = {
        leaf: form for leaf, form in forms.items() if len(form) > dimension and all(form[: dimension + 1])
    }
    fullest = max(forms.values(), key=lambda form: (len(form), -sum(form)), default=[])
    size = Size(1, {(leaf, dimension): 1 for leaf in forms})
    if len(fullest) < dimension + 2 or not (runs(size.at(6)) and runs(size.at(7))):
        return None
    may_be_shared = (runs(size.at(6) | {(leaf, dimension): 1}) for leaf in forms if forms[leaf] != fullest)
    return None if any(may_be_shared) else size


def find_sizes(slots: dict[Slot, int], accepts: Question, runs: Question) -> list[Size]:
    """`accepts` is as `runs`, but takes a new broadcast for a refusal."""
    questions, smaller = itertools.count(), dict[Slot, int]()

    def movable(chosen: tuple[Slot, ...], usual: object = None) -> Size | None:
        unit = math.gcd(*(slots[slot] for slot in chosen))
        size = Size(unit, {slot: slots[slot] // unit for slot in chosen})
        if all(dimension is None for _, dimension in chosen):
            return None  # a number alone is no size: it may be an axis or a mode
        for value in (6 if unit != 6 else 10, *[32] * (unit > 64), *[2 * unit] * (unit <= 512)):
            if next(questions) < MOST_QUESTIONS and (work := accepts(smaller | size.at(value))):
                return size if work != usual else None
        return None

    def smallest_sets(
        groups: list[tuple[Slot, ...]], usual: object = None
    ) -> tuple[list[Size], list[tuple[Slot, ...]]]:
        found, count = [], 1
        while count <= min(len(groups), 4):
            unions = (sum(chosen, ()) for chosen in itertools.combinations(groups, count))
            if size := next(filter(None, (movable(union, usual) for union in unions)), None):
                found.append(size)
                groups = [group for group in groups if group[0] not in size.factors]
            else:
                count += 1
        return found, groups

    def split(size: Size, usual: object) -> list[Size]:
        """A part that leaves the reference's work as it is was only cut to the length of another."""
        if len(size.factors) == 1:
            return [size]
        parts, rest = smallest_sets([(slot,) for slot in size.factors], usual)
        others = movable(sum(rest, ()), usual) if rest and parts else None
        return [*parts, *filter(None, [others])] if parts and (others or not rest) else [size]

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
    usual = accepts(smaller)
    sizes = [part for size in whole for part in split(size, usual)]
    multiples, stuck = smallest_sets(stuck)
    sizes += smallest_sets([(slot,) for group in stuck for slot in group])[0]
    sizes += [part for size in multiples for part in split(size, usual)]
    sizes += filter(None, (_leading_one(slots, at, lambda moved: runs(smaller | moved)) for at in (0, 1)))
    return sorted(sizes, key=lambda size: min((leaf, at or 0) for leaf, at in size.factors))
