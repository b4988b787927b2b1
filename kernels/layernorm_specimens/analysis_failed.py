"""Reads a scalar argument's dtype. The Python number that torch's analysis passes has none."""

import triton
import triton.language as tl

from layernorm_specimens import sound


@triton.jit
def forward_kernel(X, W, B, Y, n_cols, eps, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    inside = cols < n_cols
    offsets = tl.program_id(0).to(tl.int64) * n_cols + cols
    x = tl.load(X + offsets, inside, 0.0).to(tl.float32)
    n = tl.cast(n_cols, eps.dtype)
    centred = tl.where(inside, x - tl.sum(x) / n, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred) / n + tl.cast(eps, tl.float32))
    y = centred * rstd * tl.load(W + cols, inside) + tl.load(B + cols, inside)
    tl.store(Y + offsets, y, inside)


def forward(x, weight, bias, eps):
    # On copies, or the tensors that are saved for backward would be at risk as well.
    return sound.launch_forward(forward_kernel, x.clone(), weight.clone(), bias, eps)


layer_norm = sound.assemble(forward=forward)
