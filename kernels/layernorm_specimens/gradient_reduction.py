"""Adds up the sums of the first 64 programs only, so the rows of any others are lost from dw and db."""

from layernorm_specimens import sound


def backward(x, weight, dy, eps):
    dx, shares = x.new_empty(x.shape), sound.new_shares(x, sound.programs_for(x))
    sound.launch_backward(x, weight, dy, eps, dx, shares)
    return dx, shares[0][:64].sum(0), shares[1][:64].sum(0)


layer_norm = sound.assemble(backward=backward)
