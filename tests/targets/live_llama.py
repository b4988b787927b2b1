"""Audits a Llama with Liger's kernels, LoRA and checkpointing, as a training script would."""

import peft
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import normlab

normlab.use_liger("0.8.7")
from liger_kernel.transformers import apply_liger_kernel_to_llama  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 200}
KERNELS = {
    "_rms_norm_forward_kernel",
    "_triton_rope",
    "_swiglu_backward_kernel",
    "liger_cross_entropy_kernel",
}


def build():
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, use_cache=False, **SIZES))
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model.to(DEVICE, torch.bfloat16), lora)
    model.enable_input_require_grads()
    model.gradient_checkpointing_enable()
    return model.train()


plain = build()
apply_liger_kernel_to_llama()
patched, tokens = build(), torch.randint(200, (2, 16), device=DEVICE)
batch = {"input_ids": tokens, "labels": tokens}

print(results := normlab.audit(patched, batch, reference=plain))
results.assert_ok()
assert set(results.one().evidence.launches) >= KERNELS and "reference launches" not in " ".join(results.gaps)

path = "base_model.model.model.layers.1.post_attention_layernorm"
patched.get_submodule(path).variance_epsilon = 1e-5
print(results := normlab.audit(patched, batch, reference=plain))
assert [each.modules for each in results.faults] == [(path,)]

print(results := normlab.audit(patched, batch, "compiled", vary="none"))
assert set(results.one(mode="eager").evidence.launches) >= KERNELS
assert "Triton launches were compiled" in results.scope
assert "never reached the compiler" in " ".join(results.gaps)
