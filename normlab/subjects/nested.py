"""Tensors that lie within other values. Reproducer scripts carry the source of these functions."""

import copy
import inspect
from typing import Any

import torch


def find_tensors(value: Any, name: str = "", depth: int = 8) -> dict[str, torch.Tensor]:
    """By their paths through containers and objects, such as a cache of keys and values."""
    if isinstance(value, torch.Tensor):
        return {name.lstrip(".") or "output": value}
    if not depth or callable(value) or inspect.ismodule(value):
        return {}
    if isinstance(value, list | tuple):
        members = {f"{name or 'output'}[{index}]": each for index, each in enumerate(value)}
    else:
        fields = {key: getattr(value, key, None) for key in getattr(value, "__dataclass_fields__", ())}
        is_mapping = hasattr(value, "keys") and hasattr(value, "items")
        attributes = value if is_mapping else getattr(value, "__dict__", fields)
        members = {f"{name}.{key}": each for key, each in attributes.items()}
    return {
        path: tensor
        for key, each in members.items()
        for path, tensor in find_tensors(each, key, depth - 1).items()
    }


def copied(value: Any, replacements: dict[int, Any] | None = None) -> Any:
    """A deep copy. An object whose id is given is replaced, and any other tensor loses its history."""
    memo = dict(replacements or {})
    for tensor in find_tensors(value).values():
        if id(tensor) not in memo:
            new, is_dense = tensor.detach(), 0 in tensor.stride() or not tensor.numel()
            new = new.clone() if is_dense else new.new_empty_strided(new.shape, new.stride()).copy_(new)
            memo[id(tensor)] = new.requires_grad_(tensor.requires_grad)
    return copy.deepcopy(value, memo)
