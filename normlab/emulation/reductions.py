"""Reductions and scans as trees, as on a GPU. The interpreter's own go in index order, a lane at a time."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import ReduceOps, ScanOps, TensorHandle

from normlab.hooks.patching import Patch


def _tensor(values: np.ndarray, dtype: Any) -> Any:
    if not values.shape:
        return tl.tensor(TensorHandle(values.reshape(1), dtype), dtype)
    return tl.tensor(TensorHandle(values, dtype), tl.block_type(dtype, list(values.shape)))


def _combine(function: Any, left: list[np.ndarray], right: list[np.ndarray], dtypes: list[Any]) -> list[Any]:
    if dtypes == [tl.float32]:  # the common cases skip the language
        if function is tl.standard._sum_combine:
            return [left[0] + right[0]]
        if function is tl.standard._elementwise_max:
            return [np.fmax(left[0], right[0])]
    combined = function(*map(_tensor, left + right, dtypes * 2))
    return [part.handle.data for part in ([combined] if isinstance(combined, tl.tensor) else combined)]


def _tree_reduce(reduction: Any, operands: tuple[Any, ...]) -> list[Any]:
    """Combines neighbours level by level, on whole blocks at a time."""
    axis = getattr(reduction.axis, "value", reduction.axis)
    dtypes = [operand.dtype for operand in operands]
    shape = operands[0].handle.data.shape
    blocks = [
        o.handle.data.ravel() if axis is None else np.moveaxis(o.handle.data, axis, 0) for o in operands
    ]
    while len(blocks[0]) > 1:
        blocks = _combine(reduction.combine_fn, [b[0::2] for b in blocks], [b[1::2] for b in blocks], dtypes)
    results = [np.array(block[0]) for block in blocks]
    if reduction.keep_dims:
        results = [np.expand_dims(r, tuple(range(len(shape))) if axis is None else axis) for r in results]
    return [_tensor(values, dtype) for values, dtype in zip(results, dtypes, strict=True)]


def _reduce(reduction: Any, operands: tuple[Any, ...]) -> Any:
    values = operands[0].handle.data
    if reduction.combine_fn is tl.standard._sum_combine and values.dtype == np.float32:
        # The common case in one call: numpy sums a contiguous last axis pairwise.
        axis = getattr(reduction.axis, "value", reduction.axis)
        if axis is None or axis in (-1, values.ndim - 1):
            total = np.ascontiguousarray(values).sum(axis=axis, keepdims=True)
            return [_tensor(total if reduction.keep_dims else total.squeeze(axis), tl.float32)]
    return _tree_reduce(reduction, operands)


def _scan(scan: Any, operands: tuple[Any, ...]) -> list[Any]:
    """Each lane takes in the one 1, 2, 4, ... places before it."""
    axis = getattr(scan.axis, "value", scan.axis)
    direction = -1 if scan.reverse else 1
    dtypes = [operand.dtype for operand in operands]
    blocks = [np.moveaxis(operand.handle.data, axis, 0)[::direction] for operand in operands]
    distance = 1
    while distance < len(blocks[0]):
        earlier = [np.roll(block, distance, axis=0) for block in blocks]
        combined = _combine(scan.combine_fn, earlier, blocks, dtypes)
        pairs = zip(blocks, combined, strict=True)
        blocks = [np.concatenate([old[:distance], new[distance:]]) for old, new in pairs]
        distance *= 2
    results = [np.moveaxis(block[::direction], 0, axis).copy() for block in blocks]
    return list(map(_tensor, results, dtypes))


def patches() -> list[Patch]:
    return [(ReduceOps, "apply_impl", _reduce), (ScanOps, "apply_impl", _scan)]
