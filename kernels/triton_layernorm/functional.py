"""The functional form, which takes the cheapest route that is correct."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_layernorm import arguments, eager, ops
from triton_layernorm.arguments import signature
from triton_layernorm.passes import passes_for


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.layer_norm` for bf16, fp16 and fp32, computed by Triton kernels.

    The weight and bias have the input's dtype, or are both fp32. The result and its gradients have the same
    bits from run to run, eager or compiled.
    """
    if type(normalized_shape) is not tuple:
        normalized_shape = arguments.as_shape(normalized_shape)
    if type(eps) is not float:
        eps = arguments.as_eps(eps)
    autocast = torch.is_autocast_enabled("cuda")

    if not eager.is_plain(input, weight, bias):
        arguments.check_tensors(input, weight, bias)
        arguments.refuse_tangents(input, weight, bias)
        return ops.forward_op(input, normalized_shape, weight, bias, eps, autocast)[0]

    passes = passes_for(
        signature(input),
        normalized_shape,
        None if weight is None else signature(weight),
        None if bias is None else signature(bias),
        autocast,
    )
    if torch.is_grad_enabled() and (
        input.requires_grad
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
    ):
        return eager.apply(input, weight, bias, eps, passes)
    return passes.forward(input, weight, bias, eps, False)[0]
