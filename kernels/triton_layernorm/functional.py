"""The functional forms, which take the cheapest route that is correct."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from triton_layernorm import arguments, eager, ops, sharded
from triton_layernorm.passes import passes_for, passes_of
from triton_layernorm.plans import backward_plan, forward_plan
from triton_layernorm.precedent import Precedent
from triton_layernorm.strides import is_packed

RMS_EPS = torch.finfo(torch.float32).eps  # torch's default, for 16-bit inputs too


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
    return _norm(input, None, normalized_shape, weight, bias, eps, True, 0.0, False)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.rms_norm`, with the guarantees of `layer_norm`.

    It scales by `weight + weight_offset`, in fp32, and rounds once. Gemma's offset is 1.
    """
    eps = RMS_EPS if eps is None else eps
    return _norm(input, None, normalized_shape, weight, None, eps, False, weight_offset, False)


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    fp32_sum: bool = False,
) -> tuple[Tensor, Tensor]:
    """The `layer_norm` of `input + residual`, and that sum, from one kernel.

    The sum has the dtype that torch would give it, or fp32 with `fp32_sum`. It is normalised as it is
    returned, after rounding. The normalised result has the dtype that `layer_norm(input)` would have.
    """
    arguments.require_residual(residual)
    return _norm(input, residual, normalized_shape, weight, bias, eps, True, 0.0, fp32_sum)


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    fp32_sum: bool = False,
) -> tuple[Tensor, Tensor]:
    """The `rms_norm` of `input + residual`, and that sum, as in `add_layer_norm`."""
    arguments.require_residual(residual)
    eps = RMS_EPS if eps is None else eps
    return _norm(input, residual, normalized_shape, weight, None, eps, False, weight_offset, fp32_sum)


def _norm(
    x: Tensor,
    residual: Tensor | None,
    shape: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
    offset: float,
    fp32_sum: bool,
) -> Any:
    """y, or with a residual, y and the sum."""
    if type(shape) is not tuple:
        shape = arguments.as_shape(shape)
    if type(eps) is not float:
        eps = arguments.as_float("eps", eps)
    if type(offset) is not float:
        offset = arguments.as_float("weight_offset", offset)
    settings = centred, offset, fp32_sum, torch.is_autocast_enabled("cuda")
    tensors = x, residual, weight, bias

    last: list[Any] = [None, None]
    if not is_dynamo_compiling() and type(x) is Tensor:
        last = _last_call(x.numel(), shape, residual is None, weight is None, bias is None, settings)
    precedent, passes = last
    if precedent and precedent.covers(tensors):
        are_packed = True
    elif eager.is_plain(*tensors):
        signatures = [None if tensor is None else arguments.signature(tensor) for tensor in tensors]
        passes = passes_for(*signatures[:2], shape, *signatures[2:], *settings)
        are_packed = all(map(is_packed, tensors))
        if are_packed:
            last[:] = Precedent(tensors), passes
    else:
        results = _by_operator((x, residual, shape, weight, bias), (eps, *settings))
        return results[0] if residual is None else results

    if torch.is_grad_enabled() and (
        x.requires_grad
        or (residual is not None and residual.requires_grad)
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
    ):
        return eager.apply(x, residual, weight, bias, eps, passes, are_packed)
    y, total, _ = passes.forward(x, residual, weight, bias, eps, False, are_packed)
    return y if total is None else (y, total)


@lru_cache(maxsize=1024)
def _last_call(*kind: Any) -> list[Any]:
    """A place for the Precedent and the Passes of the latest call of a kind."""
    return [None, None]


def forget_plans() -> None:
    """For whatever changes the tuning within a process."""
    for cache in (_last_call, passes_for, passes_of, forward_plan, backward_plan):
        cache.cache_clear()


def _by_operator(operands: tuple[Any, ...], settings: tuple[Any, ...]) -> tuple[Tensor, ...]:
    x, residual, _, weight, bias = operands
    arguments.check_tensors(x, residual, weight, bias)
    if sharded.is_sharded(x, residual, weight, bias):
        return sharded.on_local_rows(lambda *local: _by_operator(local, settings), *operands)
    arguments.refuse_tangents(x, residual, weight, bias)
    y, total, _ = ops.forward_op(*operands, *settings)
    return (y,) if residual is None else (y, total)
