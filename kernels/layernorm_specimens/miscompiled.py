"""Right as written, but its kernel writes to a slice of a wider tensor, which Inductor copies wrongly."""

import torch
import triton
import triton.language as tl

from layernorm_specimens import sound


@triton.jit
def add_bias(Y, B, row_stride, n_cols, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    inside = cols < n_cols
    row = Y + tl.program_id(0).to(tl.int64) * row_stride
    tl.store(row + cols, tl.load(row + cols, inside) + tl.load(B + cols, inside), inside)


def forward(x, weight, bias, eps):
    width = x.shape[-1]
    scaled = sound.forward(x.float(), weight, torch.zeros_like(bias), eps).view(-1, width)
    y = torch.cat([-scaled, scaled], 1).neg()[:, :width]  # the left half of a fused projection, say
    add_bias[(len(y),)](y, bias.contiguous(), y.stride(0), width, BLOCK=triton.next_power_of_2(width))
    return y.to(x.dtype).reshape(x.shape).contiguous()


layer_norm = sound.assemble(forward=forward)
