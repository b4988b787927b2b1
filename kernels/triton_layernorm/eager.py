"""The route around torch's dispatcher, which costs more than a small LayerNorm does."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from triton_layernorm import ops
from triton_layernorm.passes import Passes

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_plain(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> bool:
    """Whether the tensors hold real memory and nothing is tracing, so that the operators may be skipped."""
    return (
        not is_dynamo_compiling()
        and type(x) in _PLAIN_TYPES
        and (weight is None or type(weight) in _PLAIN_TYPES)
        and (bias is None or type(bias) in _PLAIN_TYPES)
        and not (x.is_meta or x.is_nested)
        and not (_len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing())
        and forward_ad._current_level < 0
    )


class TritonLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, passes: Passes
    ) -> Tensor:
        y, statistics = passes.forward(x, weight, bias, eps, True)
        ctx.save_for_backward(x, weight, statistics)
        ctx.passes = passes
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        passes, needs = ctx.passes, ctx.needs_input_grad[:3]
        # Under `create_graph` the operator must run, so that differentiating its results raises.
        if torch.is_grad_enabled() or not is_plain(dy):
            shape, bias_dtype = passes.normalized_shape, passes.layout.bias
            return *ops.traceable_gradients(dy, ctx.saved_tensors, shape, bias_dtype, needs), None, None
        return *passes.backward(dy, *ctx.saved_tensors, needs), None, None


# `Function.apply` is Python that looks for functorch, which `is_plain` has ruled out, and then calls this.
apply = super(torch.autograd.Function, TritonLayerNorm).apply  # type: ignore[misc]
