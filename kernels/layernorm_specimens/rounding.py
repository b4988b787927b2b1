"""Correct, but rounds between its two steps. Inductor fuses them and rounds once."""

import torch.nn.functional as F


def layer_norm(x, weight, bias, eps):
    scaled = F.layer_norm(x.float(), weight.shape, weight.float(), None, eps).to(x.dtype)
    return scaled + bias
