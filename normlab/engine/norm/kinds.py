"""The rules that need a norm's operands. They hold for a norm in plain torch too, which has no trace."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from normlab.core.cases import DTYPES, SIXTEEN_BITS
from normlab.core.measurement import CURED_BY, Comparison, Measurement
from normlab.core.tracing import What
from normlab.engine import kinds
from normlab.engine.kinds import OFFSET_LIMIT, Clue, Rule
from normlab.engine.norm.lab import FAR_MEAN, GRID_LIMIT, STEP, NormLab, constant_rows, padded_rows
from normlab.engine.shrinking import Shrunk
from normlab.subjects.norm.variant import Variant

BLOCKS = (64, 128, 1024, 4096)  # a kernel may pad to the next power of two, or to a fixed block
MISPLACED = 0.1  # of the RMS; a value from the wrong address is at least this far off


def _small_weights(lab: NormLab, shrunk: Shrunk) -> Clue | None:
    """A backward that divides by the weight fails wherever a random one is small."""
    failure = shrunk.failure
    if not failure.faulty or set(failure.faulty) - set(failure.gradients):
        return None
    plain, at_zero = lab.one(lab.base), lab.one(lab.base.but(zero_weight=True))
    spoiled = [name for name in at_zero.faulty if name in plain.gradients]
    divides = any(at_zero.tensors[name].excess > CURED_BY * plain.tensors[name].excess for name in spoiled)
    if not divides or lab.cures(failure, zero_weight=False):
        return None
    # The layout goes too, since an expanded dy and a weight of 1 leave no dx to compare with.
    is_cured = lab.cures(failure, unit_parameters=True, zero_weight=False, layout=None)
    return Clue("degenerate-input", "small-weights") if is_cured else None


def _only_loses_digits(tensor: Comparison) -> bool:
    """Such a failure can be rare enough to pass in fewer rows by chance."""
    if tensor.verdict != "wrong" or tensor.nan or tensor.inf or tensor.max_abs is None:
        return False
    return tensor.max_abs < MISPLACED * (tensor.true_rms or 0.0)


def _boundary(lab: NormLab, shrunk: Shrunk) -> Clue | None:
    failure, case = shrunk.failure, shrunk.case
    spoiled = [name for name in failure.faulty + failure.having("raised") if name in ("y", "dx")]
    if not spoiled or all(_only_loses_digits(failure.tensors[name]) for name in spoiled):
        return None
    boundaries = [(OFFSET_LIMIT, "elements", OFFSET_LIMIT // case.width)]
    boundaries += [(rows - 1, "rows", rows) for rows in (GRID_LIMIT, GRID_LIMIT // 2)]
    for limit, unit, rows in boundaries:
        below = (rows - 1) // STEP * STEP
        if (
            case.rows >= rows
            and below
            and set(spoiled) <= set(lab.one(case.but(shape=(below, case.width))).having("ok"))
        ):
            events = lab.noted(What.WRAPS) if unit == "elements" else ()
            facts = {"rows": below, "limit": limit, "unit": unit}
            return Clue("index-overflow", "boundary", facts, events=events)
    return None


def _only_statistics_are_off(lab: NormLab, failure: Measurement) -> bool:
    """Then each row of y is still a straight line in x, once weight and bias are taken out."""
    tensors = lab.arrays(failure.case)
    x, weight, bias, y, true = (tensors[name] for name in ("x", "weight", "bias", "y", "y_reference"))
    if not np.isfinite(y).all():
        return False
    lines = np.stack([x * weight, np.broadcast_to(weight, x.shape)], -1)
    fitted = lines @ np.linalg.pinv(lines) @ (y - bias)[..., None]
    return bool(np.linalg.norm(fitted[..., 0] + bias - y) < 0.2 * np.linalg.norm(y - true))


def _block_size(lab: NormLab) -> int | None:
    """A width that is right while a ragged one just below it is not, on rows that are easy otherwise.

    Other faults also pass by luck at a power of two, but none of them spoils such rows.
    """
    if not any(lab.one(case).having("wrong") for case in padded_rows(lab.base)):
        return None
    for block in BLOCKS:
        ragged = lab.one(lab.base.but(shape=(lab.base.rows, block * 5 // 8 - 3), mean=1.0))
        if not ragged.having("wrong") or not lab.cures(ragged, shape=(lab.base.rows, block)):
            continue
        if "y" in ragged.faulty:
            return block if _only_statistics_are_off(lab, ragged) else None
        return block if "dx" in ragged.faulty or lab.cures(ragged, mean=0.0, centred=True) else None
    return None


def _padding(lab: NormLab, shrunk: Shrunk) -> Clue | None:
    case = shrunk.case
    if not shrunk.failure.having("wrong") or not (block := _block_size(lab)):
        return None
    width = max(block, 1 << (case.width - 1).bit_length())
    if case.input.file:  # captured rows can only be cut
        width = 1 << (case.width.bit_length() - 1)
    return (
        Clue("padding-in-variance", "padding")
        if lab.cures(shrunk.failure, shape=(case.rows, width))
        else None
    )


def _cancellation(lab: NormLab, shrunk: Shrunk) -> Clue | None:
    if lab.base.dtype != "fp32" or not shrunk.failure.having("wrong"):
        return None
    near, far = (lab.one(lab.base.but(mean=mean)) for mean in (FAR_MEAN / 20, FAR_MEAN))
    if not far.having("wrong") or not set(far.faulty) <= set(lab.one(lab.base).having("ok")):
        return None
    grows = any(far.tensors[name].excess > 4 * near.tensors[name].excess for name in far.faulty)
    if not grows or not lab.cures(shrunk.failure, mean=0.0, centred=True):
        return None
    ratios = [max(run.tensors[name].error_ratio or 0 for name in far.faulty) for run in (near, far)]
    return Clue("cancellation", "cancellation", {"ratios": ratios, "means": (FAR_MEAN / 20, FAR_MEAN)})


def _fits_sixteen_bits(values: np.ndarray) -> bool:
    single = values.astype(np.float32)
    with np.errstate(over="ignore"):
        return not (single.view(np.uint32) & 0xFFFF).any() or bool(
            (single.astype(np.float16) == single).all()
        )


def _narrow_even_in_fp32(lab: NormLab, shrunk: Shrunk) -> Clue | None:
    plain = lab.one(lab.base)
    if not kinds.is_inexact(shrunk.failure) or lab.base.dtype != "fp32" or not plain.having("wrong"):
        return None
    if any(plain.tensors[name].excess > 2**16 for name in plain.faulty):
        return None  # further off than any rounding to 16 bits
    tensors = lab.arrays(plain.case)
    if narrow := [name for name in plain.faulty if _fits_sixteen_bits(tensors[name])]:
        return Clue("narrow-intermediate", "fits-16-bits", {"tensor": narrow[0]})
    own = plain.case.formula if isinstance(plain.case.formula, Variant) else Variant()
    for dtype, parts in itertools.product(SIXTEEN_BITS, (("mean", "rstd"), ("rstd",), ("mean",))):
        changes: dict[str, Any] = {f"{part}_dtype": DTYPES[dtype] for part in parts}
        control = lab.one(plain.case.but(formula=replace(own, **changes)))
        if any(plain.tensors[name].is_cured_in(control.tensors[name]) for name in plain.faulty):
            return Clue(
                "narrow-intermediate", "rounded-statistics", {"parts": " and ".join(parts), "dtype": dtype}
            )
    return None


def _times_counted(lab: NormLab, failure: Measurement) -> np.ndarray | None:
    """With fewer rows than columns, each row's count can be solved for."""
    tensors, name = lab.arrays(failure.case), failure.faulty[-1]
    if name not in tensors or not np.isfinite(tensors[name]).all():
        return None
    x_hat = (tensors["y_reference"] - tensors["bias"]) / tensors["weight"]
    terms = tensors["dy"] * (x_hat if name == "dw" else 1)
    counts = np.linalg.lstsq(terms.T, tensors[name])[0]
    left, error = (
        np.linalg.norm(tensors[name] - fit) for fit in (counts @ terms, tensors[f"{name}_reference"])
    )
    return counts if left < 0.1 * error else None


def _lost_rows(lab: NormLab, shrunk: Shrunk) -> Clue | None:
    failure, case, plain = shrunk.failure, shrunk.case, lab.one(lab.base)
    if (
        not failure.faulty
        or not set(failure.having("wrong")) == set(failure.faulty) <= {"dw", "db"}
        or not case.rows
    ):
        return None
    if set(plain.faulty) & set(failure.faulty) and (counts := _times_counted(lab, plain)) is not None:
        return Clue(
            "gradient-reduction", "counted", {"counts": [round(float(each), 2) + 0 for each in counts]}
        )
    for rows in (case.rows, 64, lab.base.rows, 1):
        shape = rows, case.width
        if (
            shape != case.shape
            and not (case.input.file and rows > case.rows)
            and lab.cures(failure, shape=shape)
        ):
            return Clue("gradient-reduction", "other-rows", {"shape": shape})
    return None


def _edge(lab: NormLab, shrunk: Shrunk) -> Clue | None:
    case, base = shrunk.case, lab.base
    # Among thousands of rows of two values in 16 bits, some are constant by chance.
    is_constant_by_chance = case.width == 2 and any(lab.one(each).faulty for each in constant_rows(base))
    edges: list[tuple[bool, str, dict[str, Any]]] = [
        (case.input.zero_weight, "a weight of exactly 0", {"zero_weight": False}),
        (case.input.constant_row, "a constant row", {"constant_row": False}),
        (case.width == 1, "width 1", {"shape": (case.rows, base.width)}),
        (is_constant_by_chance, "a constant row", {"shape": base.shape}),
        (case.rows == 0, "no rows", {"shape": (base.rows, case.width)}),
    ]
    found = (edge for present, edge, without in edges if present and lab.cures(shrunk.failure, **without))
    return next((Clue("degenerate-input", "edge", {"edge": edge}) for edge in found), None)


def _no_rows(lab: NormLab, shrunk: Shrunk) -> Clue | None:
    return None if shrunk.case.rows else _edge(lab, shrunk)


RULES: tuple[Rule, ...] = (
    _boundary,
    *kinds.FIRST,
    _small_weights,
    *kinds.BY_THE_CALL,
    _no_rows,
    kinds.unwritten,
    _padding,
    _cancellation,
    kinds.narrow,
    _narrow_even_in_fp32,
    _lost_rows,
    _edge,
    *kinds.LAST,
)
