"""Targets that misbehave in fp16, and are sound otherwise."""

import ctypes
import os
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


def _in_fp16(misbehave):
    def norm(x, weight, bias, eps):
        y = F.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), eps).to(x.dtype)
        return misbehave(y) if x.dtype == torch.float16 else y

    return norm


@triton.jit
def _stray(Y, STORE: tl.constexpr):
    far = Y + tl.full((), 2**44, tl.int64)
    if STORE:
        tl.store(far, 1.0)
    else:
        tl.store(Y, tl.load(far))


def _hang(y):
    Path(os.environ.get("PID_FILE", os.devnull)).write_text(str(os.getpid()))
    time.sleep(600)


def _raise(y):
    raise ValueError(f"<script>alert(1)</script> | *in* {Path.home()}/secret/kernel.py")


segfaults = _in_fp16(lambda y: ctypes.string_at(0))
exits = _in_fp16(lambda y: sys.exit(0))
hangs = _in_fp16(_hang)
raises = _in_fp16(_raise)
prints = _in_fp16(lambda y: print("x" * 2**24, flush=True) or y)
reads_out_of_bounds = _in_fp16(lambda y: [_stray[(1,)](y, False), y][1])
writes_out_of_bounds = _in_fp16(lambda y: [_stray[(1,)](y, True), y][1])
wrong_shape = _in_fp16(lambda y: y[..., 1:])
wrong_dtype = _in_fp16(lambda y: y.bfloat16())
returns_nothing = _in_fp16(lambda y: None)
computes_nan = _in_fp16(lambda y: y * torch.nan)


def _raise_in_backward(y):
    if y.requires_grad:
        y.register_hook(_raise)
    return y


backward_raises = _in_fp16(_raise_in_backward)


def insists_on_cuda(x, weight, bias, eps):
    assert x.device.type == "cuda"
    return F.layer_norm(x, weight.shape, weight, bias, eps)


class _SetsUpForCudaOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        if dy.device.type == "cuda":
            factor = 1
        return dy * factor


def backward_for_cuda_only(x, weight, bias, eps):
    return _SetsUpForCudaOnly.apply(F.layer_norm(x, weight.shape, weight, bias, eps))
