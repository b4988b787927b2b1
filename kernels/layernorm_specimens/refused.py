"""Correct, but raises unless x is dense."""

from layernorm_specimens import sound


def layer_norm(x, weight, bias, eps):
    if not x.is_contiguous():
        raise ValueError("x must be contiguous")
    return sound.layer_norm(x, weight, bias, eps)
