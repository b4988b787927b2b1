"""Gets dw by dividing the weight back out, as kernels that keep y in place of x do. 0 / 0 is NaN."""

from layernorm_specimens import sound


def backward(x, weight, dy, eps):
    dx, dw, db = sound.backward(x, weight, dy, eps)
    return dx, dw * weight / weight, db


layer_norm = sound.assemble(backward=backward)
