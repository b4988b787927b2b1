"""The route around torch's dispatcher, which costs more than a small norm does."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from triton_layernorm import ops
from triton_layernorm.passes import Passes
from triton_layernorm.precedent import Precedent
from triton_layernorm.strides import is_packed

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# `jacobian(vectorize=True)` and `is_grads_batched` wrap gradients this way, with no functorch transform.
_is_batched = torch._C._functorch.is_legacy_batchedtensor
# Modes that come before dispatch, as under `make_fx(pre_dispatch=True)`, are not on the dispatch stack.
_is_on, _PRE_DISPATCH = torch._C._dispatch_tls_is_dispatch_key_included, torch._C.DispatchKey.PreDispatch


def is_plain(
    x: Tensor, other: Tensor | None, weight: Tensor | None = None, bias: Tensor | None = None
) -> bool:
    """Whether the tensors hold real memory and nothing is tracing, so that the operators may be skipped."""
    return (
        not is_dynamo_compiling()
        and type(x) in _PLAIN_TYPES
        and (other is None or (type(other) in _PLAIN_TYPES and not (other.is_nested or _is_batched(other))))
        and (weight is None or type(weight) in _PLAIN_TYPES)
        and (bias is None or type(bias) in _PLAIN_TYPES)
        and not (x.is_meta or x.is_nested or _is_batched(x))
        and not (_len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing())
        and not _is_on(_PRE_DISPATCH)
        and forward_ad._current_level < 0
    )


class TritonLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        passes: Passes,
        are_packed: bool,
    ) -> Tensor | tuple[Tensor, Tensor]:
        y, total, statistics = passes.forward(x, residual, weight, bias, eps, True, are_packed)
        ctx.save_for_backward(x if total is None else total, weight, statistics)
        ctx.passes = passes
        return y if total is None else (y, total)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dsum: Tensor | None = None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        needs_dx, needs_dresidual, needs_dw, needs_db, _, _, _ = ctx.needs_input_grad
        needs = needs_dx or needs_dresidual, needs_dw, needs_db
        passes, (x, weight, statistics) = ctx.passes, ctx.saved_tensors
        tensors, precedent = (dy, dsum, x, weight, statistics), passes.backward_precedent
        are_packed = not is_dynamo_compiling() and precedent is not None and precedent.covers(tensors)
        if not are_packed:
            passes.check_saved(x, weight)
        # Under `create_graph` the operator must run, so that differentiating its results raises.
        if torch.is_grad_enabled() or not (are_packed or is_plain(dy, dsum)):
            layout = passes.layout
            norm = (
                passes.normalized_shape,
                layout.centred,
                layout.offset,
                layout.x,
                layout.residual,
                layout.bias,
            )
            dx, dresidual, dw, db = ops.traceable_gradients(dy, dsum, (x, weight, statistics), norm, needs)
        else:
            if not are_packed and all(map(is_packed, tensors)):
                passes.backward_precedent = Precedent(tensors)
            dx, dresidual, dw, db = passes.backward(*tensors, needs, are_packed)
        return dx, dx if needs_dresidual and dresidual is None else dresidual, dw, db, None, None, None


# `Function.apply` is Python that looks for functorch, which `is_plain` has ruled out, and then calls this.
apply = super(torch.autograd.Function, TritonLayerNorm).apply  # type: ignore[misc]
