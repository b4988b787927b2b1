"""Reads an example: its tensors under names, and the way back to arguments."""

import inspect
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map, tree_structure, tree_unflatten

from normlab.core.errors import UsageError
from normlab.judging.tensors import dtype_name
from normlab.subjects.example.varying import is_index
from normlab.subjects.nested import copied, find_tensors
from normlab.subjects.op import Arguments, Tensors

MAX_EXAMPLES = 16
FORMS = "a tuple of arguments, a dict of keywords, or a function of the device that returns one"


@dataclass(frozen=True)
class Call:
    """An example that has both positional and keyword arguments, as a module has within its model."""

    args: list[Any]
    kwargs: dict[str, Any]


def listed_examples(example: Any, device: torch.device) -> list[Any]:
    """Calls any function of the device. Reproducer scripts carry this source."""
    made = example(device) if callable(example) else example
    return [each(device) if callable(each) else each for each in made] if isinstance(made, list) else [made]


def as_arguments(example: Any) -> Arguments:
    if hasattr(example, "kwargs"):
        return example.args, example.kwargs
    if hasattr(example, "keys"):
        return [], dict(example)
    return list(example) if isinstance(example, tuple) else [example], {}


def checked_examples(example: Any, device: str) -> list[Arguments]:
    examples = listed_examples(example, torch.device(device))
    if not 0 < len(examples) <= MAX_EXAMPLES:
        raise UsageError(f"a list of examples must have 1 to {MAX_EXAMPLES}, and this has {len(examples)}")
    for each in examples:
        if len(examples) > 1 and isinstance(each, torch.Tensor):
            raise UsageError("a list gives several examples; put the arguments of one call in a tuple")
        if not (isinstance(each, tuple | torch.Tensor) or is_dataclass(each) or hasattr(each, "keys")):
            raise UsageError(f"an example is {FORMS}, not a {type(each).__name__}")
    return [as_arguments(each) for each in examples]


def refuse_misfit(signature: inspect.Signature | None, arguments: Arguments, role: str) -> set[str]:
    """Gives the names of the parameters that the example fills."""
    try:
        return set(signature.bind(*arguments[0], **arguments[1]).arguments) if signature else set()
    except TypeError as error:
        names = ", ".join(signature.parameters) if signature else ""
        raise UsageError(f"the example does not fit the {role}, which takes ({names}): {error}") from None


def positional_names(signature: inspect.Signature | None, count: int) -> list[str]:
    parameters = signature.parameters.values() if signature else ()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"args[{index}]" for index in range(len(names), count))][:count]


def _refuse_unreadable(name: str, tensor: torch.Tensor) -> None:
    is_subclass = type(tensor) not in (torch.Tensor, torch.nn.Parameter)
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested or is_subclass:
        raise UsageError(f"the example's {name} is sparse, nested, meta or of a subclass; give plain tensors")


@dataclass(frozen=True)
class Example:
    tensors: Tensors
    slots: list[str | None]  # for each leaf of the arguments, the name of its tensor
    leaves: list[Any]
    paths: list[str]  # of the leaves
    structure: Any
    gaps: list[str]
    state: Tensors = field(default_factory=dict)  # those of the target's own tensors that it changes

    @classmethod
    def read(cls, arguments: Arguments, signature: inspect.Signature | None) -> "Example":
        args, kwargs = arguments
        named = [*zip(positional_names(signature, len(args)), args, strict=True), *kwargs.items()]
        tensors: Tensors = {}
        slots: list[str | None] = []
        leaves, paths, gaps = [], [], []
        for argument, value in named:
            for path, leaf in tree_flatten_with_path(value)[0]:
                name = f"{argument}{keystr(path)}"
                leaves.append(leaf)
                paths.append(name)
                if isinstance(leaf, torch.Tensor):
                    _refuse_unreadable(name, leaf)
                    name = next((known for known, tensor in tensors.items() if tensor is leaf), name)
                    tensors[name] = leaf
                elif _holds_tensors(leaf):
                    gaps.append(f"The tensors inside {name} were passed through, and were not judged.")
                slots.append(name if isinstance(leaf, torch.Tensor) else None)
        return cls(tensors, slots, leaves, paths, tree_structure(arguments), gaps)

    def arguments(self, tensors: Tensors) -> Arguments:
        filled = [
            tensors[slot] if slot else _unspoiled(leaf)
            for slot, leaf in zip(self.slots, self.leaves, strict=True)
        ]
        return tree_unflatten(filled, self.structure)

    def written_out(self) -> str:
        """The arguments as Python, with each tensor's name in its place."""
        args, kwargs = tree_map(_Brief, self.arguments({name: _Name(name) for name in self.tensors}))  # type: ignore[misc]
        return ", ".join([*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())])


class _Name(str):
    pass


@dataclass(frozen=True)
class _Brief:
    value: Any

    def __repr__(self) -> str:
        if isinstance(self.value, _Name):
            return str(self.value)
        is_plain = isinstance(self.value, int | float | str | torch.dtype | None)
        return f"{self.value!r:.40}" if is_plain else f"<{type(self.value).__name__}>"


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, torch.nn.Module) or bool(find_tensors(value))


def _unspoiled(value: Any) -> Any:
    """A call may change an object that it is given, as attention fills a cache, so each gets its own."""
    has_members = hasattr(value, "__dict__") or hasattr(value, "__dataclass_fields__")
    is_object = has_members and not callable(value) and not inspect.ismodule(value)
    return copied(value) if is_object else value


def main_tensor(*groups: Tensors) -> torch.Tensor | None:
    """The largest tensor of a usual floating dtype, in the first group that has one."""
    for tensors in groups:
        if floating := [tensor for tensor in tensors.values() if dtype_name(tensor.dtype)]:
            return max(floating, key=torch.Tensor.numel)
    return None


def main_shape(tensors: Tensors) -> tuple[int, ...]:
    """Of the largest tensor of data, which may be quantised, or else of the largest indices or mask."""
    data = [each for each in tensors.values() if each.dtype != torch.bool and not is_index(each)]
    return tuple(max(data or tensors.values(), key=torch.Tensor.numel).shape) or (1,)
