"""The passes as torch sees them: two custom operators for tracing, and a lighter function for eager calls.

The compiler cannot see inside a custom operator, so it can neither rewrite the kernels nor drop them.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from triton_layernorm import passes


@torch.library.custom_op("triton_layernorm::forward", mutates_args=())
def forward_op(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    y, statistics = passes.forward(x, shape, weight, bias, eps, dtype, keep_statistics=True)
    assert statistics is not None
    return y, statistics


@forward_op.register_fake
def _forward_shapes(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    rows = prod(x.shape[: -len(shape)])
    return x.new_empty(x.shape, dtype=dtype), x.new_empty((3, rows), dtype=torch.float32)


@torch.library.custom_op("triton_layernorm::backward", mutates_args=())
def backward_op(
    dy: Tensor,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    statistics: Tensor,
    needs_dx: bool,
    dw_dtype: torch.dtype | None,
    db_dtype: torch.dtype | None,
) -> list[Tensor]:
    """Those of dx, dw and db that are asked for, in that order."""
    gradients = passes.backward(dy, x, shape, weight, statistics, needs_dx, dw_dtype, db_dtype)
    return [gradient for gradient in gradients if gradient is not None]


@backward_op.register_fake
def _backward_shapes(
    dy: Tensor,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    statistics: Tensor,
    needs_dx: bool,
    dw_dtype: torch.dtype | None,
    db_dtype: torch.dtype | None,
) -> list[Tensor]:
    dx = [x.new_empty(x.shape)] if needs_dx else []
    return dx + [x.new_empty(shape, dtype=dtype) for dtype in (dw_dtype, db_dtype) if dtype is not None]


def _save(
    ctx: Any, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, statistics: Any
) -> None:
    ctx.save_for_backward(x, weight, statistics)
    ctx.shape = shape
    ctx.bias_dtype = None if bias is None else bias.dtype


def _gradients(ctx: Any, dy: Tensor, directly: bool) -> tuple[Tensor | None, ...]:
    """One gradient for each argument of the forward operator."""
    x, weight, statistics = ctx.saved_tensors
    needs_dx, _, needs_dw, needs_db = ctx.needs_input_grad[:4]
    dw_dtype = weight.dtype if needs_dw else None
    db_dtype = ctx.bias_dtype if needs_db else None
    arguments = (dy, x, ctx.shape, weight, statistics, needs_dx, dw_dtype, db_dtype)
    if directly:
        dx, dw, db = passes.backward(*arguments)
    else:
        computed = iter(backward_op(*arguments))
        dx, dw, db = (next(computed) if needed else None for needed in (needs_dx, needs_dw, needs_db))
    return dx, None, dw, db, None, None


def _setup_forward_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, shape, weight, bias, _, _ = inputs
    ctx.mark_non_differentiable(output[1])
    _save(ctx, x, shape, weight, bias, output[1])


def _differentiate_forward_op(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _gradients(ctx, dy, directly=False)


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError("triton_layernorm has no second derivative; use torch.nn.LayerNorm for that")


forward_op.register_autograd(_differentiate_forward_op, setup_context=_setup_forward_op)
backward_op.register_autograd(_refuse_second_derivative)


def is_plain_eager(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """Whether the tensors hold real memory and nothing is tracing, so the operators may be skipped."""
    return (
        not torch.compiler.is_compiling()
        and type(x) in _PLAIN_TYPES
        and type(weight) in _PLAIN_TYPES
        and type(bias) in _PLAIN_TYPES
        and not x.is_meta
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
    )


_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, type(None)})


class EagerLayerNorm(torch.autograd.Function):
    """The forward operator and its derivative without the dispatcher, which costs more than a small call."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shape: Sequence[int],
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        dtype: torch.dtype,
    ) -> Tensor:
        y, statistics = passes.forward(x, shape, weight, bias, eps, dtype, keep_statistics=True)
        _save(ctx, x, shape, weight, bias, statistics)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        # Under `create_graph` the operator must run, so that differentiating its results raises.
        return _gradients(ctx, dy, directly=not torch.is_grad_enabled() and is_plain_eager(dy, None, None))
