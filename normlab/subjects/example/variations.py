"""One example at other sizes and values. The reference decides which of those are valid."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_unflatten

from normlab.core import blame
from normlab.core.cases import Case, Recipe
from normlab.core.errors import NotApplicable
from normlab.core.variety import (
    CHANGES,
    CONSTANT_ROW,
    FIRST_INDEX,
    FLIPPED,
    MASKED,
    REPEATED,
    SPARSE,
    UNEVEN,
    ZERO_ROW,
    Space,
)
from normlab.judging.rounding import PRODUCTS
from normlab.judging.tensors import as_numbers, dtype_name
from normlab.params.surroundings import users_defaults
from normlab.subjects.errors import raise_if_host
from normlab.subjects.example.arguments import Example, checked_examples, main_shape
from normlab.subjects.example.asking import Answer, Steps, sums_more
from normlab.subjects.example.dimensions import Size, Slot, find_sizes
from normlab.subjects.example.varying import (
    changed,
    constant_in,
    in_place_of,
    is_index,
    is_noise,
    least_index,
    row_constraint,
    varied,
)
from normlab.subjects.op import Tensors

MOST_CHANGED_TENSORS, MOST_CONSTANT_TENSORS = 3, 6
MOST_ELEMENTS = 2**28  # of a tensor that is made to ask the reference a question
TELLING_SIZE = 17  # a smaller size, or its root, may equal a constant by chance
OF_ONE_ROW = (MASKED, SPARSE, ZERO_ROW, CONSTANT_ROW)
ROWS_TO_TRY = 32  # each with a new draw, since a label may point into a masked stretch
_OF_VECTORS = ("dot", "mv", "addmv")
_SCATTERS = ("index_put", "_index_put_impl", "index_copy", "scatter", "put")


def named_sizes(example: Any) -> dict[str, int]:
    """The whole-number defaults of an example that is a function."""
    with suppress(TypeError, ValueError):
        parameters = list(inspect.signature(example).parameters.values())[1:]
        sizes = {each.name: each.default for each in parameters if type(each.default) is int}
        return {name: size for name, size in sizes.items() if size > 0 and "seed" not in name}
    return {}


def is_variable_number(value: Any) -> bool:
    """0 and infinity mostly switch something off."""
    return type(value) is float and 0 < abs(value) < torch.inf


def _are_distinct(tensor: torch.Tensor) -> bool:
    return is_index(tensor) and len(tensor.unique()) == tensor.numel()


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    """By more than the order of a GPU's atomic additions explains."""
    if first.shape != second.shape:
        return True
    share = max(1e-5, 2 * torch.finfo(first.dtype).eps) if dtype_name(first.dtype) else 0
    own, other = as_numbers(first).double(), as_numbers(second).double()
    return not (own - other).norm() <= share * own.norm()


def _changes_of_noise(tensor: torch.Tensor) -> tuple[str, ...]:
    """Those that keep it within its domain."""
    if not dtype_name(tensor.dtype) or not tensor.ndim or not is_noise(tensor):
        return ()
    if row_constraint(tensor):
        return (CONSTANT_ROW, "times 64", MASKED) if tensor.max() <= 0 else (CONSTANT_ROW, SPARSE)
    if tensor.min() < 0 < tensor.max():
        return CHANGES
    return (
        ("times 64",) * bool(tensor.abs().max() > 1) + ("over 1024", REPEATED) + (ZERO_ROW,) * (0 in tensor)
    )


def _change_of_constant(tensor: torch.Tensor) -> str | None:
    """A larger whole number may be a count, and 0 or 1 without a gradient may be a mask."""
    value = constant_in(tensor)
    if value is None or (abs(value) > 1 and not value % 1) or abs(value) == torch.inf:
        return None
    return FLIPPED if value in (0, 1) and tensor.numel() > 1 and not tensor.requires_grad else UNEVEN


class Variations:
    """`source` is what the user gave as the example. `call` gives the reference's results for one.

    `state` has the target's own tensors, and `defaults` the float arguments that the example leaves out.
    """

    def __init__(
        self,
        given: Example,
        state: Tensors,
        defaults: dict[str, float],
        source: Any,
        item: int,
        call: Callable[[Example], list[torch.Tensor]],
        signature: inspect.Signature | None,
        seed: int,
        device: str,
    ) -> None:
        self.given, self._source, self._item, self._call = given, source, item, call
        self._signature, self._seed, self._device = signature, seed, device
        self._state, self.defaults = state, defaults
        self.named = named_sizes(source)
        self._made = lru_cache(maxsize=8)(self._make)

    def _applied(self, example: Example, plan: dict[str, Any], draw: int = 0) -> Example:
        args, kwargs = tree_unflatten(varied(example.leaves, plan, self._seed + draw), example.structure)
        return replace(Example.read((args, kwargs | plan["keywords"]), self._signature), state=plan["state"])

    def _ask(self, make: Callable[[], Example], may_broadcast: bool = False) -> Answer | None:
        """None if the reference refuses it, or takes it only by broadcasting where it did not before."""
        try:
            example, known = make(), self._steps.broadcasts
            with blame.running("reference"), torch.no_grad(), Steps(is_guess=not self.named) as steps:
                results = self._call(example)
        except Exception as error:
            raise_if_host(error)
            return None
        is_meant = self.named or (
            (may_broadcast or steps.broadcasts <= known) and not self._keeps_an_old_size(example, steps)
        )
        return Answer(example, results, steps.work) if is_meant else None

    def _keeps_an_old_size(self, example: Example, steps: Steps) -> bool:
        """A reference that divides by 8 for a width of 64, whatever the width, is not for other widths."""
        shapes = ((each.shape, example.tensors[name].shape) for name, each in self.given.tensors.items())
        left = {
            old
            for pair in shapes
            for old, new in zip(*pair, strict=True)
            if old != new and old >= TELLING_SIZE
        }
        kept = self._steps.constants & steps.constants - {round(each, 6) for each in self.numbers().values()}
        return any(round(size**power, 6) in kept for size in left for power in (1, -1, 0.5, -0.5))

    def _steps_for(self, example: Example) -> Steps:
        with blame.running("reference"), torch.no_grad(), Steps() as steps:
            self._call(example)
        return steps

    @cached_property
    def _steps(self) -> Steps:
        return self._steps_for(self.given)

    @cached_property
    def _slots(self) -> dict[Slot, int]:
        """A tensor that is passed twice counts where it first stands."""
        slots: dict[Slot, int] = {}
        for place, (name, leaf) in enumerate(zip(self.given.slots, self.given.leaves, strict=True)):
            if name and self.given.slots.index(name) == place:
                slots |= {(place, dimension): size for dimension, size in enumerate(leaf.shape)}
            elif type(leaf) is int and leaf > 1:
                slots[place, None] = leaf
        return slots

    def _resizing(self, moved: dict[Slot, int]) -> dict[str, Any]:
        slots = self._slots | moved
        shapes = {
            place: [slots.get((place, dimension), size) for dimension, size in enumerate(leaf.shape)]
            for place, leaf in enumerate(self.given.leaves)
            if isinstance(leaf, torch.Tensor) and moved
        }
        if any(torch.Size(shape).numel() > MOST_ELEMENTS for shape in shapes.values()):
            raise ValueError("too large")
        numbers = {place: size for (place, dimension), size in moved.items() if dimension is None}
        moves = sorted({(self._slots[slot], size) for slot, size in slots.items()})
        return {
            "shapes": shapes,
            "moves": moves,
            "numbers": numbers,
            "changes": {},
            "state": {},
            "keywords": {},
        }

    @cached_property
    def _inferred(self) -> dict[str, Size]:
        def accepts(moved: dict[Slot, int], may_broadcast: bool = False) -> object:
            answer = self._ask(lambda: self._applied(self.given, self._resizing(moved)), may_broadcast)
            return answer and (answer.work, [each.shape for each in answer.results])

        def name(size: Size) -> str:
            slots = (slot for slot in size.factors if slot[1] is not None)
            place, dimension = slot = min(slots, key=lambda slot: (size.factors[slot], slot))
            share = f" / {size.factors[slot]}" * (size.factors[slot] > 1)
            return f"{self.given.slots[place]}.shape[{dimension}]{share}"

        return {
            name(size): size
            for size in find_sizes(self._slots, accepts, partial(accepts, may_broadcast=True))
        }

    def _at_named_sizes(self, sizes: dict[str, int], draw: int = 0) -> Example:
        if not sizes or not self.named:
            return self.given
        torch.manual_seed(self._seed + draw)
        with blame.running("example"), users_defaults():
            calls = checked_examples(lambda device: self._source(device, **sizes), self._device)
        return Example.read(calls[self._item], self._signature)

    def _is_valid(self, example: Example, results: list[torch.Tensor], recipe: Recipe) -> bool:
        """Other values must give numbers, and indices that the reference writes to must stay distinct."""
        if (recipe.change or recipe.number) and not all(
            as_numbers(each).isfinite().all() for each in results
        ):
            return False
        indices = [name for name, tensor in self.given.tensors.items() if _are_distinct(tensor)]
        is_guessed = recipe.sizes and not self.named and indices and self._steps.names & set(_SCATTERS)
        return not is_guessed or all(_are_distinct(example.tensors[name]) for name in indices)

    def _drawn(self, recipe: Recipe, row: int) -> Example:
        sizes = dict(recipe.sizes)
        moved = [self._inferred[name].at(value) for name, value in sizes.items() if not self.named]
        plan = self._resizing({slot: size for each in moved for slot, size in each.items()})
        if recipe.change and recipe.change[0] in self._state:
            own = self._state[recipe.change[0]]
            plan["state"] = {recipe.change[0]: in_place_of(own, changed(own, recipe.change[1], row))}
        elif recipe.change:
            plan["changes"] = {self.given.slots.index(recipe.change[0]): (recipe.change[1], row)}
        if recipe.number and recipe.number[0] in self.defaults:
            plan["keywords"] = dict([recipe.number])
        elif recipe.number:
            plan["numbers"][self.given.paths.index(recipe.number[0])] = recipe.number[1]
        return self._applied(self._at_named_sizes(sizes, row), plan, row)

    def _if_valid(self, recipe: Recipe, row: int) -> Answer | None:
        has_a_batch = not self.named and any(self._inferred[name].value == 1 for name, _ in recipe.sizes)
        answer = self._ask(partial(self._drawn, recipe, row), may_broadcast=has_a_batch)
        return answer if answer and self._is_valid(answer.example, answer.results, recipe) else None

    def _is_noticed(self, answer: Answer, recipe: Recipe, row: int) -> bool:
        usual = self._ask(partial(self._drawn, Recipe(sizes=recipe.sizes), row), may_broadcast=True)
        return usual is None or any(map(_differ, answer.results, usual.results))

    def _in_a_telling_row(self, recipe: Recipe) -> Example | None:
        """A row that the reference ignores, such as a padding token's, serves only if no other does."""
        ignored = None
        for row in range(ROWS_TO_TRY):
            if found := self._if_valid(recipe, row):
                if self._is_noticed(found, recipe, row):
                    return found.example
                ignored = ignored or found.example
        return ignored

    def _make(self, recipe: Recipe) -> Example | None:
        change = recipe.change and recipe.change[1]
        if change in OF_ONE_ROW:
            return self._in_a_telling_row(recipe)
        found = self._if_valid(recipe, 0)
        # What the reference does not read may be the target's room for a result, a lock or an option.
        is_doubtful = change in (UNEVEN, FLIPPED) or (recipe.number and recipe.number[0] in self.defaults)
        return found.example if found and (not is_doubtful or self._is_noticed(found, recipe, 0)) else None

    def made(self, recipe: Recipe) -> Example:
        own = Recipe(sizes=recipe.sizes, change=recipe.change, number=recipe.number)
        if own == Recipe():
            return self.given
        if found := self._made(own):
            return found
        raise NotApplicable("the example or the reference does not take these sizes or values")

    def shaped(self, case: Case) -> Case | None:
        with suppress(NotApplicable):
            return case.but(shape=main_shape(self.made(case.input).tensors))
        return None

    def sums_more(self, short: Recipe, long: Recipe, factor: float) -> bool:
        before, after = (self._steps_for(self.made(each)).work for each in (short, long))
        return sums_more(before, after, factor)

    def _innermost(self) -> list[str]:
        if not self.named:
            last = {
                (place, leaf.ndim - 1)
                for place, leaf in enumerate(self.given.leaves)
                if self.given.slots[place] and leaf.ndim > 1
            }
            last = last or set(self._slots)
            return [name for name, size in self._inferred.items() if last & size.factors.keys()]
        tensors = self.given.tensors.values()
        widths = {each.shape[-1] for each in tensors if each.ndim == max(each.ndim for each in tensors) > 0}
        return [name for name, size in self.named.items() if size in widths]

    def numbers(self) -> dict[str, float]:
        named = zip(self.given.paths, self.given.leaves, strict=True)
        return {path: leaf for path, leaf in named if is_variable_number(leaf)}

    def _indices_without_zero(self) -> list[str]:
        """Those that the reference indexes with as they are. A length or a count from 1 may not be 0."""
        least = {name: least_index(each) for name, each in self.given.tensors.items() if is_index(each)}
        used = set(map(least_index, self._steps.indices)) if any(least.values()) else set()
        return [name for name, index in least.items() if index and index in used]

    def space(self) -> Space:
        largest_first = sorted(self.given.tensors.items(), key=lambda pair: -pair[1].numel())
        noise = [(name, found) for name, tensor in largest_first if (found := _changes_of_noise(tensor))]
        constants = [
            (name, change)
            for name, tensor in (self.given.tensors | self._state).items()
            if (change := _change_of_constant(tensor))
        ]
        return Space(
            sizes=self.named or {name: size.value for name, size in self._inferred.items()},
            innermost=tuple(self._innermost()),
            changes=(
                *((name, each) for name, found in noise[:MOST_CHANGED_TENSORS] for each in found),
                *constants[:MOST_CONSTANT_TENSORS],
                *((name, FIRST_INDEX) for name in self._indices_without_zero()),
            ),
            numbers=self.numbers() | self.defaults,
            has_products=any(
                name in PRODUCTS or "attention" in name for name in self._steps.names - set(_OF_VECTORS)
            ),
        )
