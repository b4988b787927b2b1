"""The `nn.Module` forms."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_layernorm.functional import layer_norm, rms_norm

torch.fx.wrap("layer_norm")  # so that `symbolic_trace` records one call, as it does for torch's module
torch.fx.wrap("rms_norm")

# The conventions of other libraries' norms, from the dtypes of the input and of the weight.
RESULT_DTYPES: dict[str, Callable[[torch.dtype, torch.dtype], torch.dtype]] = {
    "input": lambda x, weight: x,
    "promoted": torch.promote_types,
    "weight": lambda x, weight: weight,
}


def _in_its_convention(result_dtype: str, x: Tensor, *parameters: Tensor | None) -> tuple[Any, ...]:
    """The dtype of the result, and operands that are wide enough to give it."""
    own = next((each.dtype for each in parameters if each is not None), x.dtype)
    if own == x.dtype:
        return own, x, *parameters
    dtype = RESULT_DTYPES[result_dtype](x.dtype, own)
    wide = (None if each is None else each.float() for each in parameters)
    return dtype, x if dtype == x.dtype else x.float(), *wide


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, computed by Triton kernels.

    Being a subclass gives it the same arguments and `state_dict`, and keeps it visible to code that finds
    norms with `isinstance`, such as weight-decay filters and initialisers.
    """

    result_dtype: str | None = None  # one of RESULT_DTYPES, or else as in torch

    def forward(self, input: Tensor) -> Tensor:
        if self.result_dtype:
            dtype, x, weight, bias = _in_its_convention(self.result_dtype, input, self.weight, self.bias)
            y = layer_norm(x, self.normalized_shape, weight, bias, self.eps)
            return y if y.dtype == dtype else y.to(dtype)
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, computed by Triton kernels.

    It scales by `weight + weight_offset`, which starts at 1. With an offset of 1 it loads Gemma's weights.
    """

    result_dtype: str | None = None  # as in LayerNorm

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
        if self.result_dtype:
            dtype, x, weight = _in_its_convention(self.result_dtype, x, self.weight)
            y = rms_norm(x, self.normalized_shape, weight, self.eps, weight_offset=self.weight_offset)
            return y if y.dtype == dtype else y.to(dtype)
        return rms_norm(x, self.normalized_shape, self.weight, self.eps, weight_offset=self.weight_offset)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", weight_offset={self.weight_offset}" if self.weight_offset else "")
