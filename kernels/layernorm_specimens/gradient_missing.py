"""Gives the bias no gradient, so it never trains."""

from layernorm_specimens import sound


def layer_norm(x, weight, bias, eps):
    return sound.layer_norm(x, weight, bias.detach(), eps)
