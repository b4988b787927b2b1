"""Models for audits. Each public function takes the device and returns (model, example)."""

import sys

import torch
import triton
import triton.language as tl
from torch import nn

from layernorm_specimens import weight_after_failure
from normlab.session.releases import provide_liger

WIDTH = 32


@triton.jit
def _double_rows(X, Y, row_stride, WIDTH: tl.constexpr, SIGN: tl.constexpr = 1):
    offsets = tl.program_id(0) * row_stride + tl.arange(0, WIDTH)
    tl.store(Y + offsets, SIGN * 2 * tl.load(X + offsets))


def _doubled(x, by_default):
    x = x.contiguous()
    y = torch.empty_like(x)
    if by_default:  # torch's analysis fails on an argument that is left to its default
        _double_rows[(len(x),)](x, y, WIDTH, WIDTH)
    else:
        _double_rows[(len(x),)](x, y, WIDTH, WIDTH, 1)
    return y


class _Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        ctx.fault = fault
        y = _doubled(x, fault == "dropped")
        return y + 0.05 if fault == "forward" and torch.compiler.is_compiling() else y

    @staticmethod
    def backward(ctx, dy):
        dx = _doubled(dy, ctx.fault == "dropped in backward")
        return 1.05 * dx if ctx.fault == "backward" and torch.compiler.is_compiling() else dx, None


class Double(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, x):
        return _Double.apply(x, self.fault) + (torch.empty_like(x) if self.fault == "unwritten" else 0)


@triton.jit
def _centre_rows(X, row_stride, WIDTH: tl.constexpr):
    row = X + tl.program_id(0) * row_stride + tl.arange(0, WIDTH)
    x = tl.load(row)
    tl.store(row, x - tl.sum(x) / WIDTH)


class CentreInPlace(nn.Module):
    """Sound alone. Compiled together with what makes its input, a slice, it is not."""

    def forward(self, x):
        _centre_rows[(len(x),)](x, x.stride(0), WIDTH)
        return x


class Block(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.up, self.twice, self.down = nn.Linear(WIDTH, WIDTH), Double(fault), nn.Linear(WIDTH, WIDTH)
        self.in_place = CentreInPlace() if fault == "surroundings" else None
        self.wide = nn.Linear(WIDTH, 2 * WIDTH) if self.in_place else None

    def forward(self, x):
        hidden = self.twice(self.up(x))
        if self.in_place:
            hidden = hidden + self.in_place(self.wide(x).detach().cos()[:, :WIDTH])
        return x + self.down(hidden.tanh())


class Stack(nn.Module):
    def __init__(self, faults):
        super().__init__()
        self.blocks = nn.ModuleList(Block(faults.get(index)) for index in range(5))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def _stack(faults):
    return lambda device: (Stack(faults).to(device), (torch.randn(8, WIDTH, device=device),))


sound = _stack({})
wrong_forward = _stack({2: "forward"})
wrong_backward = _stack({3: "backward"})
wrong_with_surroundings = _stack({1: "surroundings"})
dropped_once = _stack({2: "dropped"})
dropped_in_backward = _stack({1: "dropped in backward"})
wrong_everywhere = _stack(dict.fromkeys(range(5), "forward"))
two_faults = _stack({0: "dropped", 4: "backward"})
unwritten_in_eager = _stack({3: "unwritten"})


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(weight_after_failure.WIDTH))

    def forward(self, x):
        return weight_after_failure.gain(x, self.weight)


class Spoiling(nn.Module):
    """Right in its first compiled step, which leaves NaN in a parameter or in a plain attribute."""

    def __init__(self, name, device):
        super().__init__()
        self.name, self.weight, self.table = name, nn.Parameter(torch.ones(64)), torch.ones(64, device=device)

    def forward(self, x):
        y = x + self.weight + self.table
        if torch.compiler.is_compiling():
            getattr(self, self.name).detach().fill_(torch.nan)
        return y


def _between_linears(layer, device, width=64, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(width, width), layer, nn.Linear(width, width))
    return model.to(device, dtype), (torch.randn(32, width).to(device, dtype),)


def with_a_weight_at_risk(device):
    return _between_linears(Gain(), device)


def spoils_its_weight(device):
    return _between_linears(Spoiling("weight", device), device)


def spoils_its_table(device):
    return _between_linears(Spoiling("table", device), device)


def with_ligers_layer_norm(device):
    sys.path.insert(0, provide_liger("liger==0.6.2", use_installed=False)[1])
    from liger_kernel.transformers.layer_norm import LigerLayerNorm

    return _between_linears(LigerLayerNorm(768), device, 768, torch.bfloat16)


class Awkward(nn.Module):
    """Sound, with keywords, dropout, a tied weight, running statistics, a graph break and a frozen layer."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, WIDTH), nn.Linear(WIDTH, 50, bias=False)
        self.head.weight = self.embed.weight
        self.norm, self.drop = nn.BatchNorm1d(WIDTH), nn.Dropout(0.3)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)

    def forward(self, *, tokens, labels=None):
        hidden = self.drop(self.norm(self.embed(tokens)))
        torch._dynamo.graph_break()
        logits = self.head(self.frozen(hidden))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def _transformer(name, device, dtype):
    import transformers as hf

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
    decoder = sizes | {"vocab_size": 200, "num_key_value_heads": 2}
    made = {
        "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**decoder)),
        "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**decoder, num_local_experts=4)),
        "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=64, n_layer=2, n_head=4, vocab_size=200)),
        "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**sizes, vocab_size=200)),
        "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**sizes, image_size=32, patch_size=8)),
        "resnet": lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(
                embedding_size=16, hidden_sizes=[16, 32, 64], depths=[2, 1, 1], layer_type="basic"
            )
        ),
    }
    model = made[name]().to(device, dtype).train()
    if name in ("vit", "resnet"):
        pixels = torch.randn(4, 3, 32, 32, device=device, dtype=dtype)
        return model, {"pixel_values": pixels, "labels": torch.randint(2, (4,), device=device)}
    tokens = torch.randint(200, (8, 128) if device.type == "cuda" else (2, 32), device=device)
    return model, {"input_ids": tokens, "labels": tokens}


for _name in ("llama", "mixtral", "gpt2", "bert", "vit", "resnet"):
    for _short, _dtype in {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}.items():
        globals()[f"{_name}_{_short}"] = lambda device, name=_name, dtype=_dtype: _transformer(
            name, device, dtype
        )


def pretrained_gpt2(device):
    import transformers as hf

    source = "openai-community/gpt2"
    text = "A kernel that never runs returns whatever its buffer held, and a test can pass by luck."
    tokens = hf.AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids.to(device)
    return hf.GPT2LMHeadModel.from_pretrained(source).to(device), {"input_ids": tokens, "labels": tokens}


def _liger_module(version, name):
    """Without the package's __init__, which an old release can't run beside a new transformers."""
    import importlib.util

    for loaded in [each for each in sys.modules if each.startswith("liger_kernel")]:
        del sys.modules[loaded]
    sys.path.insert(0, provide_liger(f"liger=={version}", use_installed=False)[1])
    spec = importlib.util.find_spec("liger_kernel.transformers")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"liger_kernel.transformers.{name}")


def llama_with_liger(device):
    model, example = _transformer("llama", device, torch.bfloat16)
    mlp = _liger_module("0.8.7", "swiglu").LigerSwiGLUMLP
    for layer in model.model.layers:
        layer.mlp = mlp(model.config).to(device, torch.bfloat16)
    return model, example


def gpt2_with_liger(device):
    model, example = _transformer("gpt2", device, torch.bfloat16)
    norm = _liger_module("0.6.2", "layer_norm").LigerLayerNorm
    for path, module in list(model.named_modules()):
        if isinstance(module, nn.LayerNorm):
            model.set_submodule(path, norm(64, eps=1e-5, bias=True).to(device, torch.bfloat16))
    return model, example


class _SummedInTurn(torch.autograd.Function):
    """The identity, whose backward has the error of a long sum of equal terms, added one by one."""

    @staticmethod
    def forward(ctx, x, bias):
        ctx.bias = bias
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        steps = torch.full((2**15,), 0.1, dtype=dy.dtype).numpy().cumsum()
        return dy * float(steps[-1] / (0.1 * len(steps))) * (1 + ctx.bias * (dy.dtype == torch.float64)), None


class _LongSum(nn.Linear):
    fp64_bias = 0.0

    def forward(self, x):
        return _SummedInTurn.apply(super().forward(x), self.fp64_bias)


def long_sum(device):
    return _LongSum(WIDTH, WIDTH).to(device), (torch.randn(4, WIDTH, device=device),)


def other_backward_in_fp64(device):
    model, example = long_sum(device)
    model.fp64_bias = 0.01
    return model, example


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.backward = backward
        return x * forward

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.backward, None, None


class Slightly(nn.Module):
    """Compiled, its module's output or gradient is off by a few percent."""

    def __init__(self, module, forward=1.0, backward=1.0):
        super().__init__()
        self.module, self.factors = module, (forward, backward)

    def forward(self, x):
        y = self.module(x)
        return _Scaled.apply(y, *self.factors) if torch.compiler.is_compiling() else y


class Routed(nn.Module):
    """Two of eight experts take each token. Compiled, their gradient may be scaled."""

    def __init__(self, forward=1.0, backward=1.0):
        super().__init__()
        self.router, self.factors = nn.Linear(WIDTH, 8), (forward, backward)
        self.experts = nn.Parameter(torch.randn(8, WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, x):
        hidden = nn.functional.layer_norm(x, (WIDTH,))
        shares, chosen = self.router(hidden).topk(2)
        is_scaled = torch.compiler.is_compiling()
        experts = _Scaled.apply(self.experts, *self.factors) if is_scaled else self.experts
        return x + torch.einsum("tw,tkwv,tk->tv", hidden, experts[chosen], shares.softmax(-1))


def _routed(**factors):
    def build(device):
        model = nn.Sequential(*(Routed(**factors if at == 3 else {}) for at in range(6)))
        return model.to(device, torch.bfloat16), (torch.randn(192, WIDTH).to(device, torch.bfloat16),)

    return build


routed, routed_forward, routed_backward = _routed(), _routed(forward=1.05), _routed(backward=1.05)


def _slightly_wrong(name, is_frozen=False, **factors):
    def build(device):
        model, batch = _transformer(name, device, torch.bfloat16)
        layer = model.model.layers[1]
        layer.mlp = Slightly(layer.mlp, **factors).requires_grad_(not is_frozen)
        return model, batch

    return build


llama_forward, llama_backward = (
    _slightly_wrong("llama", forward=1.05),
    _slightly_wrong("llama", backward=1.05),
)
frozen_llama_backward = _slightly_wrong("llama", True, backward=1.05)
mixtral_forward = _slightly_wrong("mixtral", forward=1.05)
mixtral_backward = _slightly_wrong("mixtral", backward=1.05)


def convolutions(device):
    """cuDNN may use TF32, and each bias's gradient and running mean nearly cancels."""
    layers = [
        nn.Conv2d(3, 96, 8, 8),
        nn.BatchNorm2d(96),
        nn.Conv2d(96, 96, 3, bias=False),
        nn.BatchNorm2d(96),
    ]
    return nn.Sequential(*layers).to(device), (torch.randn(4, 3, 48, 48, device=device),)


class DirectKeys(nn.Module):
    """With as many heads as tokens, Inductor's attention pattern misreads its permute, in inference only."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        q, k, v = (each(x).unflatten(-1, (4, -1)) for each in (self.query, self.key, self.value))
        scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1)
        return (scores * 0.35).softmax(-1) @ v.transpose(1, 2)


def wrong_in_inference(device):
    return nn.Sequential(nn.LayerNorm(WIDTH), DirectKeys()).to(device), (
        torch.randn(3, 4, WIDTH, device=device),
    )


def recomputed_dropout(device):
    torch._functorch.config.activation_memory_budget = 0.0
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.4), nn.Linear(WIDTH, 4))
    return model.to(device), (torch.randn(24, WIDTH, device=device),)


def two_activations(device):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Softsign(), nn.Linear(WIDTH, 4), nn.Tanh())
    return model.to(device), (torch.randn(8, WIDTH, device=device),)


def with_a_patched_class(device):
    nn.Softsign.forward = lambda self, x: x / (1.1 + x.abs())
    return two_activations(device)
