"""Swaps the first two channels of its result, which fits no known kind of fault."""

import torch

from layernorm_specimens import sound


def forward(x, weight, bias, eps):
    y = sound.forward(x, weight, bias, eps)
    return torch.cat([y[..., :2].flip(-1), y[..., 2:]], -1)


layer_norm = sound.assemble(forward=forward)
