"""Sets aside room for the sums of at least two programs, though few rows need only one."""

from layernorm_specimens import sound


def backward(x, weight, dy, eps):
    programs = sound.programs_for(x)
    dx, shares = x.new_empty(x.shape), sound.new_shares(x, max(programs, 2))
    sound.launch_backward(x, weight, dy, eps, dx, [share[:programs] for share in shares])
    return dx, shares[0].sum(0), shares[1].sum(0)


layer_norm = sound.assemble(backward=backward)
