"""Correct norms, each written differently."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.language.extra.libdevice import rsqrt


def torch_in_fp32(x, weight, bias, eps):
    return F.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), eps).to(x.dtype)


def rms_in_fp32(x, weight, eps):
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


_disabled = torch.compiler.disable(torch_in_fp32)


def never_compiled(x, weight, bias, eps):
    return _disabled(x, weight, bias, eps)


def by_hand(x, gamma, beta, epsilon):
    wide = x.float()
    centred = wide - wide.sum(-1, keepdim=True) * (1 / x.shape[-1])
    spread = (centred.pow(2).mean(-1, keepdim=True) + epsilon).sqrt()
    return (centred / spread * gamma.float() + beta.float()).to(x.dtype)


class RoundsTwice(torch.nn.Module):
    """As Llama's RMSNorm does."""

    def __init__(self, width):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(width))
        self.variance_epsilon = 1e-6

    def forward(self, x):
        wide = x.float()
        normalised = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.variance_epsilon)
        return normalised.to(x.dtype) * self.scale


class SumsRowByRow(torch.autograd.Function):
    """As atomics do."""

    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        centred = x.float() - x.float().mean(-1, keepdim=True)
        rstd = (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
        ctx.save_for_backward(centred * rstd, rstd, weight)
        return (centred * rstd * weight + bias).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x_hat, rstd, weight = ctx.saved_tensors
        g = dy.float() * weight
        dx = rstd * (g - g.mean(-1, keepdim=True) - x_hat * (g * x_hat).mean(-1, keepdim=True))
        terms = torch.stack([dy * x_hat, dy.float()], -2).unsqueeze(0).flatten(0, -3).cpu().numpy()
        dw, db = torch.from_numpy(terms.cumsum(0)[-1:].sum(0)).to(weight)
        return dx.to(dy.dtype), dw, db, None


@triton.jit
def _merge(mean_a, squares_a, count_a, mean_b, squares_b, count_b):
    count, step = count_a + count_b, mean_b - mean_a
    share = tl.where(count > 0, count_b / count, 0.0)
    return mean_a + step * share, squares_a + squares_b + step * step * count_a * share, count


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (2, 4)], key=[])
@triton.jit
def _welford(X, W, Y, n_rows, n_cols, eps, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (rows < n_rows) & (cols < n_cols)
    x = tl.load(X + rows * n_cols + cols, inside, 0.0).to(tl.float32)
    mean, squares, count = tl.reduce((x, tl.zeros_like(x), inside.to(tl.float32)), 1, _merge)
    y = (x - mean[:, None]) * rsqrt(squares / count + tl.cast(eps, tl.float32))[:, None]
    tl.store(Y + rows * n_cols + cols, y * tl.load(W + cols, cols < n_cols), inside)


def welford_without_bias_or_backward(x, weight, eps):
    x, width = x.contiguous(), x.shape[-1]
    y, rows, block = torch.empty_like(x), x.numel() // width, triton.next_power_of_2(width)
    tall = max(1, 2048 // block)
    _welford[(triton.cdiv(rows, tall),)](x, weight.contiguous(), y, rows, width, eps, ROWS=tall, BLOCK=block)
    return y


def asks_about_its_device(x, weight, eps):
    if not x.is_cuda:
        return torch.nn.functional.layer_norm(x, weight.shape, weight, None, eps)
    assert weight.is_cuda and torch.cuda.get_device_properties(x.device).multi_processor_count > 0
    with torch.cuda.device(x.device):
        return welford_without_bias_or_backward(x, weight, eps)


def with_options(x, weight, bias, eps, scale=1.0, residual=None):
    return torch_in_fp32(x if residual is None else x + residual, weight, bias, eps) * scale


def widens_its_output(x, w, b, eps):
    return torch_in_fp32(x.float(), w, b, eps)


class NamesItsOwnEps(torch.nn.Module):
    def __init__(self, hidden, layer_norm_epsilon=1e-3):
        super().__init__()
        self.a, self.c = torch.nn.Parameter(torch.zeros(hidden)), torch.nn.Parameter(torch.ones(hidden))
        self.small = layer_norm_epsilon

    def forward(self, x):
        return torch_in_fp32(x, self.c, self.a, self.small)


def with_optional_parameters(x, weight=None, bias=None, eps=1e-5):
    wide = [each if each is None else each.float() for each in (weight, bias)]
    return F.layer_norm(x.float(), x.shape[-1:], *wide, eps).to(x.dtype)


class CachesForInference(torch.nn.LayerNorm):
    """It keeps a wide weight in eval mode until the weight changes, and makes a buffer on first use."""

    wide = version = one = None

    def train(self, mode=True):
        self.version = None
        return super().train(mode)

    def forward(self, x):
        if self.one is None:
            self.one = x.new_ones((), dtype=torch.float32)
        if self.training or self.version != self.weight._version:
            self.wide, self.version = self.weight.float() * self.one, self.weight._version
        return torch_in_fp32(x, self.wide, self.bias, self.eps)


class FreesWhatItSaved(SumsRowByRow):
    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        ctx.workspace = x.new_zeros(1)
        return SumsRowByRow.forward(ctx, x, weight, bias, eps)

    @staticmethod
    def backward(ctx, dy):
        del ctx.workspace
        return SumsRowByRow.backward(ctx, dy)
