"""Lets the caller decide what freshly allocated memory holds.

Each block is filled as it is handed out. Filling free memory before a call is not enough: within the
call, a block can be freed and handed out again with a correct result still in it.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

_guards: Any = torch._C._dynamo.guards
_RAW = {"cpu": _guards._empty_strided_cpu, "cuda": _guards._empty_strided_cuda}
_fill: list[Callable[[torch.Tensor], None]] = []  # empty, or the one function in force


def _fill_bytes(tensor: torch.Tensor, start: int = 0, end: int | None = None) -> None:
    """Fills that range of the tensor's storage."""
    if not _fill:
        return
    fill = _fill.pop()  # it may allocate, too
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            block = _RAW[tensor.device.type]((0,), (1,), torch.uint8).set_(tensor.untyped_storage())
            fill(block[start:end])
    finally:
        _fill.append(fill)


def _allocate(device: str, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    tensor = _RAW[device](tuple(size), tuple(stride), dtype)
    if tensor.numel():
        _fill_bytes(tensor)
    return tensor


def _resize(
    device: str, keys: Any, tensor: torch.Tensor, size: Sequence[int], **options: Any
) -> torch.Tensor:
    """Sits above the device's own kernel, and passes the call on to it."""
    is_watched = tensor.device.type == device and tensor.layout == torch.strided
    bytes_before = tensor.untyped_storage().nbytes() if is_watched else 0
    with torch._C.DisableTorchFunction():
        below = keys.remove(torch._C.DispatchKey.BackendSelect)
        torch.ops.aten.resize_.default.redispatch(below, tensor, size, **options)
    if is_watched and tensor.untyped_storage().nbytes() > bytes_before:
        _fill_bytes(tensor, bytes_before)
    return tensor


def _empty_out(size: Sequence[int], *, out: torch.Tensor, memory_format: Any = None) -> torch.Tensor:
    out.resize_(size, memory_format=memory_format)
    start = int(out.storage_offset()) * out.element_size()
    if out.numel() and out.is_contiguous(memory_format=memory_format or torch.contiguous_format):
        _fill_bytes(out, start, start + out.nbytes)
    return out


def _empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> torch.Tensor:
    device = options.get("device") or torch.device("cpu")
    dtype = options.get("dtype") or torch.get_default_dtype()
    if device.type == "cpu":
        return _allocate("cpu", size, stride, dtype)
    torch.cuda.init()
    with torch.cuda.device(device):
        return _allocate("cuda", size, stride, dtype)


def _empty(size: Sequence[int], memory_format: Any = None, **options: Any) -> torch.Tensor:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        stride = torch.empty(size, device="meta", memory_format=memory_format).stride()
    return _empty_strided(size, stride, **options)


@contextmanager
def filling(device: str, fill: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """Calls `fill` on the bytes of each uninitialised tensor on `device`, and on those that resize_ adds."""
    # Generated programs skip the dispatcher. They bind this function when they are loaded, and keep it.
    direct = patch.object(_guards, f"_empty_strided_{device}", functools.partial(_allocate, device))
    with direct, torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the notice that a kernel is overridden
            # Dynamo would otherwise try to compile the hooks when they run inside a compiled call.
            library.impl("empty.memory_format", torch.compiler.disable(_empty), device.upper())
            library.impl("empty_strided", torch.compiler.disable(_empty_strided), device.upper())
            library.impl("empty.out", torch.compiler.disable(_empty_out), device.upper())
            resize = torch.compiler.disable(functools.partial(_resize, device))
            library.impl("resize_", resize, "BackendSelect", with_keyset=True)
        _fill.append(fill)
        try:
            yield
        finally:
            _fill.clear()
