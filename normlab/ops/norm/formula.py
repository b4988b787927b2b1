"""LayerNorm, RMSNorm and their gradients, written out. Given float64, this is the reference."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from normlab.core.cases import Case, Formula
from normlab.ops.norm.inputs import Inputs, torch_dtype

FP32_ROUNDING = 2.0**-24


@dataclass(frozen=True)
class Expected:
    """A tensor's true value, with two sizes that say how closely it can be hit."""

    value: torch.Tensor
    terms: torch.Tensor  # the size of what was added up to give it
    slack: torch.Tensor  # how far sound fp32 arithmetic in some other order may land from it


def _stored_as(values: torch.Tensor, dtype: str | None) -> torch.Tensor:
    return values.to(torch_dtype(dtype)).to(values.dtype) if dtype else values


def reference(rows: Inputs, case: Case) -> dict[str, Expected]:
    """For a block of rows. dw and db are that block's share: see `add_up`."""
    x, w, b, dy = rows.x, rows.weight, rows.bias, rows.dy  # (R, N), (N,), (N,), (R, N)
    formula = case.formula
    centred = (case.op == "layer_norm") != formula.swap_centring
    eps = case.eps if formula.eps is None else formula.eps
    n = x.shape[-1] - formula.unbiased
    w = torch.ones_like(w) if formula.ignore_weight else w + formula.gain_offset
    b = torch.zeros_like(b) if formula.ignore_bias else b

    mean = x.mean(-1, keepdim=True) * centred  # (R, 1)
    variance = (x - mean).square().sum(-1, keepdim=True) / n  # (R, 1)
    guarded = variance.clamp_min(eps) if formula.eps_as_floor else variance + eps * (not formula.eps_outside)
    root = guarded.sqrt()  # (R, 1)
    rstd = _stored_as(1 / (root + eps * formula.eps_outside), formula.rstd_dtype)  # (R, 1)
    x_hat = (x - _stored_as(mean, formula.mean_dtype)) * rstd  # (R, N)
    y = x_hat * w + b  # (R, N)

    g = dy * w  # (R, N)
    through_mean = g.mean(-1, keepdim=True) * centred  # (R, 1)
    through_variance = (g * x_hat).sum(-1, keepdim=True) / n  # (R, 1)
    if formula.eps_outside:
        through_variance = through_variance / (root * rstd)
    if formula.eps_as_floor:
        through_variance = through_variance * (variance > eps)
    dx = rstd * (g - through_mean - x_hat * through_variance)  # (R, N)
    dw = (dy * x_hat).sum(0)  # (N,)
    db = dy.sum(0)  # (N,)

    # A mean held in fp32 is off in proportion to the row's size, not to its spread.
    shift = 1.5 * FP32_ROUNDING * rstd * x.square().mean(-1, keepdim=True).sqrt() * centred
    y_terms = (x_hat * w).abs() + b.abs()
    # The two row sums can be near 0 by chance, so their usual size counts as well as their value.
    mean_size = through_mean.abs() + centred * g.norm(dim=-1, keepdim=True) / x.shape[-1]
    variance_size = through_variance.abs() + (g * x_hat).norm(dim=-1, keepdim=True) / x.shape[-1]
    dx_terms = rstd * (g.abs() + mean_size + x_hat.abs() * variance_size)
    dx_shift = rstd * shift * ((x_hat.abs() + shift) * through_mean.abs() + through_variance.abs())
    dx_slack = FP32_ROUNDING * dx_terms + dx_shift
    return {
        "y": Expected(y, y_terms, FP32_ROUNDING * y_terms + shift * w.abs()),
        "dx": Expected(dx, dx_terms, dx_slack),
        "dw": Expected(dw, (dy * x_hat).norm(dim=0), (dy * shift).norm(dim=0)),
        "db": Expected(db, dy.norm(dim=0), torch.zeros_like(db)),
    }


def add_up(total: Expected | None, share: Expected) -> Expected:
    if total is None:
        return share
    return Expected(total.value + share.value, total.terms.hypot(share.terms), total.slack.hypot(share.slack))


def with_summation_slack(total: Expected, rows: int) -> Expected:
    """Adding rows one by one, as atomics do, is sound, and its error grows with the root of their count."""
    summation = FP32_ROUNDING * (1 + 0.3 * rows**0.5) * total.terms.maximum(total.value.abs())
    return Expected(total.value, total.terms, total.slack + summation)


def yardstick(rows: Inputs, case: Case) -> dict[str, torch.Tensor]:
    """What torch gives for the same rows in fp32."""
    if case.formula != Formula() or not rows.x.numel():  # torch has no such op; the formula stands in
        return {name: expected.value for name, expected in reference(rows, case).items()}
    with torch.enable_grad():
        x, w, b = (tensor.detach().requires_grad_() for tensor in (rows.x, rows.weight, rows.bias))
        if case.op == "layer_norm":
            y = F.layer_norm(x, w.shape, w, b, case.eps)
        else:
            y = F.rms_norm(x, w.shape, w, case.eps) + b
        dx, dw, db = torch.autograd.grad(y, (x, w, b), rows.dy)
    return {"y": y.detach(), "dx": dx, "dw": dw, "db": db}
