"""Plain torch ops, each written step by step and in other sound ways, and the judge without a worker."""

import itertools
from collections import namedtuple

import torch
import torch.nn.functional as F

from normlab import Case
from normlab.core.cases import Usage
from normlab.subjects.example.op import ExampleOp
from normlab.subjects.example.results import result_tensors
from normlab.subjects.example.subject import Subject
from normlab.subjects.operands import copies

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_numbers = itertools.count()


class Judge:
    def __init__(self, reference, arguments, backward=True, **usage):
        subject = Subject(reference, reference, arguments, 0, DEVICE)
        case = Case(f"f{next(_numbers)}", reference="r", example="e", op="reference", backward=backward)
        self.op = ExampleOp(subject, subject.cases(case.but(usage=Usage(**usage)))[0], DEVICE)

    def results(self, function):
        op, tensors = self.op, copies(self.op.operands)
        leaves = [tensors[name].requires_grad_() for name in op.gradient_names]
        args, kwargs = op.example.arguments(tensors)
        results = dict(zip(op._truth.likes, result_tensors(function(*args, **kwargs)).values(), strict=True))
        if leaves:
            outputs = [results[name] for name in op.upstream_names]
            gradients = torch.autograd.grad(
                outputs, leaves, list(op.upstream.values()), materialize_grads=True
            )
            results |= dict(zip(op.gradient_names.values(), gradients, strict=True))
        return {name: each.detach() for name, each in results.items()}

    def compare(self, results):
        return self.op.compare(results, self.op.products)

    def __call__(self, function):
        return self.compare(self.results(function))


def in_fp32(function):
    def widened(*tensors):
        return function(*(each.float() if each.is_floating_point() else each for each in tensors)).to(
            tensors[0].dtype
        )

    return widened


def total(x):
    """Over the last dimension, in eight lanes that each add their terms one by one."""
    lanes = F.pad(x.flip(-1), (0, -x.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return sum(lanes.unbind(-2)).sum(-1, keepdim=True)


def mean(x):
    return total(x) / x.shape[-1]


def layer_norm(x, weight, mean=lambda x: x.mean(-1, keepdim=True)):
    centred = x - mean(x)
    return centred * (mean(centred.square()) + 1e-5).rsqrt() * weight


def softmax(x, total=lambda x: x.sum(-1, keepdim=True)):
    raised = (x - x.amax(-1, keepdim=True).detach()).exp()
    return raised / total(raised)


def split_product(a, b):
    return sum(left @ right.T for left, right in zip(a.split(16, -1), b.split(16, -1), strict=True))


def causal(q, k, v):
    ahead = torch.ones(len(q), len(q), dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.T * q.shape[-1] ** -0.5).masked_fill(ahead, -torch.inf).softmax(-1) @ v


def rotated(x, angles):
    first, second = x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 : x.shape[1] // 2 * 2]
    cos, sin = (each[: first.shape[1]] for each in (angles.cos(), angles.sin()))
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


# In `takes`, x is a scaled and shifted matrix, m a standard one, v a vector, and l a label for each row.
Op = namedtuple("Op", "takes steps fused reordered", defaults=(None, None))
OPS = {
    "scale": Op("xv", lambda x, v: x * v * 3),
    "add": Op("xmv", lambda x, m, v: x + m + v, None, lambda x, m, v: x + (m + v)),
    "lerp": Op("xm", lambda x, m: x + 0.3 * (m - x), lambda x, m: torch.lerp(x, m, 0.3)),
    "silu": Op("x", lambda x: x * x.sigmoid(), F.silu),
    "swiglu": Op("xm", lambda x, m: F.silu(x) * m, None, lambda x, m: x * m * x.sigmoid()),
    "gelu": Op("x", lambda x: 0.5 * x * (1 + (x * 0.5**0.5).erf()), F.gelu),
    "tanh": Op("x", torch.tanh, None, lambda x: 1 / (1 + 2 / (2 * x.clamp(max=20)).expm1())),
    "softplus": Op("x", lambda x: x.clamp_min(0) + (-x.abs()).exp().log1p(), F.softplus),
    "relu squared": Op("x", lambda x: x.relu().square()),
    "rope": Op("xv", rotated),
    "sum": Op("x", lambda x: x.sum(-1, keepdim=True), None, total),
    "column sum": Op("x", lambda x: x.sum(0), None, lambda x: sum(x.unbind())),
    "squared error": Op(
        "xm", lambda x, m: (x - m).square().mean(), F.mse_loss, lambda x, m: mean((x - m) ** 2).mean()
    ),
    "variance": Op(
        "x",
        lambda x: (x - x.mean(-1, keepdim=True)).square().mean(-1),
        lambda x: x.var(-1, correction=0),
        lambda x: mean((x - mean(x)) ** 2)[:, 0],
    ),
    "cumsum": Op("x", lambda x: x.cumsum(-1), None, lambda x: x @ x.new_ones(2 * x.shape[1:]).triu()),
    "softmax": Op("x", softmax, lambda x: x.softmax(-1), lambda x: softmax(x, total)),
    "log softmax": Op("x", lambda x: x - x.logsumexp(-1, keepdim=True), lambda x: x.log_softmax(-1)),
    "cross entropy": Op(
        "xl",
        lambda x, labels: -x.log_softmax(-1).gather(1, labels[:, None])[:, 0],
        lambda x, labels: F.cross_entropy(x, labels, reduction="none"),
        lambda x, labels: x.logsumexp(-1) - x.gather(1, labels[:, None])[:, 0],
    ),
    "layer norm": Op(
        "xv", layer_norm, lambda x, v: F.layer_norm(x, v.shape, v), lambda x, v: layer_norm(x, v, mean)
    ),
    "rms norm": Op(
        "xv",
        lambda x, v: x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * v,
        lambda x, v: F.rms_norm(x, v.shape, v, 1e-5),
        lambda x, v: x / (mean(x * x) + 1e-5).sqrt() * v,
    ),
    "product": Op("xm", lambda x, m: x @ m.T, F.linear, split_product),
    "attention": Op(
        "mmx",
        causal,
        lambda q, k, v: F.scaled_dot_product_attention(*(x[None, None] for x in (q, k, v)), is_causal=True)[
            0, 0
        ],
    ),
}


def example(op, shape, dtype, scale=1.0, offset=0.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    makers = {
        "x": lambda: ((torch.randn(shape, generator=generator) + offset) * scale).to(dtype),
        "m": lambda: torch.randn(shape, generator=generator).to(dtype),
        "v": lambda: torch.randn(shape[1], generator=generator).to(dtype),
        "l": lambda: torch.randint(shape[1], shape[:1], generator=generator),
    }
    return tuple(makers[letter]() for letter in op.takes)


def sound_ways(op):
    ways = {"fp32 inside": in_fp32(op.steps), "fused": op.fused}
    ways["reordered"] = op.reordered and in_fp32(op.reordered)
    return {name: way for name, way in ways.items() if way}
