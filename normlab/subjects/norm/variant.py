"""A departure from the standard formula, to test whether a target follows that one. It imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Variant:
    swap_centring: bool = False
    unbiased: bool = False
    eps: float | None = None
    eps_outside: bool = False
    gain_offset: float = 0.0
    ignore_weight: bool = False
    ignore_bias: bool = False
    eps_as_floor: bool = False
    mean_dtype: str | None = None  # the statistic is stored in this, by torch's name for it
    rstd_dtype: str | None = None
