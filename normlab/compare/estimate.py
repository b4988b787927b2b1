"""Estimates how closely a result can be hit, for a function that has no hand-derived error bound.

It needs only results: the true one, some sound ones, and pairs of true ones from slightly moved inputs.
"""

import math
from collections import deque
from dataclasses import dataclass, replace

import torch

from normlab.compare.tally import Expected, Tally, compare_exactly
from normlab.compare.tensors import as_rows, row_chunks, same_bits
from normlab.core.measurement import Comparison

FP32_ROUNDING = 2.0**-24
TF32_ROUNDING = 0.75 * 2.0**-10  # tensor cores truncate, so the errors of a product's terms add up
# Inputs move by this much of their size. That is far more than a rounding, so that a step which a sound
# kernel might cross, such as a tie or ReLU's corner, is crossed here too.
NUDGE = 64 * FP32_ROUNDING
NUDGED_ROUNDINGS = 3  # a sound kernel is exact for inputs that lie within a few roundings of the given ones
CANCELLING = 16  # how far a gradient's terms may lie above its usual row
SENTINEL = 2.0**12  # larger values may be masks, such as -1e9, which say nothing of their neighbours' size


@dataclass
class Estimate:
    """What is known of one tensor. Call `add_sound` and `add_nudged` before `compare`."""

    true: torch.Tensor
    summed: int = 1  # the most terms that a kernel may add up one by one
    multiplied: int = 0  # the length of the longest matrix product
    is_gradient: bool = False

    def __post_init__(self) -> None:
        self._sounds: list[torch.Tensor] = []
        self._squared_response = torch.zeros_like(self.true, dtype=torch.float64)
        self._step = torch.zeros_like(self._squared_response)
        self._pairs = 0
        self._compared: deque[tuple[torch.Tensor, tuple[torch.dtype, bool], Comparison]] = deque(maxlen=2)
        self._lowest = self._highest = self.true  # of an integer result, over all that is sound
        self.rounding_noise = torch.zeros((), device=self.true.device)  # see Truth

    def add_sound(self, result: torch.Tensor) -> None:
        if result.shape == self.true.shape:
            self._sounds.append(result)
            self.add_possible(result)

    def add_possible(self, result: torch.Tensor) -> None:
        """An integer result that rounding could lead to."""
        if result.shape == self.true.shape and not self.true.is_floating_point():
            self._lowest, self._highest = self._lowest.minimum(result), self._highest.maximum(result)

    @property
    def overflowing_rows(self) -> torch.Tensor:
        """Where a sound result is itself NaN or infinite, though the true one is well within its range."""
        lost = []
        for sound in self._sounds if self.true.is_floating_point() else ():
            in_range = self.true.abs() < torch.finfo(sound.dtype).max / 2
            # An output may be a mask that is meant to be infinite. A gradient never is.
            lost.append(
                as_rows(~sound.double().isfinite() & (in_range | self.is_gradient)).any(1, keepdim=True)
            )
        return torch.stack(lost).any(0) if lost else self.true.new_zeros(1, 1, dtype=torch.bool)

    def add_nudged(self, up: torch.Tensor, down: torch.Tensor) -> None:
        """The results for inputs moved in opposite ways. A smooth response cancels in their sum."""
        if not up.shape == down.shape == self.true.shape:
            return
        self.add_possible(up)
        self.add_possible(down)
        rise, fall = ((each.double() - self.true.double()).nan_to_num(0, 0, 0) for each in (up, down))
        self._squared_response += (rise.abs().minimum(fall.abs()) / NUDGE).square()
        self._step = self._step.maximum((rise + fall).abs())
        self._pairs += 1

    def _row_scale(self, values: torch.Tensor) -> torch.Tensor:
        """Each row's RMS, and at least the middle row's: a row can be small by cancellation."""
        sizes = as_rows(values).abs()
        ordinary = sizes < SENTINEL
        counted = ordinary if ordinary.sum() > sizes.numel() / 20 else sizes.isfinite()
        rms = (sizes.where(counted, 0.0).square().sum(1, True) / counted.sum(1, True).clamp_min(1)).sqrt()
        return rms.maximum(rms.median())

    def _forgiven(self, result: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """`result`, with the true value wherever it may just have landed on the other side of a step."""
        result = result.double()
        is_step = self._step > torch.finfo(dtype).eps * self.true.abs()
        return self.true.where(is_step & ((result - self.true).abs() <= 2 * self._step), result)

    def _expected(self, dtype: torch.dtype, tf32: bool) -> Expected:
        true = as_rows(self.true)
        yardstick = true
        for sound in (as_rows(self._forgiven(each, dtype)) for each in self._sounds):
            yardstick = sound.where(
                ((sound - true).abs() > (yardstick - true).abs()) & sound.isfinite(), yardstick
            )
        row_scale = self._row_scale(self.true)
        size = true.abs().maximum(row_scale)
        response = as_rows(self._squared_response / max(self._pairs, 1)).sqrt()
        # The yardstick is lucky in some elements, so each is allowed what is usual in its row.
        errors = (yardstick - true).abs().where(true.abs() < SENTINEL, torch.nan)
        usual_error = 1.5 * errors.nanmedian(1, keepdim=True).values.nan_to_num(0.0)
        terms = (true.abs() + size).maximum(response).maximum(usual_error / (torch.finfo(dtype).eps / 2))
        # Tensor cores truncate as they accumulate, so a product's error grows with its length.
        additions = 1 + 0.3 * math.sqrt(self.summed) + self.multiplied / 32
        rounding = min(FP32_ROUNDING, torch.finfo(dtype).eps / 2)
        if self.is_gradient:  # terms cancel there, so a small row may be made of terms as large as any
            largest = row_scale.max().minimum(CANCELLING * row_scale.min())
            terms = terms.maximum(largest * max(1.0, 4 * additions * rounding / torch.finfo(dtype).eps))
        slack = rounding * (NUDGED_ROUNDINGS * response + additions * size)
        slack = slack.maximum(self.rounding_noise.expand_as(self.true).reshape(true.shape))
        if tf32:
            slack = slack + TF32_ROUNDING * response.maximum(size)
        return Expected(true, terms, slack, yardstick)

    def compare(self, got: torch.Tensor, dtype: torch.dtype, tf32: bool = False) -> Comparison:
        """`dtype` is the precision to hold a floating tensor to. Most probes repeat a result to the bit."""
        for earlier, settings, comparison in self._compared:
            if settings == (dtype, tf32) and same_bits(earlier, got):
                return comparison
        comparison = self._compare_anew(got, dtype, tf32)
        self._compared.append((got, (dtype, tf32), comparison))
        return comparison

    def _compare_anew(self, got: torch.Tensor, dtype: torch.dtype, tf32: bool) -> Comparison:
        if not self.true.is_floating_point():
            return compare_exactly(got, self.true, (self._lowest <= got) & (got <= self._highest))
        tally = Tally(dtype, got.shape, got.device)
        if got.numel():
            expected, rows_got = self._expected(dtype, tf32), as_rows(self._forgiven(got, dtype))
            expected = replace(expected, value=expected.value.where(~self.overflowing_rows, torch.nan))
            for rows in row_chunks(tally.rows, tally.width):
                block = Expected(*(values[rows] for values in vars(expected).values()))
                tally.add(rows_got[rows], block, rows.start)
        return tally.comparison()
