"""The ops of mutants.py: where each is, how it is called, its reference, and its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

EPS = 1e-6
BF16, FP32 = torch.bfloat16, torch.float32


@dataclass(frozen=True)
class Op:
    file: str
    call: Callable[..., Any]  # it gets the file's names, or a mutant's, and then the inputs
    reference: Callable[..., Any]
    make: Callable[[Any, int, int], Any]  # the inputs, for a device, a row count and a width
    example: Callable[..., Any] | None = None  # if not 8 rows of 128, as an author might write


def normal(device: Any, dtype: torch.dtype, *shapes: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes)


def matrices(dtype: torch.dtype, count: int, vectors: int = 0) -> Any:
    return lambda device, rows, width: normal(device, dtype, *[(rows, width)] * count, *[(width,)] * vectors)


def constants(dtype: torch.dtype, shape: Callable[[int, int], tuple[int, ...]]) -> Any:
    return lambda device, rows, width: (torch.randn(shape(rows, width)).to(device, dtype),)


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
    q, k = normal(device, FP32, (batch, heads, tokens, 2 * half), (batch, shared, tokens, 2 * half))
    return q, k, angles.cos(), angles.sin()


def distributions(device: Any, rows: int, width: int) -> Any:
    scores = torch.randn(2, rows, width, device=device)
    return scores[0].log_softmax(-1).requires_grad_(), scores[1].softmax(-1)


def gated(activation: Any) -> Any:
    return lambda a, b: (activation(a.float()) * b).to(a.dtype)


def polynomial(x: Any, weight: Any, bias: Any) -> Any:
    normed = [F.rms_norm(x.float() ** power, x.shape[-1:], eps=EPS) for power in (3, 2, 1)]
    return (weight[0] * normed[0] + weight[1] * normed[1] + weight[2] * normed[2] + bias).to(x.dtype)


def sparsemax(x: Any) -> Any:
    ordered = x.sort(-1, descending=True).values
    thresholds = (ordered.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1, device=x.device)
    return (x - thresholds.amax(-1, keepdim=True)).relu()


def liger(name: str, *rest: Any) -> dict[str, Op]:
    return {name: Op(f"liger_kernel/ops/{name}.py", *rest)}


OPS = {
    **liger(
        "swiglu", lambda own, *given: own.LigerSiLUMulFunction.apply(*given), gated(F.silu), matrices(BF16, 2)
    ),
    **liger(
        "geglu",
        lambda own, *given: own.LigerGELUMulFunction.apply(*given),
        gated(torch.nn.GELU("tanh")),
        matrices(FP32, 2),
    ),
    **liger(
        "rms_norm",
        lambda own, x, weight: own.LigerRMSNormFunction.apply(x, weight, EPS, 0.0, "gemma", False),
        rms,
        matrices(BF16, 1, 1),
    ),
    **liger(
        "fused_add_rms_norm",
        lambda own, *given: own.LigerFusedAddRMSNormFunction.apply(*given, EPS, 0.0, "gemma", False),
        lambda x, skip, weight: (rms(x + skip, weight), x + skip),
        matrices(FP32, 2, 1),
    ),
    **liger(
        "layer_norm",
        lambda own, *given: own.LigerLayerNormFunction.apply(*given, EPS),
        lambda x, weight, bias: F.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), EPS).to(
            x.dtype
        ),
        matrices(BF16, 1, 2),
    ),
    **liger(
        "group_norm",
        lambda own, x, weight, bias: own.LigerGroupNormFunction.apply(x, weight, bias, len(weight), 2, EPS),
        lambda x, weight, bias: F.group_norm(x.float(), 2, weight.float(), bias.float(), EPS).to(x.dtype),
        lambda device, rows, width: normal(device, FP32, (rows, 4, width), (4,), (4,)),
    ),
    **liger(
        "softmax",
        lambda own, x: own.LigerSoftmaxFunction.apply(x),
        lambda x: x.softmax(-1),
        matrices(FP32, 1),
    ),
    **liger(
        "rope",
        lambda own, *given: own.LigerRopeFunction.apply(*given),
        rotated,
        lambda device, rows, width: rope_example(device, 2, 3, 2, rows % 12, width // 2 % 100),
        rope_example,
    ),
    **liger(
        "cross_entropy",
        lambda own, logits, labels: own.LigerCrossEntropyFunction.apply(logits, labels, None)[0],
        lambda logits, labels: F.cross_entropy(logits, labels),
        lambda device, rows, width: (
            *normal(device, FP32, (rows, width)),
            torch.randint(width, (rows,)).to(device),
        ),
    ),
    **liger(
        "kl_div",
        lambda own, guess, true: own.LigerKLDivLossFunction.apply(guess, true, "batchmean"),
        lambda guess, true: F.kl_div(guess, true, reduction="batchmean"),
        distributions,
    ),
    **liger(
        "dyt",
        lambda own, *given: own.LigerDyTFunction.apply(*given),
        lambda x, alpha, gain, bias: (torch.tanh(alpha * x.float()) * gain + bias).to(x.dtype),
        lambda device, rows, width: normal(device, BF16, (rows, width), (1,), (width,), (width,)),
    ),
    **liger(
        "poly_norm",
        lambda own, *given: own.LigerPolyNormFunction.apply(*given, EPS, False),
        polynomial,
        lambda device, rows, width: normal(device, FP32, (rows, width), (3,), ()),
    ),
    **liger(
        "sparsemax", lambda own, x: own.LigerSparsemaxFunction.apply(x, -1), sparsemax, matrices(FP32, 1)
    ),
    "logsumexp": Op(
        "fla/ops/utils/logsumexp.py",
        lambda own, x: own.logsumexp_fwd(x),
        lambda x: x.float().logsumexp(-1),
        constants(BF16, lambda rows, width: (rows, width)),
    ),
    "cumsum": Op(
        "fla/ops/utils/cumsum.py",
        lambda own, x: own.chunk_global_cumsum_scalar(x),
        lambda x: x.float().cumsum(1),
        constants(BF16, lambda rows, width: (2, width, rows)),
    ),
}
