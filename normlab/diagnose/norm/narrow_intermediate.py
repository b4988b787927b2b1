"""Changes the dtype to fp32 and keeps the values; in fp32, rounds the reference's statistics instead."""

import itertools
from dataclasses import replace

import numpy as np

from normlab.core.cases import Case
from normlab.core.finding import Kind
from normlab.core.measurement import Measurement
from normlab.diagnose.trials import Trials

KIND = Kind(
    "narrow-intermediate",
    cause="Statistics, squares or sums are held in 16 bits.",
    remedy="Widen to fp32 on loading, keep the mean, rstd and partial sums in fp32, and round once, at the "
    "end.",
)
SIXTEEN_BITS = ("bf16", "fp16")


def probes(trials: Trials) -> list[Case]:
    found = []
    for dtype in (dtype for dtype in trials.dtypes if dtype in SIXTEEN_BITS):
        base = trials.base.but(dtype=dtype)
        found += [base.but(mean=100.0), base.but(shape=(1025, 32))]
        if dtype == "fp16":  # squares overflow past 256, and a tiny eps is 0
            found += [base.but(scale=300.0), base.but(constant_row=True, mean=3.0, eps=1e-12, backward=False)]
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
    tensors = trials.session.arrays(plain.case)
    if narrow := [name for name in plain.faulty if _fits_sixteen_bits(tensors[name])]:
        return f"Given fp32, every element of {narrow[0]} still fits in 16 bits."
    for dtype, parts in itertools.product(SIXTEEN_BITS, (("mean", "rstd"), ("rstd",), ("mean",))):
        rounded = replace(plain.case.formula, **{f"{part}_dtype": dtype for part in parts})  # type: ignore[arg-type]
        control = trials.vary(plain, formula=rounded)
        if any(trials.improved(plain, control, name) for name in plain.faulty):
            return (
                f"It matches a reference whose {' and '.join(parts)} is rounded to {dtype}, even given fp32."
            )
    return None


def explain(failure: Measurement, trials: Trials) -> str | None:
    case = failure.case
    if not failure.having("wrong") or not all(failure.tensors[name].elements for name in failure.faulty):
        return None
    if case.dtype in SIXTEEN_BITS and trials.cures(failure, dtype="fp32", rounded_to=case.dtype):
        return "The same values pass in fp32."
    return _narrow_even_in_fp32(trials)
