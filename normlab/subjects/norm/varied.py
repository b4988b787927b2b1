"""The steps of the formula as each variant has them, and the search for the variant that a target follows."""

import itertools
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from normlab.subjects.norm.formula import moments, normalise
from normlab.subjects.norm.variant import Variant

COMMON_EPS = (0.0, 1e-12, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3)


def stored_as(values: Tensor, dtype: str | None) -> Tensor:
    """Rounded, with the gradient of the exact values."""
    return values + (values.to(getattr(torch, dtype)).to(values.dtype) - values).detach() if dtype else values


def varied_steps(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, centred: bool, variant: Variant
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The mean, rstd, weight and bias to give to `normalise`."""
    mean, variance = moments(x, centred != variant.swap_centring)
    eps = eps if variant.eps is None else variant.eps
    if variant.unbiased:
        variance = variance * x.shape[-1] / (x.shape[-1] - 1)
    if variant.eps_as_floor:
        spread = variance.clamp_min(eps).sqrt()
    elif variant.eps_outside:
        spread = variance.sqrt() + eps
    else:
        spread = (variance + eps).sqrt()
    gain = weight + variant.gain_offset
    if variant.ignore_weight:
        gain = 0 * weight + 1
    if variant.ignore_bias:
        bias = 0 * bias
    return stored_as(mean, variant.mean_dtype), stored_as(1 / spread, variant.rstd_dtype), gain, bias


def _candidates() -> list[Variant]:
    """Those with the fewest departures first."""
    either = (False, True)
    axes: list[Any] = [either, either, (None, *COMMON_EPS), either, (0.0, 1.0), either, either, either]
    variants = [Variant(*option) for option in itertools.product(*axes)]
    return sorted(variants, key=lambda each: sum(getattr(each, f.name) != f.default for f in fields(each)))


def closest_variant(calls: list[tuple[dict[str, Tensor], float, bool]]) -> tuple[Variant, float]:
    """For each call's tensors, eps and centring: the variant nearest to y, and its error relative to y."""

    def misfit(variant: Variant) -> float:
        total = 0.0
        for tensors, eps, centred in calls:
            steps = varied_steps(tensors["x"], tensors["weight"], tensors["bias"], eps, centred, variant)
            total += (normalise(tensors["x"], *steps) - tensors["y"]).norm().nan_to_num(torch.inf).item()
        return total

    misfits = {variant: misfit(variant) for variant in _candidates()}
    closest = min(misfits.values())
    best = next(variant for variant, distance in misfits.items() if distance <= 1.5 * closest)
    size = sum(tensors["y"].norm().item() for tensors, _, _ in calls)
    return best, closest / size if size else torch.inf
