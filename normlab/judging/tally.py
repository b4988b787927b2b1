"""Reduces one tensor's errors to figures and a verdict, a block of rows at a time, on its device."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import torch

from normlab.core.measurement import ABSOLUTE_OCTAVES, SPACING_OCTAVES, Comparison, Distribution
from normlab.judging.places import describe_places
from normlab.judging.strength import GROSS, unless_weak
from normlab.judging.tensors import spacing

FP32_ROUNDING = 2.0**-24
WORSE_BY = 3.0  # as torch._dynamo.utils.same allows; the order of a sum alone can give 2
FAR_OFF_BY = 8.0  # one element, in roundings of the terms that make it up
USUAL_ROUNDING = 0.42  # the RMS of a rounding error, over the largest that it can be
RESIDUE = 2.0**-40  # of its terms: what float64 leaves of a value that is really 0
ONE_SIDED = 0.95  # of the errors. Rounding to nearest puts half on each side
FEWEST_ONE_SIDED = 64
TILES = (32, 48)
# torch.testing.assert_close's defaults. The smallest atol is given at this rtol, and the other way round.
DEFAULT_RTOL = {torch.bfloat16: 1.6e-2, torch.float16: 1e-3, torch.float32: 1.3e-6, torch.float64: 1e-7}
DEFAULT_ATOL = 1e-5
_SQUARED = ("error", "true", "floor", "gap", "slack")  # and then each yardstick's error


@dataclass(frozen=True)
class Expected:
    """A block of a tensor's true value, with what says how closely it can be hit. All are in float64."""

    value: torch.Tensor
    terms: torch.Tensor  # the size of what was added up to give it
    slack: torch.Tensor  # how far sound fp32 arithmetic in some other order may land from it
    yardsticks: torch.Tensor  # what sound implementations give, stacked
    ordinary: torch.Tensor | float = 0.0  # the size of its usual neighbours
    reach: torch.Tensor | float = 0.0  # how far rounding can throw it, as across a tie


def rounding_of(dtype: torch.dtype) -> float:
    """That of the arithmetic behind a result of this dtype."""
    return min(FP32_ROUNDING, torch.finfo(dtype).eps / 2)


def top_of(dtype: torch.dtype) -> float:
    """Sound steps towards a larger value can overflow. An fp8 result is scaled to fill its range, though."""
    return torch.finfo(dtype).max * (2 if dtype.itemsize == 1 else 0.5)


def _histogram(values: torch.Tensor, octaves: tuple[int, int]) -> torch.Tensor:
    """Of the positive values. The end bins take whatever lies beyond them."""
    count = octaves[1] - octaves[0]
    bins = (values.log2() - octaves[0]).floor().clamp(0, count - 1)
    return torch.histc(bins.where(values > 0, -1.0), count, 0, count).long()


class Tally:
    """`dtype` is the precision that the tensor is held to.

    `luck` is the room for chance in the RMS of few elements. Less will do if the yardstick is many runs.
    """

    def __init__(
        self, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device, luck: int = 2
    ) -> None:
        self.dtype, self.shape, self.luck = dtype, tuple(shape), luck
        self.rows, self.width = math.prod(shape[:-1]), math.prod(shape[-1:])
        zero = torch.zeros((), dtype=torch.float64, device=device)
        self.sums: dict[str, torch.Tensor] = defaultdict(lambda: zero)
        self.maxima: dict[str, torch.Tensor] = defaultdict(lambda: zero)
        self.squares = zero  # of the errors as they are, and of each in its own element's unit
        self.bins = {"absolute": zero.long(), "spacings": zero.long()}
        self.tile_shape = min(TILES[0], max(self.rows, 1)), min(TILES[1], self.width)
        self.tiles = torch.zeros(2, *self.tile_shape, dtype=torch.float64, device=device)
        self.bad_rows = torch.zeros(self.rows, dtype=torch.bool, device=device)
        self.bad_columns = torch.zeros(self.width, dtype=torch.bool, device=device)
        self.worst = (1.0, 0, 0.0)  # of the furthest element: its error over its limit, its index, its limit

    def _rounded(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.dtype).double()

    def _count(self, **values: torch.Tensor) -> None:
        for name, each in values.items():
            self.sums[name] = self.sums[name] + (
                each.count_nonzero() if each.dtype == torch.bool else each.sum()
            )

    def _set_aside(
        self, got: torch.Tensor, expected: Expected, allowed: torch.Tensor, is_within: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Counts the elements whose error has no size to measure. Gives the others, and the bad ones."""
        true, top = expected.value, top_of(self.dtype)
        known = (true.abs() < top) & allowed.isfinite()
        # A value that is huge by any account, such as a mask's -inf, has to come out huge.
        is_huge = (true.abs() >= top) & (expected.yardsticks[0] * true.sign() >= top)
        # Where the reference overflows on the way too, another order of steps turns an infinity into NaN.
        overflowed = is_huge & got.isnan() & (expected.reach == torch.inf)
        lost_huge = is_huge & ~overflowed & ~(got * true.sign() > top / 2)
        error = (got - true).abs().nan_to_num(torch.inf, torch.inf)
        at_a_step = known & ~is_within & (error <= allowed + 2 * expected.reach)
        judged = known & ~at_a_step
        self._count(
            nan=judged & got.isnan(),
            inf=judged & got.isinf(),
            far_off=lost_huge,
            huge=is_huge,
            excused=at_a_step | overflowed | (~known & ~is_huge & got.isfinite()),
        )
        return judged & got.isfinite(), lost_huge | (judged & ~got.isfinite())

    def add(self, got: torch.Tensor, expected: Expected, first_row: int = 0) -> None:
        """Takes tensors of (rows, width)."""
        if not got.numel():
            return
        eps, got, true = torch.finfo(self.dtype).eps, self._rounded(got), expected.value
        size, gap, signed, slack = true.abs(), spacing(true, self.dtype), got - true, expected.slack
        unit = (
            (eps / 2 * expected.terms).maximum(gap / 2) + slack + rounding_of(self.dtype) * expected.ordinary
        )
        sound_errors = (expected.yardsticks - true).abs()
        allowed = FAR_OFF_BY * unit + WORSE_BY * sound_errors.amax(0)
        is_within = (signed.abs() <= allowed) & (size < top_of(self.dtype)) & (allowed < torch.inf)
        terms, floor, bad, usable = expected.terms, self._rounded(true) - true, None, is_within
        if not is_within.all():
            usable, bad = self._set_aside(got, expected, allowed, is_within)
            parts = got, true, size, gap, signed, slack, sound_errors, terms, floor
            got, true, size, gap, signed, slack, sound_errors, terms, floor = (
                each.where(usable, 0.0) for each in parts
            )
            unit, allowed = unit.where(usable, 1.0), allowed.where(usable, 1.0)
            self._count(far_off=usable & ~is_within)
            bad |= usable & ~is_within
        error = signed.abs()
        squares = torch.cat([torch.stack([error, size, floor, gap, slack]), sound_errors]).square_()
        self._add_squares(squares.flatten(1), unit.flatten())
        self._add_to_tiles(squares[0:4:3], first_row)
        self._count(
            usable=usable,
            exact=usable & (signed == floor),
            vague=is_within & (error > GROSS * size.clamp_min(expected.ordinary).maximum(gap / GROSS)),
            abs=error,
            terms=terms,
            got=got,
            got_squared=got.square(),
            inexact=error > 0,
            up=signed > 0,
            outward=signed * true > 0,
        )
        self._add_figures(error, size, gap, allowed)
        if bad is not None:
            self._add_places(bad, error / allowed, allowed, first_row)

    def _add_squares(self, squares: torch.Tensor, unit: torch.Tensor) -> None:
        weights, gaps = unit.square().reciprocal_(), squares[_SQUARED.index("gap")]
        plain = torch.cat([squares.sum(1), gaps.dot(gaps)[None]])
        weighted = torch.cat([squares @ weights, (gaps * weights).square_().sum()[None]])
        self.squares = self.squares + torch.stack([plain, weighted])

    def _add_figures(
        self, error: torch.Tensor, size: torch.Tensor, gap: torch.Tensor, allowed: torch.Tensor
    ) -> None:
        self.bins["absolute"] = self.bins["absolute"] + _histogram(error, ABSOLUTE_OCTAVES)
        self.bins["spacings"] = self.bins["spacings"] + _histogram(error / gap, SPACING_OCTAVES)
        maxima = {
            "abs": error,
            "atol": error - DEFAULT_RTOL.get(self.dtype, torch.finfo(self.dtype).eps) * size,
            "rtol": ((error - DEFAULT_ATOL) / size).nan_to_num_(0.0, torch.inf),
            "margin": size / allowed,
        }
        for name, values in maxima.items():
            self.maxima[name] = self.maxima[name].maximum(values.max())

    def _add_to_tiles(self, squares: torch.Tensor, first_row: int) -> None:
        (tall, wide), device = self.tile_shape, squares.device
        rows = (torch.arange(squares.shape[1], device=device) + first_row) * tall // self.rows
        columns = torch.arange(self.width, device=device) * wide // self.width
        by_column = squares.new_zeros(2, squares.shape[1], wide).scatter_add_(
            2, columns.expand_as(squares), squares
        )
        self.tiles.index_add_(1, rows, by_column)

    def _add_places(
        self, bad: torch.Tensor, excess: torch.Tensor, allowed: torch.Tensor, first_row: int
    ) -> None:
        self.bad_rows[first_row : first_row + len(bad)] = bad.any(1)
        self.bad_columns |= bad.any(0)
        index = int(excess.argmax())
        furthest = excess.flatten()[index].item(), first_row * self.width + index
        self.worst = max(self.worst, (*furthest, allowed.flatten()[index].item()))

    def _norms(self, squares: list[float], least: float = 0.0) -> dict[str, float]:
        """The root of each sum of squares, and the limit that follows from them."""
        norms = dict(zip(_SQUARED, map(math.sqrt, squares), strict=False))
        norms["yardstick"] = math.sqrt(max(squares[len(_SQUARED) : -1]))
        norms["rounding"] = norms["gap"] / math.sqrt(12)  # errors that are uniform within half a gap
        sound = max(least, norms["yardstick"], math.hypot(norms["rounding"], norms["slack"]))
        # The RMS of a few elements is noisy, and so is one that a few large elements dominate.
        few = math.sqrt(squares[-1]) / norms["gap"] ** 2
        return norms | {"limit": WORSE_BY * (1 + self.luck * few) * sound}

    @staticmethod
    def _bias(total: dict[str, float]) -> str:
        """Where the errors nearly all lie on one side, and rounding to nearest would not put them there."""
        inexact, misrounded = total["inexact"], total["usable"] - total["exact"]
        sides = {"too high": total["up"], "too low": inexact - total["up"]}
        sides = {"away from zero": total["outward"], "towards zero": inexact - total["outward"]} | sides
        is_telling = inexact >= FEWEST_ONE_SIDED and 4 * misrounded > inexact
        return next((side for side, count in sides.items() if is_telling and count > ONE_SIDED * inexact), "")

    def comparison(self) -> Comparison:
        elements = self.rows * self.width
        if not elements:
            return Comparison("ok")
        sums = torch.stack(list(self.sums.values())).tolist()
        total = defaultdict(float, zip(self.sums, sums, strict=True))
        count, nan, inf, far_off = (int(total[name]) for name in ("usable", "nan", "inf", "far_off"))
        places = describe_places(self.bad_rows, self.bad_columns, self.shape)
        detail = f"{far_off} of {elements} elements are far off" * bool(far_off)
        detail = f"{nan + inf} of {elements} elements are NaN or infinite" if nan or inf else detail
        counts = Comparison(
            "wrong" if detail else "ok",
            detail,
            far_off=far_off,
            nan=nan,
            inf=inf,
            excused=int(total["excused"]),
            elements=elements,
            places=places,
        )
        if not count and not detail:
            return replace(counts, verdict="skipped", detail="the true result is undefined or out of range")
        return unless_weak(self._with_figures(counts, total), self.dtype) if count else counts

    def _with_figures(self, counts: Comparison, total: dict[str, float]) -> Comparison:
        largest = dict(zip(self.maxima, torch.stack(list(self.maxima.values())).tolist(), strict=True))
        as_they_are, in_units = self.squares.tolist()
        plain = self._norms(as_they_are)
        weighted = self._norms(in_units, USUAL_ROUNDING * math.sqrt(total["usable"]))
        count, floor = total["usable"], plain["floor"] or plain["rounding"]
        root = math.sqrt(count)
        is_zero = plain["true"] * root <= RESIDUE * total["terms"]
        has_unit = plain["true"] > plain["slack"]  # a rounding of about 0 is no unit to measure in

        def ratio(size: float) -> float | None:
            if not size and not plain["floor"]:
                return 1.0
            return size / floor if has_unit else None

        detail = counts.detail
        if counts.nan or counts.inf:
            pass
        elif plain["error"] > plain["limit"] and has_unit:
            detail = (
                f"error ratio {plain['error'] / floor:.3g}, where {plain['limit'] / floor:.3g} is allowed"
            )
        elif plain["error"] > plain["limit"]:
            detail = f"RMS error {plain['error'] / root:.3g}, where the true value is 0"
        elif weighted["error"] > weighted["limit"] and not detail:
            detail = f"its smaller elements are {weighted['error'] / weighted['limit']:.3g} times their limit"
        margins = largest["margin"], plain["true"] / plain["limit"], weighted["true"] / weighted["limit"]
        mean = total["got"] / count
        tiles = tuple(map(tuple, (self.tiles[0] / self.tiles[1]).sqrt().tolist()))
        absolute, spacings = (tuple(self.bins[name].tolist()) for name in ("absolute", "spacings"))
        return replace(
            counts,
            verdict="wrong" if detail else "ok",
            detail=detail,
            max_abs=largest["abs"],
            mean_abs=total["abs"] / count,
            error_ratio=ratio(plain["error"]),
            yardstick_ratio=ratio(plain["yardstick"]),
            limit_ratio=ratio(plain["limit"]),
            sensitivity=None if is_zero else 1 / max(margins),
            excused=counts.excused + (0 if is_zero else int(total["vague"])),
            exact=int(total["exact"]),
            atol=largest["atol"],
            rtol=largest["rtol"],
            mean=mean,
            std=math.sqrt(max(total["got_squared"] / count - mean**2, 0.0)),
            error_rms=plain["error"] / root,
            limit_rms=plain["limit"] / root,
            true_rms=plain["true"] / root,
            weighted_excess=weighted["error"] / weighted["limit"],
            worst=self.worst[1:] if self.worst[0] > 1 else None,
            bias=self._bias(total) if not is_zero else "",
            is_zero=is_zero and not total["huge"],
            distribution=Distribution(absolute, spacings, tiles, self.rows, self.width),
        )
