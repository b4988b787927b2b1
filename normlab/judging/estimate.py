"""Estimates how closely a result can be hit, for a function that has no hand-derived error bound.

It needs only results: the true one, some sound ones, and pairs from runs with opposite jitter.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from normlab.core.measurement import Comparison
from normlab.judging.exact import compare_exactly
from normlab.judging.rounding import JITTER, dither_of
from normlab.judging.scale import shares, unless_scaled
from normlab.judging.sizes import ordinary_size, sample
from normlab.judging.strength import MOST_EXCUSED, unless_weak
from normlab.judging.tally import FAR_OFF_BY, RESIDUE, WORSE_BY, Expected, Tally, rounding_of, top_of
from normlab.judging.tensors import as_numbers, as_rows, chunks_of, same_bits, spacing

FEW_ELEMENTS = 64  # below this, one sound run says too little of how far another may land
UNDERFLOW = 2.0**-110  # a step may flush what is below 2^-126, and later ones may scale that up
STEP_ROUNDINGS = 3  # the error of a GPU's exp, division or root, in fp32 roundings


@dataclass(frozen=True)
class Sums:
    """The longest that lie behind a tensor, and the hardware that adds them up."""

    terms: int = 1  # that a kernel may add one by one
    product: int = 0  # the inner size of a matrix product


@dataclass(frozen=True)
class Hardware:
    """What a matrix product loses besides fp32's rounding, as a share of the size of its terms."""

    once: float = 0.0
    per_step: float = 0.0  # of 32 terms. Tensor cores truncate as they accumulate, so these add up

    def error(self, sums: Sums) -> float:
        return self.once + self.per_step * sums.product / 32


PLAIN = Hardware()
TENSOR_CORES = Hardware(0.0, 2.0**-24)
TF32 = Hardware(0.75 * 2.0**-10, 2.0**-24)
FP8_ACCUMULATOR = Hardware(2.0**-13, 2.0**-14)


class Estimate:
    """What is known of a floating tensor. Its sizes need few digits, so they are kept in bf16."""

    def __init__(self, true: torch.Tensor, sums: Sums, size_if_zero: float = 0.0) -> None:
        self.true, self.sums, self._size_if_zero = true, sums, size_if_zero
        self._response, self._reach = (
            as_rows(true.new_zeros(true.shape, dtype=torch.bfloat16)) for _ in range(2)
        )
        self._rise: torch.Tensor | None = None  # of the first run of a pair
        self._scatter: torch.Tensor | None = None  # the root of the sum of the draws' squared errors
        self._sounds: list[torch.Tensor] = []
        self._pairs = self._draws = 0
        self._ordinary = ordinary_size(true)
        self._compared: deque[tuple[torch.Tensor, object, Comparison]] = deque(maxlen=2)

    def _errors(self, result: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        self._compared.clear()
        true, result = as_rows(self.true), as_rows(result)
        for rows in chunks_of(true):
            yield rows, result[rows].double() - true[rows]

    def add_sound(self, result: torch.Tensor) -> None:
        """The first is the reference as written. Where it overflows, so may the target, in that row."""
        for rows, error in self._errors(result):
            reach = error.abs().nan_to_num(0.0, 0.0)
            if not self._sounds:
                size = as_rows(self.true)[rows].abs()
                overflows = (size < top_of(result.dtype)) & ~error.isfinite()
                overflows |= size.isfinite() & error.isnan()
                reach.masked_fill_(overflows.any(1, keepdim=True), torch.inf)
            self._reach[rows] = self._reach[rows].maximum(reach)
        self._sounds.append(as_rows(result))

    def add_draw(self, result: torch.Tensor) -> None:
        """One of many sound runs, whose roundings are drawn at random."""
        self._scatter = torch.zeros_like(self._reach) if self._scatter is None else self._scatter
        for rows, error in self._errors(result):
            error = error.abs().nan_to_num(0.0, 0.0)
            self._reach[rows], self._scatter[rows] = (
                self._reach[rows].maximum(error),
                self._scatter[rows].hypot(error),
            )
        self._draws += 1

    def add_jittered(self, result: torch.Tensor, is_second: bool) -> None:
        """A smooth response changes sign with the jitter, and a step does not."""
        first = self._rise if is_second else torch.empty_like(self._reach)
        if first is None:
            return
        for rows, error in self._errors(result):
            rise = (error / JITTER).nan_to_num(0.0, 0.0, 0.0)
            if is_second:
                self._response[rows] = self._response[rows].hypot(rise.abs().minimum(first[rows].abs()))
                self._reach[rows] = self._reach[rows].maximum((rise + first[rows]).abs() * JITTER)
            else:
                first[rows] = rise
        self._rise, self._pairs = None if is_second else first, self._pairs + is_second

    def _terms(self, true: torch.Tensor, response: torch.Tensor) -> torch.Tensor:
        """Jitter moves both the operands and the result of a step, and so counts each rounding twice."""
        if not self._pairs:  # the reference checks its own steps, say
            return true.abs().clamp_min(self._ordinary)
        return true.abs().maximum(response.double() / math.sqrt(2 * self._pairs))

    def _coarseness(self, dtype: torch.dtype) -> float:
        """How many roundings of their terms the sound runs lose, if a tenth of the elements lose over one."""
        true = sample(self.true)
        one_rounding = (self._terms(true, sample(self._response)) * torch.finfo(dtype).eps / 2).maximum(
            spacing(true, dtype)
        )
        errors = [sample(each) - true for each in self._sounds]
        errors += [] if self._scatter is None else [sample(self._scatter) / math.sqrt(self._draws)]
        losses = [(error.abs() / one_rounding).nan_to_num(0.0, 0.0).quantile(0.9).item() for error in errors]
        return max([1.0, *losses])

    def _sound_errors(self, rows: slice, true: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        errors = [(each[rows].double() - true).abs() for each in self._sounds] or [torch.zeros_like(true)]
        if self._scatter is not None:
            # Without the last rounding, which the limit counts anyway, and the dither that a draw adds.
            last = spacing(true, dtype).square() / 12
            earlier = (
                self._scatter[rows].double().square() / self._draws - last - (dither_of(dtype) * true) ** 2
            )
            is_few = self.true.numel() < FEW_ELEMENTS  # then a single run is mostly luck
            errors = [each / 2 if is_few else each for each in errors]
            errors += [(last + earlier.clamp_min(0) / 2.5).sqrt()]
        return torch.stack(errors)

    def _expected(self, dtype: torch.dtype, hardware: Hardware) -> Iterator[tuple[slice, Expected]]:
        eps, rounding, coarseness = torch.finfo(dtype).eps, rounding_of(dtype), self._coarseness(dtype)
        additions = rounding * (1 + 0.3 * math.sqrt(self.sums.terms)) + hardware.error(self.sums)
        usual_terms = ordinary_size(self._response) / math.sqrt(2 * max(self._pairs, 1))
        is_zero = self._ordinary <= RESIDUE * max(usual_terms, self._size_if_zero)
        usual_terms = max(usual_terms, self._size_if_zero if is_zero else self._ordinary)
        grid = as_rows(self.true)
        for rows in chunks_of(grid):
            true = grid[rows]
            terms = self._terms(true, self._response[rows])
            slack = rounding * STEP_ROUNDINGS * terms + additions * terms.clamp_min(usual_terms)
            slack += UNDERFLOW if dtype.itemsize < 8 else 0.0
            terms = terms * coarseness
            slack = slack.maximum(eps / 4 * terms) if is_zero else slack  # its terms' own roundings are left
            # A sound run that lands further off has crossed a step, and says nothing of the usual error.
            errors = self._sound_errors(rows, true, dtype)
            furthest = FAR_OFF_BY * ((eps / 2 * terms).maximum(spacing(true, dtype)) + slack)
            yardsticks = true + errors.where(errors <= furthest, 0.0)
            if self._sounds:
                yardsticks[0] = yardsticks[0].where(
                    true.abs() < top_of(dtype), self._sounds[0][rows].double()
                )
            yield rows, Expected(true, terms, slack, yardsticks, self._ordinary, self._reach[rows])

    def compare(self, got: torch.Tensor, dtype: torch.dtype, hardware: Hardware = PLAIN) -> Comparison:
        """`dtype` is the precision to hold it to. Most probes repeat a result to the bit."""
        for earlier, settings, comparison in self._compared:
            if settings == (dtype, hardware) and same_bits(earlier, got):
                return comparison
        tally, grid = Tally(dtype, got.shape, got.device, luck=1), as_rows(got)
        for rows, expected in self._expected(dtype, hardware) if got.numel() else ():
            tally.add(grid[rows], expected, rows.start)

        def share_along() -> float:
            return max((shares(each, self.true)[1] for each in self._sounds), default=1.0)

        comparison = unless_weak(unless_scaled(tally.comparison(), got, self.true, share_along, dtype), dtype)
        self._compared.append((got, (dtype, hardware), comparison))
        return self._compared[-1][2]


class Range:
    """What is known of a tensor of integers or truth values: those that rounding could lead to."""

    def __init__(self, true: torch.Tensor) -> None:
        self.true = self._lowest = self._highest = as_numbers(true)
        self._written: torch.Tensor | None = None

    def add_draw(self, result: torch.Tensor) -> None:
        result = as_numbers(result)
        self._lowest, self._highest = self._lowest.minimum(result), self._highest.maximum(result)

    def add_sound(self, result: torch.Tensor) -> None:
        self._written = result if self._written is None else self._written
        self.add_draw(result)

    def add_jittered(self, result: torch.Tensor, is_second: bool) -> None:
        self.add_draw(result)

    def compare(self, got: torch.Tensor, dtype: torch.dtype, hardware: Hardware = PLAIN) -> Comparison:
        written = self.true if self._written is None else self._written
        return compare_exactly(got, self.true, written, self._lowest, self._highest)


def is_doubtful(comparison: Comparison) -> bool:
    """Whether more runs could clear it. The few so far may have missed a tie, or been lucky in an element."""
    if comparison.verdict != "wrong" or comparison.nan or comparison.inf:
        return False
    if comparison.elements < FEW_ELEMENTS:
        return True
    if comparison.far_off:
        return comparison.far_off <= MOST_EXCUSED * comparison.elements
    return comparison.excess < WORSE_BY / 2
