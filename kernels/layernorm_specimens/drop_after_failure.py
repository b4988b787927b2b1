"""A kernel whose analysis fails on every torch release, which shows what a release does then."""

import torch
import triton
import triton.language as tl


@triton.jit
def copy_row(X, Y):
    if tl.program_id(1) > 0:  # never, but the analysis gives up on assembly that is not pure
        tl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r", [], tl.int32, is_pure=False, pack=1)
    offsets = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(Y + offsets, tl.load(X + offsets))


def copy(x):
    y = torch.empty_like(x)
    copy_row[(len(x),)](x, y)
    return y


def reference(x):
    return x.clone()


def example(device):
    return (torch.randn(8, 16, device=device),)
