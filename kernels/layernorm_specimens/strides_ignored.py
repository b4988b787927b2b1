"""Reads the weight as if it were dense, whatever its strides."""

from layernorm_specimens import sound


def forward(x, weight, bias, eps):
    return sound.forward(x, weight.as_strided(weight.shape, (1,)), bias, eps)


layer_norm = sound.assemble(forward=forward)
