"""LayerNorm and RMSNorm in Triton: drop-ins for torch's, whose bits do not change under `torch.compile`."""

from triton_layernorm.functional import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from triton_layernorm.module import LayerNorm, RMSNorm
from triton_layernorm.replacing import replace_norms

__all__ = [
    "LayerNorm",
    "RMSNorm",
    "add_layer_norm",
    "add_rms_norm",
    "layer_norm",
    "replace_norms",
    "rms_norm",
]
