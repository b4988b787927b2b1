"""A training step's time with each kind of norm: python benchmarks/training_step.py [llama] [vit]

The step is forward, backward and fused AdamW, in bf16. It needs a GPU to itself.
"""

import copy
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import transformers as hf

import normlab as nl
from triton_layernorm import replace_norms

LIGER = "0.8.7"
TURNS, STEPS = 5, 5


def llama() -> tuple[Any, dict[str, Any]]:
    sizes: dict[str, Any] = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=8, vocab_size=8192, use_cache=False)
    tokens = torch.randint(8192, (16, 1024))
    return hf.LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens}


def vit() -> tuple[Any, dict[str, Any]]:
    """ViT-B/16."""
    images = torch.randn(64, 3, 224, 224, dtype=torch.bfloat16)
    return hf.ViTForImageClassification(hf.ViTConfig()), {
        "pixel_values": images,
        "labels": torch.randint(2, (64,)),
    }


def with_our_norms(model: Any) -> Any:
    assert replace_norms(model).replaced
    return model


def with_ligers_norms(model: Any) -> Any:
    from liger_kernel.transformers import LigerLayerNorm, LigerRMSNorm

    for path, norm in list(model.named_modules()):
        if "Norm" in type(norm).__name__:
            is_centred, width = isinstance(norm, torch.nn.LayerNorm), len(norm.weight)
            new = (
                LigerLayerNorm(width, norm.eps, bias=True)
                if is_centred
                else LigerRMSNorm(width, norm.variance_epsilon)
            )
            new.to(norm.weight).load_state_dict(norm.state_dict())
            model.set_submodule(path, new)
    return model


VARIANTS: dict[str, Callable[[Any], Any]] = {
    "stock": lambda model: model,
    "replace_norms": with_our_norms,
    "Liger's norms": with_ligers_norms,
    "torch.compile": torch.compile,
}


def timer(model: Any, batch: dict[str, Any]) -> Callable[[], float]:
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)

    def milliseconds() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS):
            model(**batch).loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1000 / STEPS

    milliseconds()
    return milliseconds


if __name__ == "__main__":
    nl.use_liger(LIGER)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Liger {LIGER}")
    for name in sys.argv[1:] or ("llama", "vit"):
        with torch.device("cuda"):
            model, batch = {"llama": llama, "vit": vit}[name]()
        model.to(torch.bfloat16)
        timers = {key: timer(change(copy.deepcopy(model)), batch) for key, change in VARIANTS.items()}
        turns = [{key: each() for key, each in timers.items()} for _ in range(TURNS)]
        print(name, *(f"{key} {median(turn[key] for turn in turns):.1f} ms;" for key in timers), flush=True)
