"""The `nn.Module` forms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_layernorm.functional import layer_norm, rms_norm

torch.fx.wrap("layer_norm")  # so that `symbolic_trace` records one call, as it does for torch's module
torch.fx.wrap("rms_norm")


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, computed by Triton kernels.

    Being a subclass gives it the same arguments and `state_dict`, and keeps it visible to code that finds
    norms with `isinstance`, such as weight-decay filters and initialisers.
    """

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, computed by Triton kernels.

    It scales by `weight + weight_offset`, which starts at 1. With an offset of 1 it loads Gemma's weights.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        weight_offset: float = 0.0,
    ) -> None:
        self.weight_offset = weight_offset  # first, since torch's constructor resets the parameters
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)  # type: ignore[arg-type]

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.constant_(self.weight, 1 - self.weight_offset)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps, weight_offset=self.weight_offset)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", weight_offset={self.weight_offset}" if self.weight_offset else "")
