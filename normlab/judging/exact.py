"""Judges what has no small errors: integers, truth values, and the bits that a result has kept."""

from dataclasses import replace

import torch

from normlab.core.measurement import Comparison, Reason
from normlab.judging.places import describe_places
from normlab.judging.strength import unless_weak
from normlab.judging.tensors import as_numbers, as_rows, chunks_of, dtype_name, pieces

FEWEST_TELLING = 8  # elements. So many do not all fit in a narrower dtype by chance


def compare_exactly(
    got: torch.Tensor, true: torch.Tensor, written: torch.Tensor, lowest: torch.Tensor, highest: torch.Tensor
) -> Comparison:
    """`written` is the reference's own result. Rounding can lead to anything from `lowest` to `highest`."""
    if not got.numel():
        return Comparison("ok")
    grids = [as_rows(each) for each in (got, true, written, lowest, highest)]
    bad, excused = (torch.empty(grids[0].shape, dtype=torch.bool, device=got.device) for _ in range(2))
    largest = total = exact = 0.0
    for rows in chunks_of(bad):
        values, true_values, own, low, high = (as_numbers(grid[rows]) for grid in grids)
        differs = (values != true_values) & (values != own)
        excused[rows] = differs & (low <= values) & (values <= high)
        bad[rows] = differs & ~excused[rows]
        error = (values.double() - true_values.double()).abs()
        largest, total = max(largest, error.max().item()), total + error.sum().item()
        exact += int((error == 0).sum())
    count, excused_count = int(bad.count_nonzero()), int(excused.count_nonzero())
    detail = f"{got.numel() - int(exact)} of {got.numel()} elements differ"
    detail += f", and rounding explains {got.numel() - int(exact) - count} of them" * (
        count + exact < got.numel()
    )
    comparison = Comparison(
        verdict="wrong" if count else "ok",
        detail=detail if count else "",
        max_abs=largest,
        mean_abs=total / got.numel(),
        sensitivity=0.0,
        far_off=count,
        excused=excused_count,
        exact=int(exact),
        elements=got.numel(),
        worst=(int(bad.flatten().byte().argmax()), 0.0) if count else None,
        places=describe_places(bad.any(1), bad.any(0), got.shape),
        is_zero=not as_numbers(true).any(),
    )
    return unless_weak(comparison, true.dtype)


def _needing_more_than(narrow: torch.dtype, tensor: torch.Tensor) -> int:
    return sum(int(((piece.to(narrow) != piece) & piece.isfinite()).sum()) for piece in pieces(tensor))


def unless_rounded(
    comparison: Comparison, got: torch.Tensor, sound: torch.Tensor, narrow: torch.dtype
) -> Comparison:
    """For an fp32 result that is computed from 16-bit inputs, as a master weight's gradient is.

    Its terms may have 16 bits, so its error does not show whether the sum was rounded too. Its bits do.
    """
    if comparison.verdict != "ok" or not narrow.itemsize < sound.element_size() <= got.element_size():
        return comparison
    if _needing_more_than(narrow, got) or (count := _needing_more_than(narrow, sound)) < FEWEST_TELLING:
        return comparison
    if 2 * count < sound.count_nonzero():  # a few long values among short ones can be mere residue
        return comparison
    detail = f"it is stored in {dtype_name(got.dtype)}, but has been rounded to {dtype_name(narrow)}"
    limit = (comparison.error_rms or 0) / 4
    return replace(
        comparison, verdict="wrong", detail=detail, reason=Reason.ROUNDED, far_off=count, limit_rms=limit
    )
