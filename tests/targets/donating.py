"""A forward that torch cannot analyse, so that its saved input is donated to backward."""

import torch
import triton
import triton.language as tl


@triton.jit
def _square(X, Y):
    if tl.program_id(1) > 0:  # never, but the analysis gives up on assembly that is not pure
        tl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], tl.int32, is_pure=False, pack=1)
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(Y + at, tl.load(X + at) * tl.load(X + at))


@triton.jit
def _gradient(X, dY, dX):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(dX + at, 2 * tl.load(X + at) * tl.load(dY + at))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place):
        y, ctx.in_place = torch.empty_like(x), in_place
        _square[(len(x),)](x, y)
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        dx = x if ctx.in_place else torch.empty_like(x)
        _gradient[(len(x),)](x, dy.contiguous(), dx)
        return dx, None


def uses_up_its_input(x):
    return Square.apply(x, True)


def keeps_its_input(x):
    return Square.apply(x, False)


def square_reference(x):
    return x * x


def square_example(device):
    return (torch.randn(8, 64, device=device, requires_grad=True),)
