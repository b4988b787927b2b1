"""Two ways to use the kernel of `kernel_dropped` safely without touching it."""

import torch

from layernorm_specimens import kernel_dropped, sound

_outside_the_graph = torch.compiler.disable(kernel_dropped.layer_norm)


def disabled(x, weight, bias, eps):
    # The clone stands for the rest of a model, which is still compiled.
    return _outside_the_graph(x.clone(), weight, bias, eps)


@torch.library.custom_op("layernorm_specimens::forward", mutates_args=())
def _opaque_forward(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float) -> torch.Tensor:
    return sound.launch_forward(kernel_dropped.forward_kernel, x, weight, bias, eps)


_opaque_forward.register_fake(lambda x, weight, bias, eps: x.new_empty(x.shape))
custom_op = sound.assemble(forward=lambda x, weight, bias, eps: _opaque_forward(x, weight, bias, eps))
