"""The passes as custom operators, for `torch.compile`, `torch.export` and whatever else traces a model.

The compiler cannot see inside a custom operator, so it can neither rewrite the kernels nor drop them. Each
returns a fixed number of tensors, as torch's batching requires, with an empty one for an absent result.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from triton_layernorm import arguments
from triton_layernorm.arguments import signature
from triton_layernorm.passes import Gradients, Needs, passes_for, passes_of, statistics_shape
from triton_layernorm.plans import Layout


def _signatures(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else signature(tensor) for tensor in tensors]


def _dtype(tensor: Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def _or_empty(results: Sequence[Tensor | None], like: Tensor) -> Any:
    return tuple(like.new_empty(0) if result is None else result for result in results)


@torch.library.custom_op("triton_layernorm::norm", mutates_args=())
def forward_op(
    x: Tensor,
    residual: Tensor | None,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
    offset: float,
    fp32_sum: bool,
    autocast: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """y, x + residual, and the statistics of each row."""
    inputs, parameters = _signatures(x, residual), _signatures(weight, bias)
    passes = passes_for(*inputs, tuple(shape), *parameters, centred, offset, fp32_sum, autocast)
    return _or_empty(passes.forward(x, residual, weight, bias, eps, keep_statistics=True), x)


@forward_op.register_fake
def _forward_shapes(
    x: Tensor,
    residual: Tensor | None,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
    offset: float,
    fp32_sum: bool,
    autocast: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    weight_signature, bias_signature = _signatures(weight, bias)
    dtype = arguments.check(signature(x), tuple(shape), weight_signature, bias_signature, centred, autocast)
    total = None
    if residual is not None:
        total = x.new_empty(
            x.shape, dtype=arguments.check_residual(signature(x), signature(residual), fp32_sum)
        )
    statistics = x.new_empty(statistics_shape(prod(x.shape[: -len(shape)]), centred), dtype=torch.float32)
    return _or_empty((x.new_empty(x.shape, dtype=dtype), total, statistics), x)


@torch.library.custom_op("triton_layernorm::norm_backward", mutates_args=())
def backward_op(
    dy: Tensor,
    dsum: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    shape: Sequence[int],
    centred: bool,
    offset: float,
    input_dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    needs: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `Passes.backward`."""
    sum_dtype = None if residual_dtype is None else x.dtype
    if dy.shape != x.shape or dy.device != x.device or dy.dtype not in (input_dtype, torch.float32):
        raise RuntimeError(f"Expected dy to have the shape, dtype and device of y, but got {signature(dy)}")
    if _signatures(dsum) != _signatures(None if sum_dtype is None else x):
        raise RuntimeError("Expected dsum to have the shape, dtype and device of the sum, if there is one")
    if weight is not None:
        arguments.check_unchanged("weight", weight, (tuple(shape), weight.dtype, x.device))
    dtypes = input_dtype, _dtype(weight), bias_dtype, dy.dtype, residual_dtype, sum_dtype
    passes = passes_of(Layout(x.device, prod(shape), *dtypes, centred, offset), tuple(x.shape), len(shape))
    needs_dx, needs_dw, needs_db = needs
    return _or_empty(passes.backward(dy, dsum, x, weight, statistics, (needs_dx, needs_dw, needs_db)), x)


def _present(
    needs: Sequence[bool], input_dtype: torch.dtype, residual_dtype: torch.dtype | None
) -> list[bool]:
    """Which of the backward operator's results are not empty stand-ins."""
    needs_dx, needs_dw, needs_db = needs
    return [needs_dx, needs_dx and residual_dtype not in (None, input_dtype), needs_dw, needs_db]


@backward_op.register_fake
def _backward_shapes(
    dy: Tensor,
    dsum: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    shape: Sequence[int],
    centred: bool,
    offset: float,
    input_dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    needs: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    sizes = x.shape, x.shape, shape, shape
    dtypes = input_dtype, residual_dtype, _dtype(weight), bias_dtype
    gradients = zip(_present(needs, input_dtype, residual_dtype), sizes, dtypes, strict=True)
    return _or_empty(
        [x.new_empty(size, dtype=dtype) if present else None for present, size, dtype in gradients], x
    )


def traceable_gradients(
    dy: Tensor, dsum: Tensor | None, saved: tuple[Any, ...], norm: tuple[Any, ...], needs: Needs
) -> Gradients:
    """As `Passes.backward`, through the operator. `norm` is its arguments from `shape` to `bias_dtype`."""
    *_, input_dtype, residual_dtype, _ = norm
    results = zip(
        _present(needs, input_dtype, residual_dtype), backward_op(dy, dsum, *saved, *norm, needs), strict=True
    )
    dx, dresidual, dw, db = (result if present else None for present, result in results)
    return dx, dresidual, dw, db


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    x, residual, shape, weight, bias, _, centred, offset, _, _ = inputs
    _, total, statistics = output
    ctx.norm = shape, centred, offset, x.dtype, _dtype(residual), _dtype(bias)
    ctx.adds = residual is not None
    ctx.signatures = _signatures(total if ctx.adds else x, weight)
    ctx.mark_non_differentiable(*([statistics] if ctx.adds else [total, statistics]))
    ctx.save_for_backward(total if ctx.adds else x, weight, statistics)


def _differentiate(ctx: Any, dy: Tensor, dsum: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    needs_dx, needs_dresidual, _, needs_dw, needs_db = ctx.needs_input_grad[:5]
    needs = needs_dx or needs_dresidual, needs_dw, needs_db
    saved = ctx.saved_tensors
    for name, tensor, before in zip(("input", "weight"), saved, ctx.signatures, strict=False):
        if tensor is not None:
            arguments.check_unchanged(name, tensor, before)
    dx, dresidual, dw, db = traceable_gradients(dy, dsum if ctx.adds else None, saved, ctx.norm, needs)
    return dx, dx if needs_dresidual and dresidual is None else dresidual, None, dw, db, *[None] * 5


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError("triton_layernorm has no second derivative; use torch's norm for that")


forward_op.register_autograd(_differentiate, setup_context=_save)
backward_op.register_autograd(_refuse_second_derivative)

# Programs that were exported with version 0.1.0 call this operator.
torch.library.define(
    "triton_layernorm::forward",
    "(Tensor x, SymInt[] shape, Tensor? weight, Tensor? bias, float eps, bool autocast) -> (Tensor, Tensor)",
)


@torch.library.impl("triton_layernorm::forward", "CompositeImplicitAutograd")
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float, autocast: bool
) -> tuple[Tensor, Tensor]:
    y, _, statistics = forward_op(x, None, shape, weight, bias, eps, True, 0.0, False, autocast)
    return y, statistics
