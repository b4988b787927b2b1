"""A norm with the residual add before it, to be timed as one call that returns y and the sum."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normlab.subjects.norm.op import NormOp


def with_add(op: NormOp) -> Callable[..., tuple[Tensor, Tensor]]:
    """It takes the residual, then the norm's own arguments. Only the shared kernel has a fused form."""
    norm: Any = op.function

    def add_then_norm(residual: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        total = x + residual
        return norm(total, *args, **kwargs), total

    if op.case.target != "triton":
        return add_then_norm

    # Not at the top, since a worker loads only the kernels that it is asked for.
    from triton_layernorm import add_layer_norm, add_rms_norm

    is_rms = op.case.op == "rms_norm"

    def fused(residual: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        if is_rms:
            return add_rms_norm(x, residual, norm.normalized_shape, norm.weight, norm.eps)
        return add_layer_norm(x, residual, norm.normalized_shape, norm.weight, norm.bias, norm.eps)

    return fused


def addends(x: Tensor) -> tuple[Tensor, Tensor]:
    """2x and -x, in turns along a row. Their sum is x exactly, so the norm's own reference applies."""
    factor = torch.where(torch.arange(x.shape[-1], device=x.device) % 2 == 0, 2, -1).to(x.dtype)
    return x * factor, x * (1 - factor)
