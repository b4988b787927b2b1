"""Holds an interpreted kernel to its `tl.multiple_of`, which lets a GPU read many elements at once."""

import math
from typing import Any

import numpy as np
import triton.language as tl

from normlab.emulation import rewriting
from normlab.hooks.patching import Patch

_WIDEST_ACCESS = 16  # bytes, and so at most that many elements. A promise of more has no further effect


def _run_starts(values: np.ndarray, axis: int, step: int) -> np.ndarray:
    """The promise is about the first of each run of consecutive values, along an axis that has runs."""
    lanes = np.moveaxis(values, axis, 0)
    follows = np.diff(lanes, axis=0) == step
    if len(lanes) > 1 and not follows.any():
        return lanes[:0]
    return np.concatenate([lanes[0].ravel(), lanes[1:][~follows]])


def _multiple_of(input: Any, values: Any, **_: Any) -> Any:
    if not isinstance(input, tl.tensor):
        return input
    divisors = getattr(values, "value", values)
    divisors = (
        [divisors] if isinstance(divisors, int) else [getattr(each, "value", each) for each in divisors]
    )
    is_pointer = input.dtype.is_ptr()
    step = max(input.dtype.element_ty.primitive_bitwidth // 8, 1) if is_pointer else 1
    for axis, divisor in enumerate(divisors):
        starts = _run_starts(input.handle.data.astype(np.int64), axis, step)
        if (starts % math.gcd(divisor, _WIDEST_ACCESS)).any():
            line = rewriting.users_place().code
            raise MemoryError(f"misaligned address: a value is no multiple of {divisor} in `{line}`")
    return input


def patches() -> list[Patch]:
    return [(module, "multiple_of", _multiple_of) for module in (tl, tl.core)]
