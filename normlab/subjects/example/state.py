"""A module's parameters and buffers, as operands."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map


def state_of(module: Any) -> dict[str, torch.Tensor]:
    """Under every path, so a tied weight is there twice. Empty for a function."""
    if not isinstance(module, torch.nn.Module):
        return {}
    return dict(
        [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    )


@contextmanager
def holding(module: Any, operands: dict[str, str], tensors: dict[str, torch.Tensor]) -> Iterator[None]:
    """Within the block, each path in `operands` holds the tensor of that name."""
    slots = []
    for path, operand in operands.items():
        owner, _, name = path.rpartition(".")
        part = module.get_submodule(owner)
        table = part._parameters if name in part._parameters else part._buffers
        slots.append((table, name, table[name], operand))
        table[name] = tensors[operand]
    try:
        yield
    finally:
        for table, name, original, operand in slots:
            tensors[operand] = table[name]  # the module may have assigned a new one
            table[name] = original


class Substituting(TorchFunctionMode):
    """Serves a reference that reads the target's parameters from the module itself, or from a copy of it."""

    def __init__(self, originals: dict[str, torch.Tensor], tensors: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.originals, self.tensors = originals, tensors

    def substitute(self, value: Any) -> Any:
        if not isinstance(value, torch.nn.Parameter) or any(value is own for own in self.tensors.values()):
            return value
        names = [name for name, original in self.originals.items() if original is value] or [
            name for name, original in self.originals.items() if torch.equal(original, value)
        ]
        return self.tensors[names[0]] if len(names) == 1 else value

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*tree_map(self.substitute, args), **tree_map(self.substitute, kwargs or {}))
