"""The functional form: check the arguments, then take the cheapest route that is correct."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from triton_layernorm import arguments, ops, passes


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
    shape = arguments.checked_shape(input, normalized_shape)
    eps = arguments.checked_eps(eps)
    device, requires_grad = input.device, input.requires_grad
    if weight is not None:
        arguments.check_parameter("weight", weight, shape, device)
        requires_grad = requires_grad or weight.requires_grad
    if bias is not None:
        arguments.check_parameter("bias", bias, shape, device)
        requires_grad = requires_grad or bias.requires_grad
    dtype = arguments.output_dtype(input, weight, bias)
    if forward_ad._current_level >= 0:
        arguments.refuse_tangents(input, weight, bias)

    if not ops.is_plain_eager(input, weight, bias):
        return ops.forward_op(input, shape, weight, bias, eps, dtype)[0]
    if requires_grad and torch.is_grad_enabled():
        return ops.EagerLayerNorm.apply(input, shape, weight, bias, eps, dtype)
    return passes.forward(input, shape, weight, bias, eps, dtype, False)[0]
