"""Has a store to its weight that never runs. The compiler takes the weight to be written, and donates it."""

import triton
import triton.language as tl

from layernorm_specimens import sound


@triton.jit
def forward_kernel(X, W, B, Y, n_cols, eps, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    inside = cols < n_cols
    offsets = tl.program_id(0).to(tl.int64) * n_cols + cols
    x = tl.load(X + offsets, inside, 0.0).to(tl.float32)
    n = tl.cast(n_cols, tl.float32)
    centred = tl.where(inside, x - tl.sum(x) / n, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred) / n + tl.cast(eps, tl.float32))
    weight = tl.load(W + cols, inside)
    tl.store(W + cols, 0.0, inside & (weight != weight))  # mends a weight that is NaN
    tl.store(Y + offsets, centred * rstd * weight + tl.load(B + cols, inside), inside)


layer_norm = sound.with_forward_kernel(forward_kernel)
