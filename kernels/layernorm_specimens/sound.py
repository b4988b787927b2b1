"""A short, correct LayerNorm. Every specimen is this one with a single part replaced."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def forward_kernel(X, W, B, Y, n_cols, eps, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    inside = cols < n_cols
    offsets = tl.program_id(0).to(tl.int64) * n_cols + cols
    x = tl.load(X + offsets, inside, 0.0).to(tl.float32)
    n = tl.cast(n_cols, tl.float32)
    centred = tl.where(inside, x - tl.sum(x) / n, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred) / n + tl.cast(eps, tl.float32))
    y = centred * rstd * tl.load(W + cols, inside) + tl.load(B + cols, inside)
    tl.store(Y + offsets, y, inside)


@triton.jit
def backward_kernel(X, W, DY, DX, DW, DB, n_rows, n_cols, eps, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Each program takes ROWS rows, and leaves their share of dw and db in its own row of DW and DB."""
    cols = tl.arange(0, BLOCK)[None, :]
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = (rows < n_rows) & (cols < n_cols)
    x = tl.load(X + rows * n_cols + cols, inside, 0.0).to(tl.float32)
    dy = tl.load(DY + rows * n_cols + cols, inside, 0.0).to(tl.float32)
    n = tl.cast(n_cols, tl.float32)
    centred = tl.where(inside, x - tl.sum(x, 1)[:, None] / n, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / n + tl.cast(eps, tl.float32))
    x_hat = centred * rstd
    g = dy * tl.load(W + cols, cols < n_cols, 0.0)
    dx = rstd * (g - tl.sum(g, 1)[:, None] / n - x_hat * tl.sum(g * x_hat, 1)[:, None] / n)
    tl.store(DX + rows * n_cols + cols, dx, inside)
    share = tl.program_id(0).to(tl.int64) * n_cols + cols
    tl.store(DW + share, tl.sum(dy * x_hat, 0)[None, :], cols < n_cols)
    tl.store(DB + share, tl.sum(dy, 0)[None, :], cols < n_cols)


def launch_forward(kernel: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float):
    x, width = x.contiguous(), x.shape[-1]
    y = torch.empty_like(x)
    block = triton.next_power_of_2(width)
    kernel[(x.numel() // width,)](x, weight.contiguous(), bias.contiguous(), y, width, eps, BLOCK=block)
    return y


def forward(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float):
    return launch_forward(forward_kernel, x, weight, bias, eps)


def launch_backward(x, weight, dy, eps, dx, shares):
    """`shares` is two fp32 tensors of (programs, width): each program's part of dw, and of db."""
    width = x.shape[-1]
    operands = x.contiguous(), weight.contiguous(), dy.contiguous(), dx, shares[0], shares[1]
    sizes = {"ROWS": rows_per_program(width), "BLOCK": triton.next_power_of_2(width)}
    backward_kernel[(len(shares[0]),)](*operands, x.numel() // width, width, eps, **sizes)


def new_shares(x: torch.Tensor, programs: int) -> list[torch.Tensor]:
    return [x.new_empty(programs, x.shape[-1], dtype=torch.float32) for _ in ("dw", "db")]


def rows_per_program(width: int) -> int:
    return 16 if width <= 128 else 4 if width <= 1024 else 1  # a larger tile takes minutes to compile


def programs_for(x: torch.Tensor) -> int:
    return triton.cdiv(x.numel() // x.shape[-1], rows_per_program(x.shape[-1]))


def backward(x: torch.Tensor, weight: torch.Tensor, dy: torch.Tensor, eps: float):
    dx, shares = x.new_empty(x.shape), new_shares(x, programs_for(x))
    launch_backward(x, weight, dy, eps, dx, shares)
    return dx, shares[0].sum(0), shares[1].sum(0)


def assemble(forward: Callable[..., Any] = forward, backward: Callable[..., Any] = backward):
    """A differentiable function of (x, weight, bias, eps), from a forward and a backward."""

    class LayerNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias, eps):
            ctx.save_for_backward(x, weight)
            ctx.eps = eps
            return forward(x, weight, bias, eps)

        @staticmethod
        def backward(ctx, dy):
            x, weight = ctx.saved_tensors
            dx, dw, db = backward(x, weight, dy, ctx.eps)
            return dx, dw.to(weight.dtype), db.to(weight.dtype), None

    def layer_norm(x, weight, bias, eps):
        return LayerNorm.apply(x, weight, bias, eps)

    return layer_norm


def with_forward_kernel(kernel: Any):
    return assemble(forward=lambda x, weight, bias, eps: launch_forward(kernel, x, weight, bias, eps))


layer_norm = assemble()
