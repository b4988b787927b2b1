"""Whether a pass is strong enough to count as one."""

from dataclasses import replace

import torch

from normlab.core.measurement import Comparison, Reason

GROSS = 0.1  # an error of this share of a value spoils its first digit
MOST_EXCUSED = 0.05  # of a tensor's elements


def unless_weak(comparison: Comparison, dtype: torch.dtype) -> Comparison:
    """A tensor has no verdict if a gross error would have passed too, or if much of it was excused."""
    if comparison.verdict != "ok":
        return comparison
    is_fine = dtype.is_floating_point and torch.finfo(dtype).eps < GROSS
    if comparison.excused > MOST_EXCUSED * comparison.elements:
        why = f"{comparison.excused} of {comparison.elements} elements have no certain value on this input"
    elif is_fine and (comparison.sensitivity or 0) > GROSS:
        share = min(comparison.sensitivity or 0, 1)
        why = f"rounding is so large on this input that an error of {share:.0%} would pass"
    else:
        return comparison
    return replace(comparison, verdict="skipped", detail=why, reason=Reason.WEAK)
