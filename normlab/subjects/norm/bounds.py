"""A norm's true results for a block of rows, with first-order bounds on the error of sound arithmetic."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from normlab.core.cases import Case
from normlab.judging.tally import FP32_ROUNDING, Expected
from normlab.subjects.norm.formula import normalise, statistics
from normlab.subjects.norm.variant import Variant
from normlab.subjects.norm.varied import varied_steps
from normlab.subjects.op import Tensors

FEW_COLUMNS = 3


def _steps(x: Tensor, weight: Tensor, bias: Tensor, case: Case) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    centred = case.op == "layer_norm"
    if isinstance(case.formula, Variant):
        return varied_steps(x, weight, bias, case.eps, centred, case.formula)
    return *statistics(x, case.eps, centred), weight, bias


def _with_gradients(forward: Callable[..., Tensor], rows: Tensors, dtype: torch.dtype) -> Tensors:
    x, weight, bias = (rows[name].detach().to(dtype).requires_grad_() for name in ("x", "weight", "bias"))
    with torch.enable_grad():
        y = forward(x, weight, bias)
        dx, dw, db = torch.autograd.grad(y, (x, weight, bias), rows["dy"].to(dtype))
    return {"y": y.detach(), "dx": dx, "dw": dw, "db": db}


def by_formula(rows: Tensors, case: Case, dtype: torch.dtype = torch.float64) -> Tensors:
    return _with_gradients(lambda x, w, b: normalise(x, *_steps(x, w, b, case)), rows, dtype)


def _yardstick(rows: Tensors, case: Case) -> Tensors:
    """What torch gives for the same rows in fp32."""
    if case.formula or not rows["x"].numel():  # torch has no such op; the formula stands in
        return by_formula(rows, case, torch.float32)
    if case.op == "layer_norm":
        return _with_gradients(lambda x, w, b: F.layer_norm(x, w.shape, w, b, case.eps), rows, torch.float32)
    return _with_gradients(lambda x, w, b: F.rms_norm(x, w.shape, w, case.eps) + b, rows, torch.float32)


def _terms_and_slack(rows: Tensors, case: Case) -> dict[str, tuple[Tensor, Tensor]]:
    x, dy = rows["x"].double(), rows["dy"].double()
    mean, rstd, weight, bias = _steps(x, rows["weight"].double(), rows["bias"].double(), case)
    x_hat = (x - mean) * rstd
    g = dy * weight
    width = x.shape[-1]

    # The two row sums in dx can be near 0 by chance, so their usual size counts as well as their value.
    through_variance = (g * x_hat).mean(-1, keepdim=True).abs()
    variance_size = through_variance + (g * x_hat).norm(dim=-1, keepdim=True) / width
    through_mean = mean_size = shift = torch.zeros_like(rstd)
    if (case.op == "layer_norm") != getattr(case.formula, "swap_centring", False):
        through_mean = g.mean(-1, keepdim=True).abs()
        mean_size = through_mean + g.norm(dim=-1, keepdim=True) / width
        # A mean held in fp32 is off in proportion to the row's size, not to its spread.
        shift = 1.5 * FP32_ROUNDING * rstd * x.square().mean(-1, keepdim=True).sqrt()

    y_terms = (x_hat * weight).abs() + bias.abs()
    dx_terms = rstd * (g.abs() + mean_size + x_hat.abs() * variance_size)
    dx_shift = rstd * shift * ((x_hat.abs() + shift) * through_mean + through_variance)
    return {
        "y": (y_terms, FP32_ROUNDING * y_terms + shift * weight.abs()),
        "dx": (dx_terms, FP32_ROUNDING * dx_terms + dx_shift),
        "dw": ((dy * x_hat).norm(dim=0, keepdim=True), (dy * shift).norm(dim=0, keepdim=True)),
        "db": (dy.norm(dim=0, keepdim=True), dy.new_zeros(1, width)),
    }


def expected_for(rows: Tensors, case: Case) -> dict[str, Expected]:
    """dw and db are this block's share, as one row: see `add_up`."""
    true, sound = by_formula(rows, case), _yardstick(rows, case)
    expected = {
        name: Expected(true[name].view(terms.shape), terms, slack, sound[name].double().view(1, *terms.shape))
        for name, (terms, slack) in _terms_and_slack(rows, case).items()
    }
    # A normalised row has size 1, and a kernel may leave one rounding of that in an element near 0.
    return expected | {"y": replace(expected["y"], ordinary=rows["weight"].double().abs())}


def add_up(total: Expected | None, share: Expected) -> Expected:
    if total is None:
        return share
    terms, slack = total.terms.hypot(share.terms), total.slack.hypot(share.slack)
    return Expected(total.value + share.value, terms, slack, total.yardsticks + share.yardsticks)


def with_summation_slack(total: Expected, rows: int, dtype: torch.dtype) -> Expected:
    """Adding rows one by one, as atomics do, is sound, and its error grows with the root of their count."""
    summation = FP32_ROUNDING * (1 + 0.3 * rows**0.5) * total.terms.maximum(total.value.abs())
    if total.value.numel() < FEW_COLUMNS:
        # So few sums can all be near 0 by chance, while terms that were rounded once leave the usual error.
        summation = summation + 0.3 * torch.finfo(dtype).eps * total.terms
    return replace(total, slack=total.slack + summation)
