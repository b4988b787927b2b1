"""Judges a tensor by how far rounding moves it, where no formula gives a bound."""

import math
from dataclasses import dataclass, field

import torch

from normlab.core.measurement import Comparison
from normlab.judging.sizes import APART, ordinary_sizes
from normlab.judging.strength import GROSS, unless_weak
from normlab.judging.tally import WORSE_BY
from normlab.judging.tensors import as_numbers, pieces

NUDGED_BY = 2.0  # a nudge already moves a result further than eager's own rounding does
LARGEST_BY = 2.0  # one element's error varies more than the RMS does, so it gets this much more room
FP32_ORDER = 8.0  # in fp32, the order of a sum alone costs some roundings


@dataclass(frozen=True)
class Distance:
    rms: float = 0.0
    largest: float = 0.0
    mean: float = 0.0
    nan: int = 0  # where the truth has a number
    inf: int = 0


def distance(got: torch.Tensor, true: torch.Tensor, largest_ordinary: float = math.inf) -> Distance:
    """Integers are 0 or 1 apart. A value that stands apart, as a mask does, counts as an ordinary one."""
    totals, largest = torch.zeros(4, dtype=torch.float64, device=got.device), []
    dtype = torch.float64 if true.element_size() == 8 else torch.float32
    for values, true_values in zip(pieces(got), pieces(true), strict=True):
        if not true.is_floating_point():
            values, true_values = as_numbers(values) != as_numbers(true_values), torch.zeros_like(values)
        values, true_values = values.to(dtype), true_values.to(dtype)
        if largest_ordinary < math.inf:
            scale = (true_values.abs() / largest_ordinary).nan_to_num(1.0, 1.0).clamp_min(1)
            values, true_values = values / scale, true_values / scale
        errors = (values - true_values).abs().where(true_values.isfinite() | (values != true_values), 0.0)
        errors = errors.where(~true_values.isnan(), 0.0)
        nan, inf = errors.isnan().sum(), errors.isinf().sum()
        errors = errors.nan_to_num(0.0, 0.0)
        totals += torch.stack(
            [errors.double().square().sum(), errors.sum().double(), nan.double(), inf.double()]
        )
        largest += [errors.max()] if len(errors) else []
    squares, total, nans, infs = totals.tolist()
    count = max(got.numel(), 1)
    most = torch.stack(largest).max().item() if largest else 0.0
    return Distance(math.sqrt(squares / count), most, total / count, int(nans), int(infs))


@dataclass
class Noise:
    """What rounding does to one tensor."""

    true: torch.Tensor  # from the wider copy, or else from eager
    eager: torch.Tensor
    dtype: torch.dtype  # that it was computed in
    nudged: list[Distance] = field(default_factory=list)  # from eager, with the weights moved by a rounding

    def __post_init__(self) -> None:
        sizes = ordinary_sizes(self.eager) if self.eager.is_floating_point() else self.eager.new_empty(0)
        has_gap = len(sizes) and (as_numbers(self.eager).abs() > APART * sizes[-1]).any()
        self.largest_ordinary = sizes[-1].item() if has_gap else math.inf
        self.true = self.with_eagers_masks(self.true)
        self.eager_error = self.distance(self.eager, self.true)
        self.size = self.distance(torch.zeros_like(self.true), self.true)

    def with_eagers_masks(self, wider: torch.Tensor) -> torch.Tensor:
        """A mask may be the lowest number of its dtype, which is another in a wider copy."""
        if self.largest_ordinary == math.inf:
            return wider
        eager = self.eager.to(wider.dtype)
        return eager.where(eager.abs() >= torch.finfo(self.eager.dtype).max / 2, wider)

    def distance(self, got: torch.Tensor, true: torch.Tensor) -> Distance:
        return distance(got, true, self.largest_ordinary)

    def add_nudged(self, result: torch.Tensor) -> None:
        if result.shape == self.eager.shape:
            self.nudged.append(self.distance(result, self.eager))

    @property
    def rounding(self) -> float:
        """The RMS error of rounding it once."""
        if not self.true.is_floating_point():
            return 0.0
        info = torch.finfo(self.dtype)
        return 0.2 * info.eps * max(self.size.rms, info.tiny)

    def limits(self, with_nudges: bool = True) -> tuple[float, float]:
        """For the RMS error, and for the largest."""
        floor = self.rounding * (FP32_ORDER if self.dtype.itemsize >= 4 else 1)
        factor = WORSE_BY * (1 + 2 / math.sqrt(max(self.true.numel(), 1)))
        peak = self.size.largest / self.size.rms if self.size.rms else 1.0
        rms = factor * max(self.eager_error.rms, floor)
        largest = factor * max(self.eager_error.largest, floor * peak)
        for moved in self.nudged if with_nudges else ():
            rms, largest = max(rms, NUDGED_BY * moved.rms), max(largest, NUDGED_BY * moved.largest)
        return rms, LARGEST_BY * largest

    def compare(self, got: torch.Tensor) -> Comparison:
        error = self.eager_error if got is self.eager else self.distance(got, self.true)
        limit, limit_of_largest = self.limits()
        detail = ""
        if error.nan or error.inf:
            detail = f"{error.nan + error.inf} of {got.numel()} elements are NaN or infinite"
        elif error.rms > limit:
            detail = f"RMS error {error.rms:.3g}, where rounding explains {limit:.3g}"
        elif error.largest > limit_of_largest:
            detail = (
                f"an element is off by {error.largest:.3g}, where rounding explains {limit_of_largest:.3g}"
            )
        # Eager's own error is all there is of a value that is 0, which then has an absolute bound.
        has_size = self.rounding > 0 and self.size.rms > GROSS * self.eager_error.rms

        def ratio(rms: float) -> float | None:
            return rms / self.rounding if has_size else None

        margin = max(self.size.rms / limit, self.size.largest / limit_of_largest) if has_size else 0.0
        comparison = Comparison(
            verdict="wrong" if detail else "ok",
            detail=detail,
            max_abs=error.largest,
            mean_abs=error.mean,
            error_ratio=ratio(error.rms),
            yardstick_ratio=ratio(self.eager_error.rms),
            limit_ratio=ratio(limit),
            far_off=int(error.largest > limit_of_largest),
            nan=error.nan,
            inf=error.inf,
            elements=got.numel(),
            mean=got.double().item() if got.numel() == 1 else None,
            error_rms=error.rms,
            limit_rms=limit,
            true_rms=self.size.rms,
            sensitivity=1 / margin if margin else None if self.true.is_floating_point() else 0.0,
            is_zero=not has_size and (self.true.is_floating_point() or not self.size.rms),
        )
        return comparison if got is self.eager else unless_weak(comparison, self.dtype)
