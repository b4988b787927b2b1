"""The `nn.Module` form."""

import torch
from torch import Tensor

from triton_layernorm.functional import layer_norm

torch.fx.wrap("layer_norm")  # so that `symbolic_trace` records one call, as it does for torch's module


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, computed by Triton kernels.

    Being a subclass gives it the same arguments and `state_dict`, and keeps it visible to code that finds
    norms with `isinstance`, such as weight-decay filters and initialisers.
    """

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
