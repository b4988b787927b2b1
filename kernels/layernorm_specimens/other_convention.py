"""Scales by 1 + weight, as Gemma's norm does."""

from layernorm_specimens import sound


def layer_norm(x, weight, bias, eps):
    return sound.layer_norm(x.float(), 1 + weight.float(), bias.float(), eps).to(x.dtype)
