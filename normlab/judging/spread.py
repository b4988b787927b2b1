"""How closely a model's result can be hit, from how far it moves when the weights move by a rounding.

A model may have billions of elements, so only the size of the errors in each row and column is kept.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from normlab.core.measurement import Comparison
from normlab.judging.scale import unless_scaled
from normlab.judging.sizes import APART, ordinary_size, sample
from normlab.judging.strength import GROSS, unless_weak
from normlab.judging.tally import Expected, Tally, rounding_of, top_of
from normlab.judging.tensors import as_rows, chunks_of

SAMPLED = 2**17  # elements of a larger tensor, which stand for it as long as they pass
WORST_ROWS = 8  # are always among them
DRAW = 0.5  # a nudge moves a result about twice as far as rounding does
STEP_ROUNDINGS = 8  # in fp32, what a few steps cost in another order


def _rms(values: torch.Tensor) -> torch.Tensor:
    return values.square().mean().sqrt()


class Spread:
    """`written` is the eager result, `narrowest` the dtype behind it, and `terms` its longest sum.

    `natural` is the size of its like, which counts where its own terms cancel.
    """

    def __init__(
        self, true: torch.Tensor, written: torch.Tensor, narrowest: torch.dtype, terms: int, natural: float
    ) -> None:
        self._shape, self._narrowest, self._dtype = true.shape, narrowest, written.dtype
        self._work = torch.promote_types(true.dtype, torch.float32)
        # A mask may be the lowest number of its dtype, which is another in a wider copy.
        is_mask = written.isfinite() & (written.abs() >= 1.99 * top_of(written.dtype))
        self.true = as_rows(written.to(true.dtype).where(is_mask, true))
        self._largest_usual = APART * max(ordinary_size(self.true), 1.0)  # a mask is large in any unit
        sizes = sample(self.true)
        self._ordinary = _rms(sizes[(sizes != 0) & self._is_usual(sizes)]).nan_to_num(0.0).item()
        self._natural = natural
        self._slack = rounding_of(written.dtype) * (STEP_ROUNDINGS + 0.3 * math.sqrt(terms))
        # For rows and for columns: the RMS and the largest of their errors, in the draw that had the most.
        self._rows, self._columns = (true.new_zeros(2, size, dtype=self._work) for size in self.true.shape)
        self._error, self._along = true.new_zeros(2, dtype=self._work)
        self._weights = torch.cat([self._usual(rows).norm(dim=1) for rows in chunks_of(self.true)])
        self._size = self._weights.norm().item() / math.sqrt(true.numel())
        self.add_draw(written, 1.0)
        self._is_zero = self._size <= GROSS * self._error.item() or not self._size

    def _is_usual(self, true: torch.Tensor) -> torch.Tensor:
        return true.abs() <= self._largest_usual

    def _usual(self, rows: slice) -> torch.Tensor:
        true = self.true[rows].to(self._work)
        return true.where(self._is_usual(true), 0.0).nan_to_num(0.0, 0.0, 0.0)

    def add_draw(self, result: torch.Tensor, weight: float = DRAW) -> None:
        grid, along = as_rows(result), self._along * 0
        by_row, by_column = torch.empty_like(self._rows), torch.zeros_like(self._columns)
        for rows in chunks_of(grid):
            true = self.true[rows].to(self._work)
            error = (grid[rows] - true).where(self._is_usual(true), 0.0).nan_to_num_(0.0, 0.0, 0.0)
            along = along + (error * true).nansum()
            squares = error.mul_(weight).square_()
            by_row[0, rows], by_row[1, rows] = squares.mean(1), squares.amax(1)
            by_column[0] += squares.sum(0) / len(grid)
            by_column[1] = by_column[1].maximum(squares.amax(0))
        self._rows, self._columns = self._rows.maximum(by_row.sqrt()), self._columns.maximum(by_column.sqrt())
        self._error = self._error.maximum(by_row[0].mean().sqrt())
        self._along = self._along.maximum(weight * along.abs())

    def _errors(self, rows: slice | torch.Tensor, true: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For each element: its likely share of the error, and the unit that its own is measured in."""
        (row, row_most), (column, column_most) = self._rows[:, rows, None], self._columns
        share = (row / _rms(self._rows[0]) * self._error * (column / _rms(column))).nan_to_num(0.0)
        own = (true.abs() * (self._error / self._size).clamp(max=1)).nan_to_num(0.0, 0.0)
        unit = row.maximum(column).maximum(share).maximum(own).maximum(row_most.minimum(column_most) / 2)
        return share.where(self._is_usual(true), own), unit

    def _expected(self, rows: slice | torch.Tensor, dtype: torch.dtype) -> Expected:
        true = self.true[rows].double()
        share, unit = self._errors(rows, true)
        size = max(self._ordinary, self._natural)
        slack = self._slack * true.abs().nan_to_num(0.0, 0.0).clamp_min(size)
        slack += torch.finfo(self._narrowest).eps / 4 * size * self._is_zero
        return Expected(
            true, unit / (torch.finfo(dtype).eps / 2), slack, (true + share)[None], self._ordinary
        )

    def _excesses(self, grid: torch.Tensor) -> Iterator[torch.Tensor]:
        for rows in chunks_of(grid):
            true, got = self.true[rows].to(self._work), grid[rows]
            unit = self._errors(rows, true)[1] + self._slack * max(self._ordinary, self._natural, 1e-30)
            excess = ((got - true).abs() / unit).where(got != true, 0.0).nan_to_num(torch.inf, torch.inf)
            yield excess.amax(1)

    def _telling_rows(self, grid: torch.Tensor) -> torch.Tensor:
        """Spread over the tensor by the rows' sizes, with those that hold the furthest elements."""
        totals, count = self._weights.double().cumsum(0), max(SAMPLED // grid.shape[1], 1)
        marks = (torch.arange(count, device=grid.device) + 0.5) / count * totals[-1]
        worst = torch.cat(list(self._excesses(grid))).topk(min(WORST_ROWS, len(grid))).indices
        return torch.cat([torch.searchsorted(totals, marks).clamp(max=len(grid) - 1), worst]).unique()

    def _tallied(self, got: torch.Tensor, dtype: torch.dtype) -> Comparison:
        grid = as_rows(got)
        if got.numel() > 2 * SAMPLED:
            rows = self._telling_rows(grid)
            tally = Tally(dtype, (len(rows), grid.shape[1]), got.device)
            tally.add(grid[rows], self._expected(rows, dtype))
            if (comparison := tally.comparison()).verdict != "wrong":
                return replace(comparison, elements=got.numel(), distribution=None)
        tally = Tally(dtype, self._shape, got.device)
        for chunk in chunks_of(grid):
            tally.add(grid[chunk], self._expected(chunk, dtype), chunk.start)
        return tally.comparison()

    def compare(self, got: torch.Tensor) -> Comparison:
        dtype = max(self._dtype, got.dtype, key=lambda each: torch.finfo(each).eps)
        comparison = self._tallied(got, dtype)
        if self._is_zero and comparison.verdict != "wrong":  # it has an absolute bound
            changes = {"detail": "", "reason": None, "sensitivity": None, "excused": 0, "error_ratio": None}
            return replace(comparison, verdict="ok", is_zero=True, **changes)  # type: ignore[arg-type]

        def share_along() -> float:
            return (self._along / (self._error * self._size * got.numel())).nan_to_num(0.0).item()

        comparison = unless_weak(
            unless_scaled(comparison, got, self.true, share_along, self._narrowest), dtype
        )
        return replace(
            comparison, excused=0
        )  # no tie excuses one here: they count against the strength alone
