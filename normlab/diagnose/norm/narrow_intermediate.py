"""The inputs that strain a norm's 16-bit intermediates, and the ways to see them where the input is fp32."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from normlab.core.cases import DTYPES, SIXTEEN_BITS, Case
from normlab.core.measurement import Measurement
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.general.narrow_intermediate import KIND, is_inexact
from normlab.diagnose.trials import Trials
from normlab.ops.norm.variant import Variant
from normlab.ops.norm.variations import MODEL_WIDTHS

# As a power of two: the most at which fp16 still holds dy times the weight, and every true gradient.
FP16_LOSS_SCALE = 11


def probes(trials: Trials) -> list[Case]:
    found: list[Case] = []
    for dtype in (dtype for dtype in trials.dtypes if dtype in SIXTEEN_BITS):
        base = trials.base.but(dtype=dtype)
        # A sum that is rounded only once for each tile of rows needs thousands of rows to drift.
        rows = 1025 if found or not base.backward else 4097
        found += [base.but(mean=100.0), base.but(shape=(rows, 32))]
        if dtype == "fp16":  # squares overflow past 256, and a tiny eps is 0
            found += [base.but(scale=300.0), base.but(constant_row=True, mean=3.0, eps=1e-12, no_grad=True)]
        if dtype == "fp16" and base.backward:  # a row's sum overflows, or a product with x
            scaled = base.but(gradient_exponent=FP16_LOSS_SCALE)
            found += [scaled.but(shape=(base.rows, MODEL_WIDTHS[-1])), scaled.but(scale=30.0)]
    return found


def _fits_sixteen_bits(values: np.ndarray) -> bool:
    single = values.astype(np.float32)
    with np.errstate(over="ignore"):
        return not (single.view(np.uint32) & 0xFFFF).any() or bool(
            (single.astype(np.float16) == single).all()
        )


def _narrow_even_in_fp32(trials: Trials) -> str | None:
    plain = trials.run(trials.base)
    if trials.base.dtype != "fp32" or not plain.having("wrong"):
        return None
    if any(plain.tensors[name].excess > 2**16 for name in plain.faulty):
        return None  # further off than any rounding to 16 bits
    tensors = trials.arrays(plain.case)
    if narrow := [name for name in plain.faulty if _fits_sixteen_bits(tensors[name])]:
        return f"Given fp32, every element of {narrow[0]} still fits in 16 bits."
    for dtype, parts in itertools.product(SIXTEEN_BITS, (("mean", "rstd"), ("rstd",), ("mean",))):
        changes: dict[str, Any] = {f"{part}_dtype": DTYPES[dtype] for part in parts}
        rounded = replace(
            plain.case.formula if isinstance(plain.case.formula, Variant) else Variant(), **changes
        )
        control = trials.vary(plain, formula=rounded)
        if any(trials.improved(plain, control, name) for name in plain.faulty):
            return (
                f"It matches a reference whose {' and '.join(parts)} is rounded to {dtype}, even given fp32."
            )
    return None


def explain(failure: Measurement, trials: Trials) -> Explanation | None:
    text = _narrow_even_in_fp32(trials) if is_inexact(failure) else None
    return Explanation(text) if text else None


DETECTOR = Detector(KIND, explain, probes)
