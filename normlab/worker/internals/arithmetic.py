"""Makes Triton's interpreter compute as a GPU does.

Left alone, it truncates to bf16, does bf16 arithmetic on the raw bits, and reduces in index order.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle


def round_to_bf16(values: np.ndarray) -> np.ndarray:
    """The bits of the nearest bf16, ties to even."""
    single = np.ascontiguousarray(values, dtype=np.float32)
    bits = single.view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return np.where(np.isnan(single), 0x7FC0, rounded).astype(np.uint16)


def _is_bf16(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.data.dtype == np.uint16 and value.dtype.scalar.is_bf16()


def _widened(value: Any) -> Any:
    if not _is_bf16(value):
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _through_fp32(operation: Callable[..., Any]) -> Callable[..., Any]:
    def apply(builder: Any, *operands: Any) -> Any:
        if not any(map(_is_bf16, operands)):
            return operation(builder, *operands)
        result = operation(builder, *map(_widened, operands))
        is_comparison = result.data.dtype == np.bool_
        return result if is_comparison else TensorHandle(round_to_bf16(result.data), tl.bfloat16)

    return apply


def _rounding_casts(cast: Callable[..., Any]) -> Callable[..., Any]:
    def apply(builder: Any, source: Any, target: Any, *rounding: Any) -> Any:
        kinds = source.dtype.scalar, target.scalar
        toward_zero = rounding and rounding[0] == interpreter._ir.ROUNDING_MODE.RTZ
        if toward_zero or any(kind.is_fp8() for kind in kinds):
            return cast(builder, source, target, *rounding)
        values = _widened(source).data
        if target.scalar.is_bf16():
            return TensorHandle(round_to_bf16(values), tl.bfloat16)
        return TensorHandle(values.astype(interpreter._get_np_dtype(target.scalar)), target.scalar)

    return apply


def _with_bf16_atomics(atomic: Callable[..., Any]) -> Callable[..., Any]:
    def apply(builder: Any, operation: Any, pointers: Any, value: Any, mask: Any, *ordering: Any) -> Any:
        if not _is_bf16(value) or operation != interpreter._ir.ATOMIC_OP.FADD:
            return atomic(builder, operation, pointers, value, mask, *ordering)
        before, waiting = (
            np.zeros_like(value.data),
            np.flatnonzero(np.broadcast_to(mask.data, value.data.shape)),
        )
        while waiting.size:  # lanes with the same address take turns
            lanes = waiting[np.unique(pointers.data.flat[waiting], return_index=True)[1]]
            addresses, every = pointers.data.flat[lanes], np.ones(len(lanes), dtype=bool)
            old = interpreter._interpreter.load(addresses, every, before.flat[lanes], before.dtype)
            total = builder.create_fadd(
                *(TensorHandle(bits, tl.bfloat16) for bits in (old, value.data.flat[lanes]))
            )
            interpreter._interpreter.store(addresses, total.data, every)
            before.flat[lanes], waiting = old, np.setdiff1d(waiting, lanes)
        return TensorHandle(before, tl.bfloat16)

    return apply


def _fused_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    exact = a.data.astype(np.float64) * b.data + c.data
    return TensorHandle(exact.astype(c.data.dtype), c.dtype.scalar)


def _tensor(values: np.ndarray, dtype: Any) -> Any:
    if not values.shape:
        return tl.tensor(TensorHandle(values.reshape(1), dtype), dtype)
    return tl.tensor(TensorHandle(values, dtype), tl.block_type(dtype, list(values.shape)))


def _tree_reduce(reduction: Any, operands: tuple[Any, ...]) -> list[Any]:
    """Combines neighbours level by level, on whole blocks at a time."""
    axis = getattr(reduction.axis, "value", reduction.axis)
    dtypes = [operand.dtype for operand in operands]
    shape = operands[0].handle.data.shape
    blocks = [
        o.handle.data.ravel() if axis is None else np.moveaxis(o.handle.data, axis, 0) for o in operands
    ]
    while len(blocks[0]) > 1:
        halves = [_tensor(b[side::2], d) for side in (0, 1) for b, d in zip(blocks, dtypes, strict=True)]
        combined = reduction.combine_fn(*halves)
        blocks = [part.handle.data for part in (combined if isinstance(combined, tuple) else [combined])]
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
            total = np.ascontiguousarray(values).sum(axis=axis, keepdims=bool(reduction.keep_dims))
            return [_tensor(np.asarray(total), tl.float32)]
    return _tree_reduce(reduction, operands)


def install() -> None:
    builder = InterpreterBuilder
    builder.create_fma = _fused_multiply_add
    for name in ("unary_op", "binary_op", "ternary_op", "create_fma", "create_rsqrt"):
        setattr(builder, name, _through_fp32(getattr(builder, name)))
    for name in ("cast_impl", "create_fp_to_fp"):
        setattr(builder, name, _rounding_casts(getattr(builder, name)))
    builder.create_atomic_rmw = _with_bf16_atomics(builder.create_atomic_rmw)
    builder.get_bf16 = lambda _, value: TensorHandle(round_to_bf16(np.array([value])), tl.bfloat16)
    ReduceOps.apply_impl = _reduce
