"""Tells the tensors that launch code leaves on the host from those that it would have on the GPU.

Without a GPU both kinds are CPU tensors. One that is made with no `device=` is on the host, and so is
whatever is computed from such tensors alone, until it is moved.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors
from torch.utils._pytree import tree_leaves

from normlab.hooks.patching import applied

_on_host: WeakSet[torch.UntypedStorage] = WeakSet()


def _dense_tensors(value: Any) -> list[torch.Tensor]:
    tensors = (leaf for leaf in tree_leaves(value) if type(leaf) in (torch.Tensor, torch.nn.Parameter))
    return [tensor for tensor in tensors if tensor.layout == torch.strided and torch._C._has_storage(tensor)]


def is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage() in _on_host


def _names_a_device(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    is_move = function is torch.Tensor.to and any(not isinstance(each, torch.dtype) for each in args[1:2])
    return is_move or kwargs.get("device") is not None or function is torch.Tensor.type_as


class _Following(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or not _dense_tensors(result):
            return result
        given = _dense_tensors((args, kwargs))
        if _names_a_device(function, args, kwargs or {}):
            return result.clone() if isinstance(result, torch.Tensor) and is_on_host(result) else result
        is_made_there = function in _device_constructors() and not given and not _has_a_default_device()
        if is_made_there or (given and all(map(is_on_host, given))):
            _on_host.update(tensor.untyped_storage() for tensor in _dense_tensors(result))
        return result


def _has_a_default_device() -> bool:
    return torch.utils._device.CURRENT_DEVICE is not None


@contextmanager
def following() -> Iterator[None]:
    """Within the block, an emulated launch refuses a tensor that is on the host, as a real one does."""

    def followed(backward: Any) -> Any:
        def apply(*args: Any) -> Any:
            with _Following():  # torch leaves a mode while it runs a call of its own, such as backward
                return backward(*args)

        return apply

    entries = [name for name in ("apply", "apply_boxed") if name in vars(BackwardCFunction)]
    patches = [(BackwardCFunction, name, followed(vars(BackwardCFunction)[name])) for name in entries]
    try:
        with applied(patches), _Following():
            yield
    finally:
        _on_host.clear()
