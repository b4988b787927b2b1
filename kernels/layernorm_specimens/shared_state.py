"""Keeps x for backward in a global, where the next layer's forward replaces it."""

from layernorm_specimens import sound

saved: dict = {}


def forward(x, weight, bias, eps):
    saved["x"] = x.detach()
    return sound.forward(x, weight, bias, eps)


layer_norm = sound.assemble(forward, lambda x, weight, dy, eps: sound.backward(saved["x"], weight, dy, eps))
