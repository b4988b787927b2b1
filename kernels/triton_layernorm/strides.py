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


def is_packed(tensor: Tensor | None) -> bool:
    """Whether it is contiguous and 16-byte aligned, or absent."""
    return tensor is None or (tensor.is_contiguous() and not tensor.data_ptr() % 16 and not tensor.is_neg())


def packed(tensor: Any) -> Any:
    return tensor if is_packed(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def readable(x: Tensor, normalized_dimensions: int) -> tuple[Tensor, Gaps]:
    """x and its gaps if the kernels can skip them, and otherwise a packed copy."""
    if not x.data_ptr() % 16 and not x.is_neg():
        if x.is_contiguous():
            return x, NO_GAPS
        if gaps := _gaps(x.shape, x.stride(), normalized_dimensions):
            return x, gaps
    return x.clone(memory_format=torch.contiguous_format), NO_GAPS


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
