"""The ops of mutants.py: how each is called, its reference, and the example that its author might write.

`module` is the op's file in liger_kernel/ops, or a mutant of it.
"""

from typing import Any

import torch
import torch.nn.functional as F

EPS = 1e-6


def normal(device: Any, *shapes: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(torch.randn(shape, device=device, requires_grad=True) for shape in shapes)


def rms(x: Any, weight: Any) -> Any:
    return F.rms_norm(x.float(), weight.shape, weight.float(), EPS).to(x.dtype)


def rotated(q: Any, k: Any, cos: Any, sin: Any) -> Any:
    def turned(x: Any) -> Any:
        first, second = x.float().chunk(2, -1)
        return (x * cos[:, None].float() + torch.cat([-second, first], -1) * sin[:, None]).to(x.dtype)

    return turned(q), turned(k)


def rope_example(
    device: Any, batch: int = 2, heads: int = 4, shared: int = 2, tokens: int = 8, half: int = 16
) -> Any:
    """The sizes are named, since the reference would also take q and k of different batches."""
    angles = torch.randn(1, tokens, half, device=device).repeat(1, 1, 2)
    q, k = normal(device, (batch, heads, tokens, 2 * half), (batch, shared, tokens, 2 * half))
    return q, k, angles.cos(), angles.sin()


def distributions(device: Any) -> Any:
    scores = torch.randn(2, 8, 128, device=device)
    return scores[0].log_softmax(-1).requires_grad_(), scores[1].softmax(-1)


def rows(count: int, vectors: int = 0) -> Any:
    return lambda device: normal(device, *[(8, 128)] * count, *[(128,)] * vectors)


def gated(activation: Any) -> Any:
    return lambda a, b: (activation(a.float()) * b).to(a.dtype)


OPS: dict[str, tuple[Any, Any, Any]] = {
    "swiglu": (lambda module, *given: module.LigerSiLUMulFunction.apply(*given), gated(F.silu), rows(2)),
    "geglu": (
        lambda module, *given: module.LigerGELUMulFunction.apply(*given),
        gated(torch.nn.GELU("tanh")),
        rows(2),
    ),
    "rms_norm": (
        lambda module, x, weight: module.LigerRMSNormFunction.apply(x, weight, EPS, 0.0, "gemma", False),
        rms,
        rows(1, 1),
    ),
    "fused_add_rms_norm": (
        lambda module, *given: module.LigerFusedAddRMSNormFunction.apply(*given, EPS, 0.0, "gemma", False),
        lambda x, skip, weight: (rms(x + skip, weight), x + skip),
        rows(2, 1),
    ),
    "layer_norm": (
        lambda module, *given: module.LigerLayerNormFunction.apply(*given, EPS),
        lambda x, weight, bias: F.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), EPS).to(
            x.dtype
        ),
        rows(1, 2),
    ),
    "group_norm": (
        lambda module, x, weight, bias: module.LigerGroupNormFunction.apply(
            x, weight, bias, len(weight), 2, EPS
        ),
        lambda x, weight, bias: F.group_norm(x.float(), 2, weight.float(), bias.float(), EPS).to(x.dtype),
        lambda device: normal(device, (2, 4, 64), (4,), (4,)),
    ),
    "softmax": (lambda module, x: module.LigerSoftmaxFunction.apply(x), lambda x: x.softmax(-1), rows(1)),
    "rope": (lambda module, *given: module.LigerRopeFunction.apply(*given), rotated, rope_example),
    "cross_entropy": (
        lambda module, logits, labels: module.LigerCrossEntropyFunction.apply(logits, labels, None)[0],
        lambda logits, labels: F.cross_entropy(logits, labels),
        lambda device: (*normal(device, (8, 128)), torch.randint(128, (8,), device=device)),
    ),
    "kl_div": (
        lambda module, guess, true: module.LigerKLDivLossFunction.apply(guess, true, "batchmean"),
        lambda guess, true: F.kl_div(guess, true, reduction="batchmean"),
        distributions,
    ),
}
