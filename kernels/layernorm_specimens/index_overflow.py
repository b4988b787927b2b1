"""Puts the rows on the grid's second axis, where a GPU allows at most 65,535 programs."""

import torch
import triton
import triton.language as tl

from layernorm_specimens import sound


@triton.jit
def forward_kernel(X, W, B, Y, n_cols, eps, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    inside = cols < n_cols
    offsets = tl.program_id(1).to(tl.int64) * n_cols + cols
    x = tl.load(X + offsets, inside, 0.0).to(tl.float32)
    n = tl.cast(n_cols, tl.float32)
    centred = tl.where(inside, x - tl.sum(x) / n, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred) / n + tl.cast(eps, tl.float32))
    y = centred * rstd * tl.load(W + cols, inside) + tl.load(B + cols, inside)
    tl.store(Y + offsets, y, inside)


def forward(x, weight, bias, eps):
    x, width = x.contiguous(), x.shape[-1]
    y = torch.empty_like(x)
    grid, block = (1, x.numel() // width), triton.next_power_of_2(width)
    forward_kernel[grid](x, weight.contiguous(), bias.contiguous(), y, width, eps, BLOCK=block)
    return y


layer_norm = sound.assemble(forward=forward)
