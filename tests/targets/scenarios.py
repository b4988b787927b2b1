"""Faulty norms that each need a test of their own: several faults at once, or one that looks like another."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from faulty import (
    _block,
    _dense,
    _norm,
    _stray_into,
    input_overwritten_x,
    special_case_without_grad_mode,
    strides_ignored_x,
    unrepeatable_first_call,
)


class rebuilds_x_from_y(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        y = _norm(x, weight, bias, eps)
        ctx.save_for_backward(y, weight, bias, (x.float().var(-1, correction=0, keepdim=True) + eps).rsqrt())
        return y

    @staticmethod
    def backward(ctx, dy):
        y, weight, bias, rstd, dy = (tensor.float() for tensor in (*ctx.saved_tensors, dy))
        x_hat, pulled = (y - bias) / weight, dy * weight
        dx = rstd * (pulled - pulled.mean(-1, keepdim=True) - x_hat * (pulled * x_hat).mean(-1, keepdim=True))
        return dx, (dy * x_hat).sum_to_size(weight.shape), dy.sum_to_size(bias.shape), None


def two_faults(x, weight, bias, eps):
    return _norm(_dense(x), weight.float() + 1, bias, eps)


@triton.jit
def _copy_rows(X, Y, width, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * width + tl.arange(0, BLOCK)
    inside = (tl.arange(0, BLOCK) < width) & (offsets >= 0)  # so that a wrapped offset does not crash
    tl.store(Y + offsets, tl.load(X + offsets, inside), inside)


def offsets_in_32_bits(x, weight, bias, eps):
    normalised, width = F.layer_norm(x, weight.shape, weight, bias, eps).contiguous(), x.shape[-1]
    y = torch.empty_like(normalised)
    _copy_rows[(x.numel() // width,)](normalised, y, width, _block(width))
    return y


def strays_and_overwrites_x(x, weight, bias, eps):
    y = input_overwritten_x(x, weight.clone(), bias, eps)
    _stray_into(weight)
    return y


def strays_into_its_output_when_compiled(x, weight, bias, eps):
    """A compiled graph lays out its buffers in another way, so the same store has another neighbour."""
    y = _norm(x, weight, bias, eps)
    if torch.compiler.is_compiling():
        return y + 7.0
    _stray_into(y.new_empty(1))
    return y


def first_call_and_compiled_calls_are_wrong(x, weight, bias, eps):
    if torch.compiler.is_compiling():
        return _norm(x, weight, bias, eps) + 7.0
    return unrepeatable_first_call(x, weight, bias, eps)


def overwrites_x_and_drifts_when_compiled(x, weight, bias, eps):
    """Wrong by less than twice the limit, which an inexact eager result would account for."""
    if torch.compiler.is_compiling():
        return _norm(x, weight, bias, eps) * (1 + 5e-7)
    return input_overwritten_x(x, weight, bias, eps)


def ignores_strides_and_drifts_when_compiled(x, weight, bias, eps):
    if torch.compiler.is_compiling():
        return _norm(x, weight, bias, eps) * (1 + 5e-7)
    return strides_ignored_x(x, weight, bias, eps)


def inexact_and_past_the_limit_when_compiled(x, weight, bias, eps):
    """Its mean is kept in 16 bits, and it is close to the limit in eager too."""
    scale = 1.006 if torch.compiler.is_compiling() else 1.003
    y = _norm(x.float(), weight, bias, eps, mean=lambda wide: wide.mean(-1, True).to(x.dtype).float())
    return (y * (scale if x.dtype == torch.bfloat16 else 1)).to(x.dtype)


def rounds_twice_with_many_rows(x, weight, bias, eps):
    y = _norm(x, weight, bias, eps)
    return y + (y.half().to(y.dtype) - y).detach() if x.numel() // x.shape[-1] > 30000 else y


def two_special_cases(x, weight, bias, eps):
    return special_case_without_grad_mode(x, weight, bias if bias.dtype == x.dtype else bias.flip(0), eps)


def static_shapes_only(x, weight, bias, eps):
    y = _norm(x, weight, bias, eps)
    return y if torch.fx.experimental.symbolic_shapes.has_static_value(x.shape[0]) else -y


def gemma_with_plain_gradient(x, weight, bias, eps):
    y = _norm(x.float(), weight, bias, eps)
    return (_norm(x.float(), weight.float() + 1, bias, eps).detach() + (y - y.detach())).to(x.dtype)


def gemma_wrong_when_compiled(x, weight, bias, eps):
    return _norm(x, weight.float() + (0 if torch.compiler.is_compiling() else 1), bias, eps)
