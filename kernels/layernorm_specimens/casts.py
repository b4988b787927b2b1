"""One forward kernel, with each way of using a scalar argument as a float."""

import torch
import triton
import triton.language as tl


@triton.jit
def forward_kernel(X, W, B, Y, n_cols, eps, BLOCK: tl.constexpr, FORM: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    inside = cols < n_cols
    offsets = tl.program_id(0).to(tl.int64) * n_cols + cols
    x = tl.load(X + offsets, inside, 0.0).to(tl.float32)
    if FORM == 0:
        n = n_cols.to(tl.float32)
    elif FORM == 1:
        n = n_cols * 1.0
    elif FORM == 2:
        n = tl.full((), n_cols, tl.float32)
    else:
        n = tl.cast(n_cols, tl.float32)
    if FORM == 3:
        small = eps.to(tl.float32)
    elif FORM == 4:
        small = eps
    else:
        small = tl.cast(eps, tl.float32)
    centred = tl.where(inside, x - tl.sum(x) / n, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred) / n + small)
    y = centred * rstd * tl.load(W + cols, inside) + tl.load(B + cols, inside)
    tl.store(Y + offsets, y, inside)


def _with_form(form: int):
    def layer_norm(x, weight, bias, eps):
        y, width = torch.empty_like(x), x.shape[-1]
        block = triton.next_power_of_2(width)
        forward_kernel[(x.numel() // width,)](x, weight, bias, y, width, eps, BLOCK=block, FORM=form)
        return y

    return layer_norm


int_method, int_product, int_full, float_method, float_bare, both_cast = map(_with_form, range(6))
