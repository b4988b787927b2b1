"""Llamas with random weights, for `normlab audit benchmarks/llamas.py:NAME`."""

from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from normlab import use_liger

Audited = tuple[torch.nn.Module, dict[str, torch.Tensor]]


def _llama(device: torch.device, batch: tuple[int, int], **sizes: Any) -> Audited:
    with torch.device(device):
        model: Any = LlamaForCausalLM(LlamaConfig(**sizes))
    tokens = torch.randint(sizes["vocab_size"], batch, device=device)
    return model.to(torch.bfloat16), {"input_ids": tokens, "labels": tokens}


def small(device: torch.device) -> Audited:
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4, "vocab_size": 1000}
    return _llama(device, (2, 32), num_hidden_layers=4, **sizes)


def small_with_liger(device: torch.device) -> Audited:
    use_liger("0.8.7")
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    others = dict.fromkeys(("rope", "rms_norm", "fused_linear_cross_entropy"), False)
    apply_liger_kernel_to_llama(swiglu=True, **others)
    return small(device)


def billion(device: torch.device) -> Audited:
    """1.1 billion parameters."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "vocab_size": 32000}
    return _llama(device, (2, 512), num_hidden_layers=22, num_key_value_heads=4, **sizes)


def billion_with_liger(device: torch.device) -> Audited:
    use_liger("0.8.7")
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    return billion(device)
