"""The libdevice functions that norm kernels call, which the interpreter lacks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

MODULES = (libdevice, cuda_libdevice)

_FORMULAS: dict[str, Callable[..., np.ndarray]] = {
    **dict.fromkeys(("rsqrt", "rsqrt_rn"), lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys(("sqrt", "sqrt_rn"), np.sqrt),
    **dict.fromkeys(("div_rn", "fast_dividef"), np.divide),
    **dict.fromkeys(("fma", "fma_rn"), lambda a, b, c: a * b + c),
    **dict.fromkeys(("pow", "fast_powf"), np.power),
    "rcp_rn": np.reciprocal,
    "add_rn": np.add,
    "sub_rn": np.subtract,
    "mul_rn": np.multiply,
    **{name: getattr(np, name) for name in ("abs", "exp", "exp2", "log", "log2", "tanh", "floor", "ceil")},
}


def _on_tensors(name: str, formula: Callable[..., np.ndarray]) -> Callable[..., Any]:
    def apply(*arguments: Any) -> Any:
        operands = [interpreter_semantic.to_tensor(argument) for argument in arguments]
        dtype = operands[0].dtype
        if dtype not in (tl.float32, tl.float64):
            raise TypeError(f"libdevice's {name} takes fp32 or fp64, not {dtype}")
        exact = formula(*(operand.handle.data.astype(np.float64) for operand in operands))
        handle = TensorHandle(exact.astype(operands[0].handle.data.dtype), dtype)
        is_block = any(operand.type.is_block() for operand in operands)
        return tl.tensor(handle, tl.block_type(dtype, list(exact.shape)) if is_block else dtype)

    return apply


# Keyed by identity, because kernels hold these functions under names of their own.
STAND_INS = {
    id(getattr(module, name)): _on_tensors(name, formula)
    for module in MODULES
    for name, formula in _FORMULAS.items()
    if hasattr(module, name)
}
