"""The Liger ops that the map of releases and `normlab doctor` cover. An op is one function here.

Each has the name of its file in liger_kernel/ops, imports whichever release is in use, and gives a target,
a reference and an example for Liger's module and for its function. Reproducers carry this source.
Sizes are small powers of two, so that only compiling is on trial.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

Form = tuple[Any, Callable[..., Any], tuple[torch.Tensor, ...]]  # target, reference, example
Forms = dict[str, Form]

ROWS, WIDTH, EPS = 8, 64, 1e-6


def normal(*shapes: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(torch.randn(shape, requires_grad=True) for shape in shapes)


def with_parameters(module: Any, function: Any, reference: Any, inputs: tuple[torch.Tensor, ...]) -> Forms:
    """For a function and a reference that take the module's parameters after its inputs."""
    parameters = list(module.parameters())
    for parameter in parameters:
        torch.nn.init.normal_(parameter)
    return {
        "module": (module, lambda *given: reference(*given, *parameters), inputs),
        "function": (function, reference, inputs + normal(*(each.shape for each in parameters))),
    }


def gated(mlp_class: Any, activation_name: str, function: Any, activation: Any) -> Forms:
    mlp = mlp_class(SimpleNamespace(hidden_size=WIDTH, intermediate_size=WIDTH, hidden_act=activation_name))

    def reference(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return activation(gate) * up

    def mlp_reference(x: torch.Tensor) -> torch.Tensor:
        return mlp.down_proj(reference(mlp.gate_proj(x), mlp.up_proj(x)))

    return {
        "module": (mlp, mlp_reference, normal((ROWS, WIDTH))),
        "function": (function, reference, normal((ROWS, WIDTH), (ROWS, WIDTH))),
    }


def plain_rms_norm(x: torch.Tensor, weight: torch.Tensor, casting_mode: str) -> torch.Tensor:
    wide = x if casting_mode == "none" else x.float()
    normed = wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt()
    return (normed * weight).to(x.dtype) if casting_mode == "gemma" else normed.to(x.dtype) * weight


def layer_norm() -> Forms:
    from liger_kernel.transformers.functional import liger_layer_norm
    from liger_kernel.transformers.layer_norm import LigerLayerNorm

    return with_parameters(
        LigerLayerNorm(WIDTH, EPS, bias=True),
        lambda x, weight, bias: liger_layer_norm(x, weight, bias, EPS),
        lambda x, weight, bias: F.layer_norm(x, (WIDTH,), weight, bias, EPS),
        normal((ROWS, WIDTH)),
    )


def rms_norm(casting_mode: str) -> Forms:
    from liger_kernel.transformers.functional import liger_rms_norm
    from liger_kernel.transformers.rms_norm import LigerRMSNorm

    return with_parameters(
        LigerRMSNorm(WIDTH, EPS, casting_mode=casting_mode),
        lambda x, weight: liger_rms_norm(x, weight, EPS, casting_mode=casting_mode),
        lambda x, weight: plain_rms_norm(x, weight, casting_mode),
        normal((ROWS, WIDTH)),
    )


def fused_add_rms_norm(casting_mode: str) -> Forms:
    from liger_kernel.transformers.functional import liger_fused_add_rms_norm
    from liger_kernel.transformers.fused_add_rms_norm import LigerFusedAddRMSNorm

    return with_parameters(
        LigerFusedAddRMSNorm(WIDTH, EPS, casting_mode=casting_mode),
        lambda x, skip, weight: liger_fused_add_rms_norm(x, skip, weight, EPS, casting_mode=casting_mode),
        lambda x, skip, weight: (plain_rms_norm(x + skip, weight, casting_mode), x + skip),
        normal((ROWS, WIDTH), (ROWS, WIDTH)),
    )


def group_norm() -> Forms:
    from liger_kernel.transformers.functional import liger_group_norm
    from liger_kernel.transformers.group_norm import LigerGroupNorm

    channels, groups = 16, 4
    return with_parameters(
        LigerGroupNorm(channels, groups, EPS, bias=True),
        lambda x, weight, bias: liger_group_norm(x, weight, bias, channels, groups, EPS),
        lambda x, weight, bias: F.group_norm(x, groups, weight, bias, EPS),
        normal((2, channels, WIDTH)),
    )


def swiglu() -> Forms:
    from liger_kernel.transformers.functional import liger_swiglu
    from liger_kernel.transformers.swiglu import LigerSwiGLUMLP

    return gated(LigerSwiGLUMLP, "silu", liger_swiglu, F.silu)


def geglu() -> Forms:
    from liger_kernel.transformers.functional import liger_geglu
    from liger_kernel.transformers.geglu import LigerGEGLUMLP

    return gated(LigerGEGLUMLP, "gelu_pytorch_tanh", liger_geglu, torch.nn.GELU("tanh"))


def rope() -> Forms:
    """It has no module. In that place stands the function that Liger patches into a model."""
    from liger_kernel.transformers.functional import liger_rope
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    def turned(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    def reference(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Any:
        return turned(q, cos, sin), turned(k, cos, sin)

    angles = torch.randn(1, ROWS, WIDTH // 2).repeat(1, 1, 2)
    example = (*normal((1, 4, ROWS, WIDTH), (1, 2, ROWS, WIDTH)), angles.cos(), angles.sin())
    return {
        "module": (liger_rotary_pos_emb, reference, example),
        "function": (liger_rope, reference, example),
    }


def softmax() -> Forms:
    from liger_kernel.transformers.functional import liger_softmax
    from liger_kernel.transformers.softmax import LigerSoftmax

    return with_parameters(LigerSoftmax(), liger_softmax, lambda x: x.softmax(-1), normal((ROWS, WIDTH)))


def cross_entropy() -> Forms:
    from liger_kernel.transformers.cross_entropy import LigerCrossEntropyLoss
    from liger_kernel.transformers.functional import liger_cross_entropy

    return with_parameters(
        LigerCrossEntropyLoss(),
        liger_cross_entropy,
        lambda logits, labels: F.cross_entropy(logits, labels),
        (*normal((ROWS, WIDTH)), torch.randint(WIDTH, (ROWS,))),
    )


CASTING_MODES = "casting_mode=llama", "casting_mode=gemma", "casting_mode=none"
# Each op, with the settings that it is tried in, if it takes one.
OPS: dict[Callable[..., Forms], tuple[str, ...]] = {
    layer_norm: (),
    rms_norm: CASTING_MODES,
    fused_add_rms_norm: CASTING_MODES,
    group_norm: (),
    swiglu: (),
    geglu: (),
    rope: (),
    softmax: (),
    cross_entropy: (),
}
