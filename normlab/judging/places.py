"""Says where in a tensor the bad elements lie."""

import itertools
import math

import torch

from normlab.core.finding import listed

MOST_RUNS = 6


def _runs(indices: list[int]) -> str:
    """Such as "0 to 3, 8 and 9"."""
    words = []
    for _, group in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        run = [str(index) for _, index in group]
        words += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    return listed(words, MOST_RUNS)


def _dimension_name(dimension: int, rank: int, is_one: bool) -> str:
    s = "" if is_one else "s"
    if dimension == rank - 1:
        return f"column{s}" if rank > 1 else f"element{s}"
    if rank == 2:
        return f"row{s}"
    if dimension == 1 and rank > 3:
        return f"channel{s} (dimension 1)"
    return f"dimension {dimension}'s {'index' if is_one else 'indices'}"


def describe_places(bad_rows: torch.Tensor, bad_columns: torch.Tensor, shape: tuple[int, ...]) -> str:
    """From a mask over the flattened leading dimensions and one over the last. Empty if nothing is bad."""
    if not bad_columns.any() or math.prod(shape) == 1:
        return ""
    leading = bad_rows.view(shape[:-1])
    masks = [leading.movedim(axis, 0).reshape(size, -1).any(1) for axis, size in enumerate(shape[:-1])]
    parts = [
        f"{_dimension_name(axis, len(shape), len(bad) == 1)} {_runs(bad)} of {len(mask)}"
        for axis, mask in enumerate([*masks, bad_columns])
        if len(bad := mask.nonzero()[:, 0].tolist()) < len(mask)
    ]
    return f"in {', and in '.join(parts)}" if parts else "in every row and column"
