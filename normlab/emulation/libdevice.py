"""CUDA's libdevice, which the interpreter lacks. Results are computed in float64 and rounded once."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from normlab.core.errors import CannotEmulate

Formula = Callable[..., np.ndarray]


def _from_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Formula:
    return lambda x: function(torch.from_numpy(x)).numpy()


def _round_half_away(x: np.ndarray) -> np.ndarray:
    return np.trunc(x + np.copysign(np.nextafter(0.5, 0), x))


def _norm(*sides: np.ndarray) -> np.ndarray:
    return np.hypot.reduce(sides)


_AS_IN_NUMPY = (
    "abs fabs floor ceil trunc rint sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh "
    "hypot fmod copysign isnan isinf signbit ldexp"
)
_AS_IN_TORCH = {
    **{name: name for name in ("erf", "erfc", "erfcx", "erfinv")},
    **{name: f"bessel_{name}" for name in ("j0", "j1", "y0", "y1")},
    **{"cyl_bessel_i0": "i0", "cyl_bessel_i1": "i1"},
    **{"normcdf": "ndtr", "normcdfinv": "ndtri", "lgamma": "gammaln"},
}
_IN_FLOAT64: dict[str, Formula] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in "sin cos tan tan2 sinh cosh tanh".split()},  # noqa: SIM905
    **{name: _from_torch(getattr(torch.special, own)) for name, own in _AS_IN_TORCH.items()},
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("div", "fdivide"), np.divide),
    **dict.fromkeys(("finite", "isfinite"), np.isfinite),
    **dict.fromkeys(("nearbyint", "llrint"), np.rint),
    **dict.fromkeys(("round", "llround"), _round_half_away),
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *sides: 1 / _norm(*sides)),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "rcp": np.reciprocal,
    "scalbn": np.ldexp,
    "fma": lambda a, b, c: a * b + c,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "exp10": lambda x: 10.0**x,
    "sinpi": lambda x: np.sin(np.pi * np.fmod(x, 2)),
    "cospi": lambda x: np.cos(np.pi * np.fmod(x, 2)),
    "saturate": lambda x: np.fmin(np.fmax(x, 0), 1),
    "fdim": lambda a, b: np.maximum(a - b, 0),
    "remainder": lambda a, b: a - b * np.rint(a / b),
    "erfcinv": _from_torch(lambda x: -torch.special.ndtri(x / 2) / math.sqrt(2)),
    "tgamma": np.vectorize(math.gamma, otypes=[np.float64]),
    "ilogb": lambda x: np.frexp(x)[1] - 1,
    "logb": lambda x: np.floor(np.log2(np.abs(x))),
}
_IN_ITS_OWN_TYPE: dict[str, Formula] = {
    "nextafter": np.nextafter,
    "llabs": np.abs,
    **dict.fromkeys(("popc", "popcll"), lambda x: _bits(x).sum(-1)),
    **dict.fromkeys(("clz", "clzll"), lambda x: (_bits(x)[..., ::-1].cumsum(-1) == 0).sum(-1)),
    **dict.fromkeys(("ffs", "ffsll"), lambda x: np.where(x == 0, 0, _bits(x).argmax(-1) + 1)),
}
_TO_INTEGER = {"rn": np.rint, "rz": np.trunc, "rd": np.floor, "ru": np.ceil}


def _bits(x: np.ndarray) -> np.ndarray:
    """Along a new last axis, from the lowest."""
    return (x[..., None] >> np.arange(8 * x.itemsize, dtype=x.dtype)) & 1


def _evaluate(name: str, operands: list[np.ndarray], result: np.dtype) -> np.ndarray:
    if "_as_" in name:
        return operands[0].view(result)
    if conversion := re.fullmatch(r"(?:float|double)2u?(?:int|ll)_(r.)", name):
        return _TO_INTEGER[conversion[1]](operands[0])
    if re.fullmatch(r"\w+2(float|double)_rn", name):
        return operands[0]
    # A symbol marks its type with f or d, at its end (tanhf) or at its start (fadd_rn).
    plain = name.removeprefix("fast_").removesuffix("_rn")
    for stem in (plain, re.sub("[fd]$", "", plain), re.sub("^[fd]", "", plain)):
        if stem in _IN_ITS_OWN_TYPE:
            return _IN_ITS_OWN_TYPE[stem](*operands)
        if stem in _IN_FLOAT64:
            return _IN_FLOAT64[stem](*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in operands))
    raise CannotEmulate(f"The kernel calls the external function {name}, which only a GPU can run.")


def call_external(
    builder: Any, library: str, path: str, symbol: str, operands: list[Any], result: Any, is_pure: bool
) -> Any:
    """Triton has already checked and broadcast the operands, and chosen the symbol for their types."""
    dtype = interpreter._get_np_dtype(result.scalar)
    values = _evaluate(symbol.removeprefix("__nv_"), [operand.data for operand in operands], dtype)
    return TensorHandle(values.astype(dtype), result.scalar)
