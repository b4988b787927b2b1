"""The SwiGLU of Liger 0.8.7, which casts a scalar argument."""

import sys

import torch

from normlab.session.releases import provide_liger

sys.path.insert(0, provide_liger("liger==0.8.7", use_installed=False)[1])

from liger_kernel.ops.swiglu import LigerSiLUMulFunction as swiglu  # noqa: E402, F401


def swiglu_reference(gate, up):
    return torch.nn.functional.silu(gate) * up


def swiglu_example(device):
    return torch.randn(16, 200, device=device), torch.randn(16, 200, device=device)
