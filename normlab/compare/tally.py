"""Reduces one tensor's errors to figures and a verdict, a block of rows at a time, on its device."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch

from normlab.compare.places import describe_places
from normlab.compare.tensors import as_rows, spacing
from normlab.core.measurement import ABSOLUTE_OCTAVES, SPACING_OCTAVES, Comparison, Distribution

WORSE_BY = 3.0  # as torch._dynamo.utils.same allows; the order of a sum alone can give 2
FAR_OFF_BY = 8.0  # one element, in roundings of the terms that make it up
TILES = (32, 48)
# torch.testing.assert_close's defaults. The smallest atol is given at this rtol, and the other way round.
DEFAULT_RTOL = {torch.bfloat16: 1.6e-2, torch.float16: 1e-3, torch.float32: 1.3e-6, torch.float64: 1e-7}
DEFAULT_ATOL = 1e-5


@dataclass(frozen=True)
class Expected:
    """A tensor's true value, with what says how closely it can be hit. All are in float64."""

    value: torch.Tensor
    terms: torch.Tensor  # the size of what was added up to give it
    slack: torch.Tensor  # how far sound fp32 arithmetic in some other order may land from it
    yardstick: torch.Tensor  # what one sound implementation gives


def _histogram(values: torch.Tensor, octaves: tuple[int, int]) -> torch.Tensor:
    """Of the positive values. The end bins take whatever lies beyond them."""
    count = octaves[1] - octaves[0]
    bins = (values.log2() - octaves[0]).floor().clamp(0, count - 1)
    return torch.histc(bins.where(values > 0, -1.0), count, 0, count).long()


class Tally:
    """`dtype` is the precision that the tensor is held to."""

    def __init__(self, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> None:
        self.dtype, self.shape = dtype, tuple(shape)
        self.rows, self.width = math.prod(shape[:-1]), math.prod(shape[-1:])
        zero = torch.zeros((), dtype=torch.float64, device=device)
        self.sums: dict[str, torch.Tensor] = defaultdict(lambda: zero)
        self.maxima: dict[str, torch.Tensor] = defaultdict(lambda: zero)
        self.bins = {"absolute": zero.long(), "spacings": zero.long()}
        self.tile_shape = min(TILES[0], max(self.rows, 1)), min(TILES[1], self.width)
        self.tiles = torch.zeros(2, *self.tile_shape, dtype=torch.float64, device=device)
        self.bad_rows = torch.zeros(self.rows, dtype=torch.bool, device=device)
        self.bad_columns = torch.zeros(self.width, dtype=torch.bool, device=device)
        self.worst = (1.0, 0, 0.0)  # of the furthest element: its error over its limit, its index, its limit

    def _rounded(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.dtype).double()

    def add(self, got: torch.Tensor, expected: Expected, first_row: int = 0) -> None:
        """Takes tensors of (rows, width)."""
        if not got.numel():
            return
        info = torch.finfo(self.dtype)
        got, true, yardstick = self._rounded(got), expected.value, self._rounded(expected.yardstick)
        # Where the true value is out of the dtype's range, or fp32 itself fails, no size of error is known.
        judged = (true.abs() < info.max / 2) & yardstick.isfinite() & expected.slack.isfinite()
        usable = judged & got.isfinite()
        # But a value that is huge by any account, such as a mask's -inf, has to come out huge.
        is_huge = (true.abs() >= info.max / 2) & (yardstick * true.sign() >= info.max / 2)
        lost_huge = is_huge & ~(got * true.sign() > info.max / 4)

        def kept(values: torch.Tensor) -> torch.Tensor:
            return values.where(usable, 0.0)

        true = kept(true)
        error, gap, slack = kept(got - true).abs(), kept(spacing(true, self.dtype)), kept(expected.slack)
        yardstick_error = kept(yardstick - true).abs()
        one_rounding = (info.eps / 2 * kept(expected.terms)).maximum(gap / 2)
        allowed = FAR_OFF_BY * (one_rounding + slack) + WORSE_BY * yardstick_error
        sums = {
            "judged": judged,
            "usable": usable,
            "huge": is_huge,
            "nan": judged & got.isnan(),
            "inf": judged & got.isinf(),
            "exact": usable & (got == self._rounded(true)),
            "far_off": (error > allowed) | lost_huge,
            "far_from_zero": (true.abs() > allowed) | is_huge,
            "abs": error,
            "true²": true.square(),
            "error²": error.square(),
            "floor²": (self._rounded(true) - true).square(),
            "yardstick²": yardstick_error.square(),
            "gap²": gap.square(),
            "gap⁴": gap.square().square(),
            "slack²": slack.square(),
            "got": kept(got),
            "got²": kept(got).square(),
        }
        for name, values in sums.items():
            self.sums[name] = self.sums[name] + values.sum()
        self.bins["absolute"] = self.bins["absolute"] + _histogram(error, ABSOLUTE_OCTAVES)
        self.bins["spacings"] = self.bins["spacings"] + _histogram(kept(error / gap), SPACING_OCTAVES)
        maxima = {
            "abs": error,
            "atol": error - DEFAULT_RTOL.get(self.dtype, info.eps) * true.abs(),
            "rtol": ((error - DEFAULT_ATOL) / true.abs()).where(error > DEFAULT_ATOL, 0.0),
        }
        for name, values in maxima.items():
            self.maxima[name] = self.maxima[name].maximum(values.max())
        self._add_to_tiles(torch.stack([sums["error²"], sums["gap²"]]), first_row)
        self._add_places(
            sums["far_off"] | sums["nan"] | sums["inf"], kept(error / allowed), allowed, first_row
        )

    def _add_to_tiles(self, squares: torch.Tensor, first_row: int) -> None:
        (tall, wide), device = self.tile_shape, squares.device
        rows = (torch.arange(squares.shape[1], device=device) + first_row) * tall // self.rows
        columns = torch.arange(self.width, device=device) * wide // self.width
        by_column = squares.new_zeros(2, squares.shape[1], wide).index_add_(2, columns, squares)
        self.tiles.index_add_(1, rows, by_column)

    def _add_places(
        self, bad: torch.Tensor, excess: torch.Tensor, allowed: torch.Tensor, first_row: int
    ) -> None:
        if not bad.any():
            return
        self.bad_rows[first_row : first_row + len(bad)] = bad.any(1)
        self.bad_columns |= bad.any(0)
        index = int(excess.argmax())
        furthest = excess.flatten()[index].item(), first_row * self.width + index
        self.worst = max(self.worst, (*furthest, allowed.flatten()[index].item()))

    def comparison(self) -> Comparison:
        elements = self.rows * self.width
        if not elements:
            return Comparison("ok")
        total = dict(zip(self.sums, torch.stack(list(self.sums.values())).tolist(), strict=True))
        largest = dict(zip(self.maxima, torch.stack(list(self.maxima.values())).tolist(), strict=True))
        count, nan, inf, far_off = (int(total[name]) for name in ("usable", "nan", "inf", "far_off"))
        places = describe_places(self.bad_rows, self.bad_columns, self.shape)
        non_finite = f"{nan + inf} of {elements} elements are NaN or infinite"
        some_far_off = f"{far_off} of {elements} elements are far off"
        if not count and (nan or inf or far_off):
            detail = non_finite if nan or inf else some_far_off
            return Comparison("wrong", detail, nan=nan, inf=inf, elements=elements, places=places)
        if not count:
            return Comparison("skipped", "the true result is undefined or out of range", elements=elements)

        def norm(name: str) -> float:
            return math.sqrt(total[f"{name}²"])

        # Rounding errors are uniform within half a gap. That stands in where the real ones are all zero.
        typical = norm("gap") / math.sqrt(12)
        floor = norm("floor") or typical
        sound = max(norm("yardstick"), math.hypot(max(floor, typical), norm("slack")))
        # The RMS of a few elements is noisy, and so is one that a few large elements dominate.
        few = math.sqrt(total["gap⁴"]) / total["gap²"]
        limit = WORSE_BY * (1 + 2 * few) * sound
        is_zero = norm("true") <= norm("slack")  # a rounding of 0 is no unit to measure in

        def ratio(size: float) -> float | None:
            if not size and not norm("floor"):
                return 1.0
            return None if is_zero else size / floor

        root = math.sqrt(count)
        detail = ""
        if nan or inf:
            detail = non_finite
        elif norm("error") > limit and is_zero:
            detail = f"RMS error {norm('error') / root:.3g}, where the true value is 0"
        elif norm("error") > limit:
            detail = f"error ratio {norm('error') / floor:.3g}, where {limit / floor:.3g} is allowed"
        elif far_off:
            detail = some_far_off
        mean = total["got"] / count
        tiles = tuple(map(tuple, (self.tiles[0] / self.tiles[1]).sqrt().tolist()))
        absolute, spacings = (tuple(self.bins[name].tolist()) for name in ("absolute", "spacings"))
        return Comparison(
            verdict="wrong" if detail else "ok",
            detail=detail,
            max_abs=largest["abs"],
            mean_abs=total["abs"] / count,
            error_ratio=ratio(norm("error")),
            yardstick_ratio=ratio(norm("yardstick")),
            limit_ratio=ratio(limit),
            far_off=far_off,
            exact=int(total["exact"]),
            nan=nan,
            inf=inf,
            elements=elements,
            atol=largest["atol"],
            rtol=largest["rtol"],
            mean=mean,
            std=math.sqrt(max(total["got²"] / count - mean**2, 0.0)),
            error_rms=norm("error") / root,
            limit_rms=limit / root,
            true_rms=norm("true") / root,
            worst=self.worst[1:] if self.worst[0] > 1 else None,
            places=places,
            zeros_pass=norm("true") <= limit and not total["far_from_zero"],
            distribution=Distribution(absolute, spacings, tiles, self.rows, self.width),
        )


def compare_exactly(got: torch.Tensor, true: torch.Tensor, excused: torch.Tensor) -> Comparison:
    """For integers and truth values. `excused` marks the elements where rounding can decide the answer."""
    if not got.numel():
        return Comparison("ok")
    error = (got.double() - true.double()).abs()
    bad = as_rows((got.long() != true.long()) & ~excused)
    count = int(bad.sum())
    return Comparison(
        verdict="wrong" if count else "ok",
        detail=f"{count} of {got.numel()} elements differ" if count else "",
        max_abs=error.max().item(),
        mean_abs=error.mean().item(),
        far_off=count,
        exact=int((error == 0).sum()),
        elements=got.numel(),
        worst=(int(bad.flatten().byte().argmax()), 0.0) if count else None,
        places=describe_places(bad.any(1), bad.any(0), got.shape),
        zeros_pass=not true.any(),
    )
