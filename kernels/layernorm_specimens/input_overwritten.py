"""Saves memory by writing dx over dy, which the caller may still need."""

from layernorm_specimens import sound


def backward(x, weight, dy, eps):
    dx, shares = dy.contiguous(), sound.new_shares(x, sound.programs_for(x))
    sound.launch_backward(x, weight, dy, eps, dx, shares)
    return dx, shares[0].sum(0), shares[1].sum(0)


layer_norm = sound.assemble(backward=backward)
