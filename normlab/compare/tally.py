"""Reduces one tensor's errors to figures and a verdict, a block of rows at a time, on its device."""

import math
from collections import defaultdict

import torch

from normlab.core.measurement import ABSOLUTE_OCTAVES, SPACING_OCTAVES, Comparison, Distribution
from normlab.ops.norm.formula import Expected

WORSE_BY = 3.0  # as torch._dynamo.utils.same allows; the order of a sum alone can give 2
FAR_OFF_BY = 8.0  # one element, in roundings of the terms that make it up
TILES = (32, 48)
# torch.testing.assert_close's defaults. The smallest atol is given at this rtol, and the other way round.
DEFAULT_RTOL = {torch.bfloat16: 1.6e-2, torch.float16: 1e-3, torch.float32: 1.3e-6}
DEFAULT_ATOL = 1e-5


def spacing(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The gap between neighbouring numbers of `dtype` at each value."""
    info = torch.finfo(dtype)
    return torch.exp2(torch.frexp(values.abs().clamp_min(info.tiny)).exponent.double() - 1) * info.eps


def _histogram(values: torch.Tensor, octaves: tuple[int, int]) -> torch.Tensor:
    """Of the positive values. The end bins take whatever lies beyond them."""
    count = octaves[1] - octaves[0]
    bins = (values.log2() - octaves[0]).floor().clamp(0, count - 1)
    return torch.histc(bins.where(values > 0, -1.0), count, 0, count).long()


class Tally:
    def __init__(self, dtype: torch.dtype, rows: int, width: int, device: torch.device) -> None:
        self.dtype, self.rows, self.width = dtype, rows, width
        zero = torch.zeros((), dtype=torch.float64, device=device)
        self.sums: dict[str, torch.Tensor] = defaultdict(lambda: zero)
        self.maxima: dict[str, torch.Tensor] = defaultdict(lambda: zero)
        self.bins = {"absolute": zero.long(), "spacings": zero.long()}
        self.tile_shape = min(TILES[0], max(rows, 1)), min(TILES[1], width)
        self.tiles = torch.zeros(2, *self.tile_shape, dtype=torch.float64, device=device)

    def add(self, got: torch.Tensor, expected: Expected, yardstick: torch.Tensor, first_row: int = 0) -> None:
        if not got.numel():
            return
        info = torch.finfo(self.dtype)
        got, true, yardstick = got.double(), expected.value, yardstick.to(self.dtype).double()
        # Where the true value is out of the dtype's range, or fp32 itself fails, no result is wrong.
        judged = (true.abs() < info.max / 2) & yardstick.isfinite() & expected.slack.isfinite()
        usable = judged & got.isfinite()

        def kept(values: torch.Tensor) -> torch.Tensor:
            return values.where(usable, 0.0)

        true = kept(true)
        error, gap, slack = kept(got - true).abs(), kept(spacing(true, self.dtype)), kept(expected.slack)
        yardstick_error = kept(yardstick - true).abs()
        one_rounding = (info.eps / 2 * kept(expected.terms)).maximum(gap / 2)
        is_exact = usable & (got == true.to(self.dtype))
        sums = {
            "judged": judged,
            "usable": usable,
            "nan": judged & got.isnan(),
            "inf": judged & got.isinf(),
            "exact": is_exact,
            "far_off": error > FAR_OFF_BY * (one_rounding + slack) + WORSE_BY * yardstick_error,
            "abs": error,
            "error²": error.square(),
            "floor²": (true.to(self.dtype).double() - true).square(),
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
            "atol": error - DEFAULT_RTOL[self.dtype] * true.abs(),
            "rtol": ((error - DEFAULT_ATOL) / true.abs()).where(error > DEFAULT_ATOL, 0.0),
        }
        for name, values in maxima.items():
            self.maxima[name] = self.maxima[name].maximum(values.max())
        self._add_to_tiles(torch.stack([sums["error²"], sums["gap²"]]).view(2, -1, self.width), first_row)

    def _add_to_tiles(self, squares: torch.Tensor, first_row: int) -> None:
        (tall, wide), device = self.tile_shape, squares.device
        rows = (torch.arange(squares.shape[1], device=device) + first_row) * tall // self.rows
        columns = torch.arange(self.width, device=device) * wide // self.width
        by_column = squares.new_zeros(2, squares.shape[1], wide).index_add_(2, columns, squares)
        self.tiles.index_add_(1, rows, by_column)

    def figures(self) -> Comparison:
        elements = self.rows * self.width
        if not elements:
            return Comparison("ok")
        total = dict(zip(self.sums, torch.stack(list(self.sums.values())).tolist(), strict=True))
        largest = dict(zip(self.maxima, torch.stack(list(self.maxima.values())).tolist(), strict=True))
        count, nan, inf, far_off = (int(total[name]) for name in ("usable", "nan", "inf", "far_off"))
        if not total["judged"]:
            return Comparison("skipped", "the true result is undefined or out of range", elements=elements)
        non_finite = f"{nan + inf} of {elements} elements are NaN or infinite"
        if not count:
            return Comparison("wrong", non_finite, nan=nan, inf=inf, elements=elements)

        # Rounding errors are uniform within half a gap. That stands in where the real ones are all zero.
        typical = math.sqrt(total["gap²"] / 12)
        floor = math.sqrt(total["floor²"]) or typical

        def ratio(squares: float) -> float:
            return math.sqrt(squares) / floor if squares or total["floor²"] else 1.0

        sound = max(math.sqrt(total["yardstick²"]), math.sqrt(max(floor, typical) ** 2 + total["slack²"]))
        # The RMS of a few elements is noisy, and so is one that a few large elements dominate.
        few = math.sqrt(total["gap⁴"]) / total["gap²"]
        limit = WORSE_BY * (1 + 2 * few) * sound / floor
        error_ratio = ratio(total["error²"])
        detail = ""
        if nan or inf:
            detail = non_finite
        elif error_ratio > limit:
            detail = f"error ratio {error_ratio:.3g}, where {limit:.3g} is allowed"
        elif far_off:
            detail = f"{far_off} of {elements} elements are far off"
        mean = total["got"] / count
        tiles = (self.tiles[0] / self.tiles[1]).sqrt().tolist()
        return Comparison(
            verdict="wrong" if detail else "ok",
            detail=detail,
            max_abs=largest["abs"],
            mean_abs=total["abs"] / count,
            error_ratio=error_ratio,
            yardstick_ratio=ratio(total["yardstick²"]),
            limit_ratio=limit,
            limit_rms=limit * floor / math.sqrt(count),
            far_off=far_off,
            exact=int(total["exact"]),
            nan=nan,
            inf=inf,
            elements=elements,
            atol=largest["atol"],
            rtol=largest["rtol"],
            mean=mean,
            std=math.sqrt(max(total["got²"] / count - mean**2, 0.0)),
            distribution=Distribution(
                tuple(self.bins["absolute"].tolist()),
                tuple(self.bins["spacings"].tolist()),
                tuple(map(tuple, tiles)),
            ),
        )
