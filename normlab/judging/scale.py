"""Finds a wrong factor in a whole tensor. Roundings average out of that, however large each one is."""

from collections.abc import Callable
from dataclasses import replace

import torch

from normlab.core.measurement import Comparison, Reason
from normlab.judging.tensors import as_rows, chunks_of

ROUNDED_FACTORS = 4  # that a sound result may carry, each off by one rounding of its dtype


def shares(result: torch.Tensor, true: torch.Tensor) -> tuple[float, float, float]:
    """The error along the true value, as a share of that and of the error; and the share of luck."""
    totals, result, true = true.new_zeros(4, dtype=torch.float64), as_rows(result), as_rows(true)
    for rows in chunks_of(true):
        error = result[rows].double() - true[rows]
        error, value = (each.where(error.isfinite(), 0.0).double().flatten() for each in (error, true[rows]))
        totals += torch.stack([error.dot(value), value.dot(value), error.dot(error), value.pow(4).sum()])
    along, size, error_size, fourth = totals.clamp(-1e300, 1e300).tolist()
    size, error_size = max(size, 1e-150), max(error_size, 1e-150)
    return along / size, abs(along) / (size * error_size) ** 0.5, fourth**0.5 / size


def unless_scaled(
    comparison: Comparison,
    got: torch.Tensor,
    true: torch.Tensor,
    share_along: Callable[[], float],
    dtype: torch.dtype,
) -> Comparison:
    """`share_along` says how much of a sound error is a common factor, which does not average out."""
    least = ROUNDED_FACTORS * torch.finfo(dtype).eps / 2
    passes = comparison.verdict == "ok" or comparison.reason == Reason.WEAK
    if not passes or dtype.itemsize != 2 or (comparison.sensitivity or 0) <= least:
        return comparison
    assert comparison.limit_rms and comparison.true_rms and comparison.sensitivity
    factor, _, luck = shares(got, true)
    common = max(2 * luck, 1.5 * share_along())
    limit = max(least, common * comparison.limit_rms / comparison.true_rms)
    if limit >= comparison.sensitivity:
        return comparison
    verdict, detail = "ok", ""
    if abs(factor) > limit:
        verdict, detail = (
            "wrong",
            f"it is {abs(factor):.1%} too {'large' if factor > 0 else 'small'} as a whole",
        )
    limit_rms = comparison.limit_rms if verdict == "ok" else limit * comparison.true_rms
    return replace(
        comparison, verdict=verdict, detail=detail, reason=None, sensitivity=limit, limit_rms=limit_rms
    )
