"""Makes Triton's interpreter compute as a GPU does.

Left alone, it truncates to bf16, does bf16 arithmetic on the raw bits, and knows nothing of TF32.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from normlab.core.errors import CannotEmulate
from normlab.hooks.patching import Patch

_FP8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
_TF32_BITS = np.uint32(0xFFFFE000)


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


def numbers(value: Any) -> np.ndarray:
    """In a type that numpy can compute with."""
    if value.dtype.scalar.name in _FP8:
        return torch.from_numpy(value.data.copy()).view(_FP8[value.dtype.scalar.name]).float().numpy()
    return _widened(value).data


def _round_to_fp8(values: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    largest = torch.finfo(dtype).max  # a GPU saturates
    clipped = np.clip(values.astype(np.float32), -largest, largest)
    return torch.from_numpy(clipped).to(dtype).view(torch.uint8).numpy()


def _float_to_integer(values: np.ndarray, dtype: Any) -> np.ndarray:
    """A GPU saturates, at 16 bits or more. NaN gives 0, or the top bit where either type has 64 bits."""
    bits = max(np.dtype(dtype).itemsize * 8, 16)
    wide = np.dtype(f"{np.dtype(dtype).kind}{bits // 8}")
    lowest, highest, exact = np.iinfo(wide).min, np.iinfo(wide).max, values.astype(np.float64)
    result = np.where((exact > lowest) & (exact < highest + 1), exact, 0).astype(wide)
    result[exact <= lowest], result[exact >= highest + 1] = lowest, highest
    if 8 in (wide.itemsize, values.itemsize):
        result[np.isnan(exact)] = lowest or 1 << (bits - 1)
    return result.astype(dtype)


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
        toward_zero = rounding and rounding[0] == interpreter._ir.ROUNDING_MODE.RTZ
        kinds = source.dtype.scalar, target.scalar
        if toward_zero or any(kind.is_fp8() and kind.name not in _FP8 for kind in kinds):
            return cast(builder, source, target, *rounding)
        values = numbers(source)
        if target.scalar.name in _FP8:
            return TensorHandle(_round_to_fp8(values, _FP8[target.scalar.name]), target.scalar)
        if target.scalar.is_bf16():
            return TensorHandle(round_to_bf16(values), tl.bfloat16)
        dtype = interpreter._get_np_dtype(target.scalar)
        if source.dtype.scalar.is_floating() and target.scalar.is_int() and not target.scalar.is_bool():
            return TensorHandle(_float_to_integer(values, dtype), target.scalar)
        return TensorHandle(values.astype(dtype), target.scalar)

    return apply


def _with_16_bit_atomics(atomic: Callable[..., Any]) -> Callable[..., Any]:
    def apply(builder: Any, operation: Any, pointers: Any, value: Any, mask: Any, *ordering: Any) -> Any:
        if value.data.itemsize != 2 or operation != interpreter._ir.ATOMIC_OP.FADD:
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
                *(TensorHandle(bits, value.dtype) for bits in (old, value.data.flat[lanes]))
            )
            interpreter._interpreter.store(addresses, total.data, every)
            before.flat[lanes], waiting = old, np.setdiff1d(waiting, lanes)
        return TensorHandle(before, value.dtype)

    return apply


def _fused_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    exact = a.data.astype(np.float64) * b.data + c.data
    return TensorHandle(exact.astype(c.data.dtype), c.dtype.scalar)


def _binary(builder: Any, left: Any, right: Any, operation: Callable[..., np.ndarray]) -> Any:
    """The interpreter gives a comparison the type of its operands, and broadcasts it as that type."""
    if left.data.dtype == np.bool_:  # an integer of one bit wraps, where numpy's sum of truths is an "or"
        result = operation(left.data.astype(np.int8), right.data.astype(np.int8))
        return TensorHandle((result & 1).astype(np.bool_), tl.int1)
    result = operation(left.data, right.data)
    if result.dtype == np.bool_:
        return TensorHandle(result, tl.int1)
    return TensorHandle(result.astype(left.data.dtype, copy=False), left.dtype.scalar)


def _dot(builder: Any, a: Any, b: Any, total: Any, precision: Any, imprecise_terms: int) -> Any:
    operands = [numbers(a), numbers(b)]
    if a.dtype.scalar.is_fp32() and precision == interpreter._ir.INPUT_PRECISION.TF32:
        # Tensor cores ignore the low 13 bits. They do not round.
        operands = [(operand.view(np.uint32) & _TF32_BITS).view(np.float32) for operand in operands]
    wide = np.float32 if total.data.dtype == np.float16 else total.data.dtype
    product = operands[0].astype(wide) @ operands[1].astype(wide)
    return TensorHandle((product + total.data).astype(total.data.dtype), total.dtype.scalar)


def _erf(builder: Any, x: Any) -> Any:
    exact = torch.from_numpy(x.data.astype(np.float64)).erf().numpy()
    return TensorHandle(exact.astype(x.data.dtype), x.dtype.scalar)


def _histogram(builder: Any, lanes: Any, bins: int, mask: Any = None) -> Any:
    """A lane that is in no bin is ignored."""
    counted = (lanes.data >= 0) & (lanes.data < bins) & (True if mask is None else mask.data)
    return TensorHandle(np.bincount(lanes.data[counted], minlength=bins).astype(np.int32), tl.int32)


def _reduce_through_descriptor(builder: Any, kind: Any, descriptor: Any, value: Any, offsets: Any) -> None:
    name, dtype = kind.name, value.dtype.scalar
    if dtype.is_floating() and name != "ADD":
        raise CannotEmulate(f"Only a GPU can run a descriptor's atomic {name.lower()} of floats.")
    if dtype.is_floating():
        name = "FADD"
    elif dtype.is_int_unsigned() and name in ("MIN", "MAX"):
        name = f"U{name}"
    pointers, mask = descriptor.materialize_pointers(offsets)
    ir = interpreter._ir
    ordering = ir.MEM_SEMANTIC.RELAXED, ir.MEM_SYNC_SCOPE.GPU
    builder.create_atomic_rmw(getattr(ir.ATOMIC_OP, name), pointers, value, mask, *ordering)


def patches() -> list[Patch]:
    builder = InterpreterBuilder
    methods = {
        "unary_op": _through_fp32(builder.unary_op),
        "binary_op": _through_fp32(_binary),
        "ternary_op": _through_fp32(builder.ternary_op),
        "create_fma": _through_fp32(_fused_multiply_add),
        "create_rsqrt": _through_fp32(builder.create_rsqrt),
        "cast_impl": _rounding_casts(builder.cast_impl),
        "create_fp_to_fp": _rounding_casts(builder.create_fp_to_fp),
        "create_atomic_rmw": _with_16_bit_atomics(builder.create_atomic_rmw),
        "create_descriptor_reduce": _reduce_through_descriptor,
        "create_dot": _dot,
        "create_erf": _erf,
        "create_histogram": _histogram,
        "create_maxnumf": lambda self, a, b: self.binary_op(a, b, np.fmax),
        "create_minnumf": lambda self, a, b: self.binary_op(a, b, np.fmin),
        "get_bf16": lambda _, value: TensorHandle(round_to_bf16(np.array([value])), tl.bfloat16),
    }
    return [(builder, name, method) for name, method in methods.items()]
