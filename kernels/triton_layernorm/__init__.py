"""LayerNorm in Triton: a drop-in for `torch.nn.LayerNorm` whose bits do not change under `torch.compile`."""

from triton_layernorm.functional import layer_norm
from triton_layernorm.module import LayerNorm

__all__ = ["LayerNorm", "layer_norm"]
