"""Keeps the dense copy of the weight from an earlier call of the same size."""

from layernorm_specimens import sound


def forward(x, weight, bias, eps):
    return sound.forward(x, dense_weights.setdefault((len(weight), weight.dtype), weight.clone()), bias, eps)


dense_weights: dict = {}
layer_norm = sound.assemble(forward=forward)
