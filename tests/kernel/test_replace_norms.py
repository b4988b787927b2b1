"""A model's norms become ours, and the model stays the same."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo.modeling_olmo import OlmoLayerNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import normlab
from triton_layernorm import LayerNorm, RMSNorm, replace_norms

WIDTH = 24
SAME = {
    "torch": lambda: nn.LayerNorm(WIDTH, 1e-3),
    "two-dimensions": lambda: nn.LayerNorm((3, WIDTH), bias=False),
    "no-weight": lambda: nn.RMSNorm(WIDTH, elementwise_affine=False),
    "llama": lambda: LlamaRMSNorm(WIDTH, 1e-2),
    "gemma": lambda: GemmaRMSNorm(WIDTH),
    "t5": lambda: T5LayerNorm(WIDTH),
    "cohere": lambda: CohereLayerNorm(WIDTH),
    "olmo": lambda: OlmoLayerNorm(WIDTH),
}


@pytest.mark.parametrize("name", SAME)
def test_a_norm_keeps_its_parameters_its_results_and_its_dtypes(name, device):
    torch.manual_seed(0)
    original = nn.Sequential(SAME[name]()).to(device)
    for parameter in original.parameters():
        nn.init.normal_(parameter)
    model = copy.deepcopy(original)
    parameters, random_state = dict(model.named_parameters()), torch.get_rng_state()
    done = replace_norms(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    if name == "olmo":  # its eps is a literal in its code
        assert list(done.left) == ["0"]
        return
    assert done.replaced == ["0"] and isinstance(model[0], LayerNorm | RMSNorm)
    assert [(key, id(each)) for key, each in model.named_parameters()] == [
        (key, id(each)) for key, each in parameters.items()
    ]
    x = torch.randn(2, 3, WIDTH, device=device) / 30
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), original(x))
    if name in ("llama", "gemma", "cohere"):
        for own, given in [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]:
            torch.testing.assert_close(
                model.to(own)(x.to(given)), original.to(own)(x.to(given)), atol=0.05, rtol=0.02
            )
    assert not replace_norms(model).replaced


class ChannelsFirstNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class OffsetNorm(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x, self.normalized_shape, self.weight + 1, self.bias, self.eps)


class EpsOutsideNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class DetachedNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x * (x.square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt().detach()


class NoisyNorm(nn.RMSNorm):
    def forward(self, x):
        return super().forward(x) * (1.1 if self.training else 1)


class GatedNorm(nn.RMSNorm):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate)


def test_what_is_not_the_same_is_left_and_listed(device):
    kinds = ChannelsFirstNorm, OffsetNorm, EpsOutsideNorm, DetachedNorm, NoisyNorm, GatedNorm, nn.BatchNorm1d
    model = nn.ModuleList(
        [*(kind(WIDTH) for kind in kinds), nn.GroupNorm(1, WIDTH), nn.LayerNorm(WIDTH).double()]
    )
    model.append(nn.LayerNorm(WIDTH))[-1].forward = torch.sigmoid
    before = [type(each) for each in model.to(device)]
    done = replace_norms(model)
    assert not done.replaced and len(done.left) == len(model) and [type(each) for each in model] == before
    assert "5: its forward takes more than one input" in str(done)


def test_hooks_stay_and_do_not_fire_and_the_model_may_be_on_the_meta_device():
    model, calls = nn.Sequential(nn.LayerNorm(WIDTH, device="meta")), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    with torch.inference_mode():
        assert replace_norms(model).replaced == ["0"]
    assert not calls and model(torch.empty(2, WIDTH, device="meta")).is_meta and calls


def _model(family, device):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    if family == "timm":
        model = pytest.importorskip("timm").create_model("test_vit", img_size=32)
        return model, (torch.randn(2, 3, 32, 32).to(device, torch.bfloat16),)
    if family == "ViT":
        model = hf.ViTModel(hf.ViTConfig(**sizes, image_size=16, patch_size=8))
        return model, (torch.randn(2, 3, 16, 16).to(device, torch.bfloat16),)
    config = getattr(hf, f"{family}Config")(
        **sizes, vocab_size=64, num_key_value_heads=2, head_dim=32, use_cache=False
    )
    tokens = torch.randint(64, (2, 8), device=device)
    return getattr(hf, f"{family}ForCausalLM")(config), {"input_ids": tokens, "labels": tokens}


@pytest.mark.parametrize(
    "family",
    [pytest.param("Llama", marks=pytest.mark.long)]
    + [pytest.param(name, marks=pytest.mark.sweep) for name in ("Qwen3", "Gemma2", "ViT", "timm")],
)
def test_an_audit_finds_no_difference(family, device):
    torch.manual_seed(0)
    original, batch = _model(family, device)
    model = copy.deepcopy(original.to(device, torch.bfloat16))
    done = replace_norms(model)
    assert len(done.replaced) >= 3 and not done.left
    results = normlab.audit(model, batch, reference=original)
    results.assert_ok()
    assert "layer_norm_forward" in results.one().evidence.launches
