"""torch.compile lets backward write over a layer's weight, if it cannot analyse the forward's Triton kernel.

The kernel is then taken to write every argument. The weight that is saved for backward counts as an
intermediate and is donated, though Inductor has made it the weight itself again.
"""

import torch
import triton
import triton.language as tl

WIDTH = 64


@triton.jit
def scale_row(X, W, Y, WIDTH: tl.constexpr):
    if tl.program_id(1) > 0:  # never, but the analysis gives up on assembly that is not pure
        tl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], tl.int32, is_pure=False, pack=1)
    columns = tl.arange(0, WIDTH)
    offsets = tl.program_id(0) * WIDTH + columns
    tl.store(Y + offsets, tl.load(X + offsets) * tl.load(W + columns))


class Gain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        y = torch.empty_like(x)
        scale_row[(len(x),)](x, weight, y, WIDTH)
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        dx = torch.empty_like(x)
        scale_row[(len(x),)](dy.contiguous(), weight, dx, WIDTH)
        return dx, (dy * x).sum(0)


def gain(x, weight):
    return Gain.apply(x.contiguous(), weight.contiguous())


def reference(x, weight):
    return x * weight


def example(device):
    x = torch.randn(8, WIDTH, device=device, requires_grad=True)
    return x, torch.nn.Parameter(torch.ones(WIDTH, device=device))


if __name__ == "__main__":
    x, weight = example("cuda" if torch.cuda.is_available() else "cpu")
    first, last = (torch.nn.Linear(WIDTH, WIDTH, device=x.device) for _ in range(2))
    y = torch.compile(lambda x: last(gain(first(x), weight)))(x)
    donated = [
        y.grad_fn.saved_tensors[i].data_ptr() for i in y.grad_fn._forward_cls.metadata.bw_donated_idxs or ()
    ]
    y.square().mean().backward()
    assert (weight == 1).all(), "backward wrote over the weight"
    assert weight.data_ptr() not in donated, "the weight was donated to backward"
    print("passed")
