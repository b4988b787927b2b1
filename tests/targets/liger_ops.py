"""Kernels of Liger 0.8.1 and a matmul. Each has NAME, NAME_reference, NAME_example and planted faults."""

import sys

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from normlab.session.releases import provide_liger

sys.path.insert(0, provide_liger("liger==0.8.1", use_installed=False)[1])

from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction  # noqa: E402
from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction  # noqa: E402
from liger_kernel.ops.geglu import LigerGELUMulFunction  # noqa: E402
from liger_kernel.ops.rms_norm import LigerRMSNormFunction  # noqa: E402
from liger_kernel.ops.rope import LigerRopeFunction  # noqa: E402
from liger_kernel.ops.softmax import LigerSoftmaxFunction  # noqa: E402
from liger_kernel.ops.swiglu import LigerSiLUMulFunction  # noqa: E402

EPS = 1e-6


def _normal(device, *shape):
    """The interpreter is slow, so a CPU gets fewer rows."""
    rows = [max(2, shape[0] // 16) if device.type == "cpu" else shape[0]] if len(shape) > 1 else shape[:1]
    return torch.randn(*rows, *shape[1:], device=device)


def rms_norm(x, weight):
    return LigerRMSNormFunction.apply(x, weight, EPS, 0.0, "llama", True, None)


def rms_norm_reference(x, weight):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt()).to(x.dtype) * weight


def rms_norm_example(device):
    return _normal(device, 256, 768), _normal(device, 768)


def rms_norm_mistaken(x, weight):
    return rms_norm(x - x.mean(-1, keepdim=True), weight)


def fused_add(x, residual, weight):
    return LigerFusedAddRMSNormFunction.apply(x, residual, weight, EPS, 0.0, "llama", False)


def fused_add_reference(x, residual, weight):
    total = x + residual
    return rms_norm_reference(total, weight), total


def fused_add_example(device):
    return _normal(device, 256, 768), _normal(device, 256, 768), _normal(device, 768)


def fused_add_mistaken(x, residual, weight):
    y, total = fused_add(x, residual, weight)
    return y, total.detach()


def swiglu(gate, up):
    return LigerSiLUMulFunction.apply(gate, up, 1.0, 1.0)


def swiglu_reference(gate, up):
    return F.silu(gate) * up


def swiglu_example(device):
    return _normal(device, 256, 1000), _normal(device, 256, 1000)


def swiglu_mistaken(gate, up):
    return geglu(gate, up)


def geglu(gate, up):
    return LigerGELUMulFunction.apply(gate, up)


def geglu_reference(gate, up):
    return F.gelu(gate, approximate="tanh") * up


geglu_example = swiglu_example


def geglu_mistaken(gate, up):
    return geglu(up, gate)


def rope(q, k, cos, sin):
    return LigerRopeFunction.apply(q, k, cos, sin, None, 1)


def rope_reference(q, k, cos, sin):
    def turned(x):
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return turned(q), turned(k)


def rope_example(device):
    q, k = (_normal(device, 4, heads, 12, 64).requires_grad_() for heads in (6, 2))
    angles = torch.arange(12, device=device)[:, None] * 1e4 ** -torch.linspace(0, 1, 32, device=device)
    angles = angles.repeat(1, 1, 2)
    return q, k, angles.cos(), angles.sin()


def rope_mistaken(q, k, cos, sin):
    return rope(q, k, cos.roll(1, 1), sin.roll(1, 1))


def softmax(x):
    return LigerSoftmaxFunction.apply(x)


def softmax_reference(x):
    return x.softmax(-1)


def softmax_example(device):
    return (_normal(device, 256, 1000),)


def softmax_mistaken(x):
    return softmax(F.pad(x, (0, 24)))[:, :1000]


def cross_entropy(logits, labels):
    options = None, -100, 0.0, 0.0, "mean", None, False, False, False
    return LigerCrossEntropyFunction.apply(logits, labels, *options)[0]


def cross_entropy_reference(logits, labels):
    return F.cross_entropy(logits.float(), labels)


def cross_entropy_example(device):
    logits = _normal(device, 256, 5000)
    labels = torch.randint(5000, logits.shape[:1], device=device)
    labels[::5] = -100
    return logits, labels


def cross_entropy_mistaken(logits, labels):
    return cross_entropy(logits, labels) * (labels >= 0).float().mean()


@triton.jit
def _product(A, B, C, m, n, k, PRECISION: tl.constexpr, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, TILE):
        inner = start + tl.arange(0, TILE)
        a = tl.load(A + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0.0)
        b = tl.load(B + inner[:, None] * n + columns, (inner[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    tl.store(C + rows * n + columns, total, (rows < m) & (columns < n))


def _multiply(a, b, precision):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    _product[(triton.cdiv(m, 64), triton.cdiv(n, 64))](
        a.contiguous(), b.contiguous(), c, m, n, k, precision, 64
    )
    return c


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, precision):
        ctx.save_for_backward(a, b)
        ctx.precision = precision
        return _multiply(a, b, precision)

    @staticmethod
    def backward(ctx, dc):
        a, b = ctx.saved_tensors
        return _multiply(dc, b.T, ctx.precision), _multiply(a.T, dc, ctx.precision), None


def matmul(a, b):
    return _Matmul.apply(a, b, "tf32")


def exact_matmul(a, b):
    return _Matmul.apply(a, b, "ieee")


def matmul_reference(a, b):
    return a @ b


def matmul_example(device):
    return _normal(device, 300, 1024), torch.randn(1024, 100, device=device)


def matmul_mistaken(a, b):
    return matmul(a[:, :-8], b[:-8])


exact_matmul_reference, exact_matmul_example, exact_matmul_mistaken = (
    matmul_reference,
    matmul_example,
    matmul_mistaken,
)
NAMES = [
    "rms_norm",
    "fused_add",
    "swiglu",
    "geglu",
    "rope",
    "softmax",
    "cross_entropy",
    "matmul",
    "exact_matmul",
]


def _one_percent_off(kernel, forward):
    """In the last output alone, or in the gradient that comes back through it alone."""

    def planted(*args):
        result = kernel(*args)
        *others, last = result if isinstance(result, tuple) else [result]
        last = last + 0.01 * (last.detach() if forward else last - last.detach())
        return (*others, last) if others else last

    return planted


for _name in NAMES:
    globals()[f"{_name}_output_off"] = _one_percent_off(globals()[_name], forward=True)
    globals()[f"{_name}_gradient_off"] = _one_percent_off(globals()[_name], forward=False)
