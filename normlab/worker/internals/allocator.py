"""Lets the caller decide what freshly allocated memory holds.

Each block is filled as it is handed out. Filling free memory before a call is not enough: within the
call, a block can be freed and handed out again with a correct result still in it.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from normlab.worker.internals.patching import replaced

_guards: Any = torch._C._dynamo.guards
_RAW = {"cpu": _guards._empty_strided_cpu, "cuda": _guards._empty_strided_cuda}
_fill: list[Callable[[torch.Tensor], None]] = []  # empty, or the one function in force


def _allocate(device: str, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    tensor = _RAW[device](tuple(size), tuple(stride), dtype)
    if _fill and tensor.numel():
        fill = _fill.pop()  # it may allocate, too
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                fill(_RAW[device]((0,), (1,), torch.uint8).set_(tensor.untyped_storage()))
        finally:
            _fill.append(fill)
    return tensor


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
    """Calls `fill` on the bytes of each tensor that is allocated uninitialised on `device`."""
    # Generated programs skip the dispatcher. They bind this function when they are loaded, and keep it.
    direct = replaced(_guards, f"_empty_strided_{device}", functools.partial(_allocate, device))
    with direct, torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the notice that a kernel is overridden
            # Dynamo would otherwise try to compile the hooks when they run inside a compiled call.
            library.impl("empty.memory_format", torch.compiler.disable(_empty), device.upper())
            library.impl("empty_strided", torch.compiler.disable(_empty_strided), device.upper())
        _fill.append(fill)
        try:
            yield
        finally:
            _fill.clear()
