"""Misspells a name, on a path that only a frozen weight takes."""

from layernorm_specimens import sound


def layer_norm(x, weight, bias, eps):
    if x.requires_grad and not weight.requires_grad:
        weight = weight.detatch()
    return sound.layer_norm(x, weight, bias, eps)
