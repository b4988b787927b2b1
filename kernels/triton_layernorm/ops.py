"""The passes as custom operators, for `torch.compile`, `torch.export` and whatever else traces a model.

The compiler cannot see inside a custom operator, so it can neither rewrite the kernels nor drop them.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from triton_layernorm import arguments
from triton_layernorm.arguments import signature
from triton_layernorm.passes import passes_for


def _describe(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, autocast: bool
) -> tuple[Any, ...]:
    parameters = (None if tensor is None else signature(tensor) for tensor in (weight, bias))
    return signature(x), tuple(shape), *parameters, autocast


@torch.library.custom_op("triton_layernorm::forward", mutates_args=())
def forward_op(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float, autocast: bool
) -> tuple[Tensor, Tensor]:
    """y and the statistics of each row."""
    passes = passes_for(*_describe(x, shape, weight, bias, autocast))
    y, statistics = passes.forward(x, weight, bias, eps, keep_statistics=True)
    assert statistics is not None
    return y, statistics


@forward_op.register_fake
def _forward_shapes(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float, autocast: bool
) -> tuple[Tensor, Tensor]:
    dtype = arguments.check(*_describe(x, shape, weight, bias, autocast))
    rows = prod(x.shape[: -len(shape)])
    return x.new_empty(x.shape, dtype=dtype), x.new_empty((3, rows), dtype=torch.float32)


@torch.library.custom_op("triton_layernorm::backward", mutates_args=())
def backward_op(
    dy: Tensor,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    statistics: Tensor,
    bias_dtype: torch.dtype | None,
    autocast: bool,
    needs: Sequence[bool],
) -> list[Tensor]:
    """Those of dx, dw and db that `needs` asks for, in that order."""
    weight_signature = None if weight is None else signature(weight)
    bias_signature = None if bias_dtype is None else (tuple(shape), bias_dtype, x.device)
    passes = passes_for(signature(x), tuple(shape), weight_signature, bias_signature, autocast)
    if signature(dy) != (x.shape, passes.layout.y, x.device):
        raise RuntimeError(f"Expected dy to have the shape, dtype and device of y, but got {signature(dy)}")
    gradients = passes.backward(dy, x, weight, statistics, tuple(needs))
    return [gradient for gradient in gradients if gradient is not None]


@backward_op.register_fake
def _backward_shapes(
    dy: Tensor,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    statistics: Tensor,
    bias_dtype: torch.dtype | None,
    autocast: bool,
    needs: Sequence[bool],
) -> list[Tensor]:
    gradients = ((x.shape, x.dtype), (shape, None if weight is None else weight.dtype), (shape, bias_dtype))
    return [
        x.new_empty(size, dtype=dtype)
        for (size, dtype), needed in zip(gradients, needs, strict=True)
        if needed
    ]


def traceable_gradients(
    dy: Tensor,
    saved: tuple[Any, ...],
    shape: Sequence[int],
    bias_dtype: torch.dtype | None,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """dx, dw and db through the backward operator, with None for each that is not needed."""
    x, weight, statistics = saved
    autocast = x.is_cuda and dy.dtype == torch.float32  # for an fp32 input it makes no difference
    computed = iter(backward_op(dy, x, shape, weight, statistics, bias_dtype, autocast, needs))
    return [next(computed) if needed else None for needed in needs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, ctx.shape, weight, bias, _, _ = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(x, weight, output[1])


def _differentiate(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    needs_dx, _, needs_dw, needs_db = ctx.needs_input_grad[:4]
    needs = (needs_dx, needs_dw, needs_db)
    dx, dw, db = traceable_gradients(dy, ctx.saved_tensors, ctx.shape, ctx.bias_dtype, needs)
    return dx, None, dw, db, None, None


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError("triton_layernorm has no second derivative; use torch.nn.LayerNorm for that")


forward_op.register_autograd(_differentiate, setup_context=_save)
backward_op.register_autograd(_refuse_second_derivative)
