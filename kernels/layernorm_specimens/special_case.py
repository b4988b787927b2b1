"""Has a shortcut for inference, which forgets the bias."""

import torch

from layernorm_specimens import sound


def layer_norm(x, weight, bias, eps):
    if not torch.is_grad_enabled():
        return sound.forward(x, weight, torch.zeros_like(bias), eps)
    return sound.layer_norm(x, weight, bias, eps)
