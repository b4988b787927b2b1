"""Which tensors the kernels can read where they lie, and copies of the others.

Triton orders a sum by the alignment it sees, so a kernel for unaligned rows would give other bits.
"""

from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from triton_layernorm.tile_kernels import GAP_UNIT

# Rows come in bundles, such as one token's heads in a slice of a QKV tensor. These are the rows in a bundle,
# the gap after each row, and the further gap after each bundle. Gaps count GAP_UNITs, and may be negative.
Gaps = tuple[int, int, int] | tuple[None, None, None]
NO_GAPS = (None, None, None)
_LIMIT = 2**31  # Triton would give a larger argument another type


def _is_aligned(tensor: Tensor) -> bool:
    address = tensor.data_ptr()
    return address != 0 and not address % 16 and not tensor.is_neg()


def is_packed(tensor: Tensor | None) -> bool:
    """Whether it is contiguous and 16-byte aligned, or absent."""
    return tensor is None or (tensor.is_contiguous() and _is_aligned(tensor))


def _packed_copy(tensor: Tensor) -> Tensor:
    if tensor._is_zerotensor():  # it has no storage, as the gradient of `sgn` has none
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError("The tensor has a non-zero number of elements, but its data is not allocated yet")
    return tensor.clone(memory_format=torch.contiguous_format)


def packed(tensor: Any) -> Any:
    return tensor if is_packed(tensor) else _packed_copy(tensor)


def readable(x: Tensor, normalized_dimensions: int) -> tuple[Tensor, Gaps]:
    """x and its gaps if the kernels can skip them, and otherwise a packed copy."""
    if _is_aligned(x):
        if x.is_contiguous():
            return x, NO_GAPS
        if gaps := _gaps(x.shape, x.stride(), normalized_dimensions):
            return x, gaps
    return _packed_copy(x), NO_GAPS


def _merged(shape: tuple[int, ...], strides: tuple[int, ...]) -> list[tuple[int, int]]:
    """The sizes and strides of the fewest dimensions that visit the same elements, innermost first."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if merged and stride == prod(merged[-1]):
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        elif size > 1:
            merged.append((size, stride))
    return merged


@lru_cache(maxsize=1024)
def _gaps(shape: tuple[int, ...], strides: tuple[int, ...], normalized_dimensions: int) -> Gaps | None:
    split, unit = len(shape) - normalized_dimensions, GAP_UNIT.value
    rows, width = prod(shape[:split]), prod(shape[split:])
    levels = _merged(shape[:split], strides[:split])
    if _merged(shape[split:], strides[split:]) != [(width, 1)] or len(levels) not in (1, 2):
        return None
    bundle, row_stride = levels[0]
    bundle_gap = levels[1][1] - bundle * row_stride if len(levels) == 2 else 0
    if width % unit or row_stride % unit or bundle_gap % unit:
        return None
    gaps = bundle, (row_stride - width) // unit, bundle_gap // unit
    return gaps if max(rows, *map(abs, gaps)) < _LIMIT else None
