"""One example at other sizes and values. The reference decides which of those are valid."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only, tree_unflatten

from normlab.core import blame
from normlab.core.cases import Case, Recipe
from normlab.core.errors import NotApplicable
from normlab.core.variety import CHANGES, MASKED, REPEATED, Space
from normlab.judging.rounding import PRODUCTS, tensors_in
from normlab.judging.tensors import as_numbers, dtype_name
from normlab.params.surroundings import users_defaults
from normlab.subjects.errors import raise_if_host
from normlab.subjects.example.arguments import Example, checked_examples, main_tensor
from normlab.subjects.example.dimensions import Size, Slot, find_sizes
from normlab.subjects.example.varying import is_noise, row_constraint, varied

MOST_CHANGED_TENSORS = 3
MOST_ELEMENTS = 2**28  # of a tensor that is made to ask the reference a question
TELLING_SIZE = 17  # a smaller size, or its root, may equal a constant by chance
ROWS_TO_MASK = (
    16  # that are tried in turn, each with a new draw, since a label may point into the masked stretch
)
_SCATTERS = ("index_put", "_index_put_impl", "index_copy", "scatter", "put")


class _Steps(TorchDispatchMode):
    """With `is_guess`, an index is first tried on the CPU. One that is out of range would break a GPU."""

    def __init__(self, is_guess: bool = False) -> None:
        super().__init__()
        self._is_guess = is_guess
        self.names: set[str] = set()
        self.constants: set[float] = set()
        self.broadcasts: set[tuple[str, int, int]] = (
            set()
        )  # the step, its operand, and a dimension from the end

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_guess and any(
            each.device.type != "cpu" and _is_index(each) for each in tensors_in(args)[1:]
        ):
            on_cpu = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs or {}))
            op(*on_cpu[0], **on_cpu[1])
        name, result = op.overloadpacket.__name__.rstrip("_"), op(*args, **(kwargs or {}))
        self.names.add(name)
        if (torch.Tag.pointwise in op.tags or name in ("expand", "copy")) and isinstance(
            result, torch.Tensor
        ):
            self.constants |= {
                round(each, 6)
                for each in args
                if type(each) in (int, float) and torch.Tag.pointwise in op.tags
            }
            for place, operand in enumerate(tensors_in(args)):
                sizes = enumerate(zip(operand.shape[::-1], result.shape[::-1], strict=False))
                self.broadcasts |= {(name, place, at) for at, (own, full) in sizes if own < full}
        return result


def named_sizes(example: Any) -> dict[str, int]:
    """The whole-number defaults of an example that is a function."""
    with suppress(TypeError, ValueError):
        parameters = list(inspect.signature(example).parameters.values())[1:]
        sizes = {each.name: each.default for each in parameters if type(each.default) is int}
        return {name: size for name, size in sizes.items() if size > 0 and "seed" not in name}
    return {}


def _is_index(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def _are_distinct(tensor: torch.Tensor) -> bool:
    return _is_index(tensor) and len(tensor.unique()) == tensor.numel()


class Variations:
    """`source` is what the user gave as the example. `call` gives the reference's results for one."""

    def __init__(
        self,
        given: Example,
        source: Any,
        item: int,
        call: Callable[[Example], list[torch.Tensor]],
        signature: inspect.Signature | None,
        seed: int,
        device: str,
    ) -> None:
        self.given, self._source, self._item, self._call = given, source, item, call
        self._signature, self._seed, self._device = signature, seed, device
        self.named = named_sizes(source)
        self._made = lru_cache(maxsize=8)(self._make)

    def _applied(self, example: Example, plan: dict[str, Any], draw: int = 0) -> Example:
        leaves = varied(example.leaves, plan, self._seed + draw)
        return Example.read(tree_unflatten(leaves, example.structure), self._signature)

    def _results(self, make: Callable[[], Example]) -> list[torch.Tensor] | None:
        """None if the reference refuses it, or takes it only by broadcasting where it did not before."""
        try:
            example, known = make(), self._steps.broadcasts
            with blame.running("reference"), torch.no_grad(), _Steps(is_guess=not self.named) as steps:
                results = self._call(example)
        except Exception as error:
            raise_if_host(error)
            return None
        is_meant = self.named or (steps.broadcasts <= known and not self._keeps_an_old_size(example, steps))
        return results if is_meant else None

    def _keeps_an_old_size(self, example: Example, steps: _Steps) -> bool:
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

    @cached_property
    def _steps(self) -> _Steps:
        with blame.running("reference"), torch.no_grad(), _Steps() as steps:
            self._call(self.given)
        return steps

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
        return {"shapes": shapes, "moves": moves, "numbers": numbers, "changes": {}}

    @cached_property
    def _inferred(self) -> dict[str, Size]:
        def accepts(moved: dict[Slot, int]) -> bool:
            return self._results(lambda: self._applied(self.given, self._resizing(moved))) is not None

        def name(size: Size) -> str:
            slots = (slot for slot in size.factors if slot[1] is not None)
            place, dimension = slot = min(slots, key=lambda slot: (size.factors[slot], slot))
            share = f" / {size.factors[slot]}" * (size.factors[slot] > 1)
            return f"{self.given.slots[place]}.shape[{dimension}]{share}"

        return {name(size): size for size in find_sizes(self._slots, accepts)}

    def _at_named_sizes(self, sizes: dict[str, int], draw: int = 0) -> Example:
        if not sizes or not self.named:
            return self.given
        torch.manual_seed(self._seed + draw)
        with blame.running("example"), users_defaults():
            calls = checked_examples(lambda device: self._source(device, **sizes), self._device)
        return Example.read(calls[self._item], self._signature)

    def _is_valid(self, example: Example, results: list[torch.Tensor] | None, recipe: Recipe) -> bool:
        """Other values must give numbers, and indices that the reference writes to must stay distinct."""
        if results is None:
            return False
        if (recipe.change or recipe.number) and not all(
            as_numbers(each).isfinite().all() for each in results
        ):
            return False
        indices = [name for name, tensor in self.given.tensors.items() if _are_distinct(tensor)]
        is_guessed = recipe.sizes and not self.named and indices and self._steps.names & set(_SCATTERS)
        return not is_guessed or all(_are_distinct(example.tensors[name]) for name in indices)

    def _make(self, recipe: Recipe) -> Example | None:
        sizes, made = dict(recipe.sizes), []

        def make(row: int) -> Example:
            moved = [self._inferred[name].at(value) for name, value in sizes.items() if not self.named]
            plan = self._resizing({slot: size for each in moved for slot, size in each.items()})
            if recipe.change:
                plan["changes"] = {self.given.slots.index(recipe.change[0]): (recipe.change[1], row)}
            if recipe.number:
                plan["numbers"][self.given.paths.index(recipe.number[0])] = recipe.number[1]
            made.append(self._applied(self._at_named_sizes(sizes, row), plan, row))
            return made[-1]

        for row in range(ROWS_TO_MASK if recipe.change and recipe.change[1] == MASKED else 1):
            results = self._results(lambda: make(row))  # noqa: B023
            if results is not None and self._is_valid(made[-1], results, recipe):
                return made[-1]
        return None

    def made(self, recipe: Recipe) -> Example:
        own = Recipe(sizes=recipe.sizes, change=recipe.change, number=recipe.number)
        if own == Recipe():
            return self.given
        if found := self._made(own):
            return found
        raise NotApplicable("the example or the reference does not take these sizes or values")

    def shaped(self, case: Case) -> Case | None:
        with suppress(NotApplicable):
            tensors = self.made(case.input).tensors
            largest = main_tensor(tensors)
            largest = max(tensors.values(), key=torch.Tensor.numel) if largest is None else largest
            return case.but(shape=tuple(largest.shape) or (1,))
        return None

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

    def _changes(self, tensor: torch.Tensor) -> tuple[str, ...]:
        if not dtype_name(tensor.dtype) or not tensor.ndim or not is_noise(tensor) or row_constraint(tensor):
            return ()
        if tensor.min() < 0 < tensor.max():
            return CHANGES
        return ("times 64",) * bool(tensor.abs().max() > 1) + ("over 1024", REPEATED)

    def numbers(self) -> dict[str, float]:
        named = zip(self.given.paths, self.given.leaves, strict=True)
        return {path: leaf for path, leaf in named if type(leaf) is float and 0 < abs(leaf) < torch.inf}

    def space(self) -> Space:
        largest_first = sorted(self.given.tensors.items(), key=lambda pair: -pair[1].numel())
        changes = [(name, found) for name, tensor in largest_first if (found := self._changes(tensor))]
        return Space(
            sizes=self.named or {name: size.value for name, size in self._inferred.items()},
            innermost=tuple(self._innermost()),
            changes=tuple((name, each) for name, found in changes[:MOST_CHANGED_TENSORS] for each in found),
            numbers=self.numbers(),
            has_products=any(name in PRODUCTS or "attention" in name for name in self._steps.names),
        )
