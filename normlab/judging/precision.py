"""Controls the precision that plain torch code computes in. Reproducer scripts carry this source."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Widening(TorchDispatchMode):
    """Turns every narrower float into `dtype`, so that a `.float()` in a reference loses nothing."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def widened(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.widened(each) for each in value]
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        if not any(dtype is each for each in (torch.bfloat16, torch.float16, torch.float32, torch.complex64)):
            return value
        wide = self.dtype.to_complex() if dtype.is_complex else self.dtype
        return value.to(wide) if isinstance(value, torch.Tensor) else wide

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.view.dtype and self.dtype in (args[0].dtype, self.widened(args[1])):
            raise TypeError("it reinterprets a tensor's bits, which has no meaning in another precision")
        kept = 1 if op._schema.is_mutable or op.is_view else 0  # a copy would lose the write
        options = {name: self.widened(value) for name, value in (kwargs or {}).items()}
        return op(*args[:kept], *self.widened(args[kept:]), **options)


@contextmanager
def computing_in(dtype: torch.dtype) -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with Widening(dtype):
            yield
    finally:
        torch.set_default_dtype(default)


@contextmanager
def autocasting(device: str, dtype: torch.dtype) -> Iterator[None]:
    """Launch code asks about CUDA's autocast, so that is switched on in a CPU run too."""
    before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", dtype)
    try:
        with torch.autocast(device, dtype):
            yield
    finally:
        torch.set_autocast_enabled("cuda", before[0])
        torch.set_autocast_dtype("cuda", before[1])
