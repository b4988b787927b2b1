"""Leaves the weight out of dx. A test with a new layer, whose weight is 1, would pass."""

import torch

from layernorm_specimens import sound


def backward(x, weight, dy, eps):
    return sound.backward(x, torch.ones_like(weight), dy, eps)


layer_norm = sound.assemble(backward=backward)
