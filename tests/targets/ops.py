"""Kernels that are no norm. Each has NAME_reference and NAME_example, and faulty forms NAME_*."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl


def _normal(device, *shapes):
    return tuple(torch.randn(shape, device=device) for shape in shapes)


@triton.jit
def _scale_rows(X, G, row_stride, width, BLOCK: tl.constexpr):
    """In place, to a root mean square of 1 and then by a gain."""
    columns = tl.arange(0, BLOCK)
    row, inside = X + tl.program_id(0) * row_stride + columns, columns < width
    x = tl.load(row, inside, 0.0).to(tl.float32)
    tl.store(row, x * tl.rsqrt(tl.sum(x * x) / width + 1e-6) * tl.load(G + columns, inside), inside)


def scale_(x, gain):
    assert x.stride(1) == 1
    _scale_rows[(len(x),)](x, gain.contiguous(), x.stride(0), len(gain), triton.next_power_of_2(len(gain)))
    return x


def scaled(x, gain):
    return (F.rms_norm(x.float(), gain.shape, gain.float(), 1e-6)).to(x.dtype)


# A fused residual, with two outputs.


def residual_reference(x, skip, gain):
    return scaled(x + skip, gain), x + skip


def residual_example(device):
    return _normal(device, (12, 48), (12, 48), 48)


def _fused(mistaken):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, skip, gain):
            ctx.save_for_backward(x + skip, gain)
            return scale_((x + skip).contiguous(), gain).clone(), x + skip

        @staticmethod
        def backward(ctx, dy, dtotal):
            total, gain = (tensor.float() for tensor in ctx.saved_tensors)
            rstd = (total.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
            unit, pulled = total * rstd, (dy.float() + dtotal if mistaken else dy) * gain
            dx = rstd * (pulled - unit * (pulled * unit).mean(-1, keepdim=True))
            dx = dx if mistaken else dx + dtotal
            return dx, dx, (dy * unit).sum(0)

    return lambda x, skip, gain: Fused.apply(x, skip, gain)


residual, residual_added_too_early = _fused(False), _fused(True)


def residual_with_untrained_gain(x, skip, gain):
    return residual(x, skip, gain.detach())


def residual_with_unwritten_sum(x, skip, gain):
    y, total = residual(x, skip, gain)
    return y, total + torch.empty_like(total)


def residual_lost_in_inference(x, skip, gain):
    return residual(x, skip if torch.is_grad_enabled() else 0 * skip, gain)


def residual_with_clipped_gradient(x, skip, gain):
    y, total = residual(x, skip, gain)
    if y.requires_grad:
        y.register_hook(lambda dy: dy if dy is None else dy.clamp(-65504, 65504))
    return y, total


def _hiding_overflow(function):
    def hiding(x, skip, gain):
        outputs = function(x, skip, gain)
        for output in outputs if outputs[0].requires_grad else ():
            output.register_hook(lambda dy: dy if dy is None else dy.nan_to_num(0, 0, 0))
        return outputs

    return hiding


residual_hiding_overflow = _hiding_overflow(residual)
residual_hiding_overflow_reference = _hiding_overflow(residual_reference)


def residual_dense_in_inference(x, skip, gain):
    return (residual if torch.is_grad_enabled() else residual_with_dense_skip)(x, skip, gain)


def residual_with_dense_skip(x, skip, gain):
    return residual(x, skip.as_strided(skip.shape, (skip.shape[1], 1)), gain)


def residual_with_noise(x, skip, gain):
    y, total = residual(x, skip, gain)
    return y + (torch.rand_like(y) < 0.02), total


def residual_spoiling_skip(x, skip, gain):
    results = residual(x, skip, gain)
    skip.data.zero_()
    return results


_buffer = {}


def residual_in_one_buffer(x, skip, gain):
    y, total = residual(x, skip, gain)
    y.data = _buffer.setdefault((y.shape, y.dtype), torch.empty_like(y)).copy_(y.detach())
    return y, total


# Groups of channels, whose padding lanes may reach into the next group.


@triton.jit
def _centre_groups(
    X, Y, per_group, total, area, LEAKS: tl.constexpr, LANES: tl.constexpr, AREA: tl.constexpr
):
    lanes = tl.arange(0, LANES)[:, None]
    channels = tl.program_id(0) * per_group + lanes
    offsets, own = channels * area + tl.arange(0, AREA)[None, :], lanes < per_group
    x = tl.load(X + offsets, (channels < total) if LEAKS else own, 0.0)
    tl.store(Y + offsets, x - tl.sum(x) / (per_group * area), own)


def groups(x, leaks=False):
    y = x.new_empty(x.shape)
    _centre_groups[(3,)](x.contiguous(), y, 5, 15, 16, leaks, 8, 16)
    return y


def groups_leaking(x):
    return groups(x, leaks=True)


def groups_reference(x):
    return (x.reshape(3, -1) - x.reshape(3, -1).mean(1, keepdim=True)).view(x.shape)


def groups_example(device):
    return _normal(device, (1, 15, 4, 4))


# A kernel that writes to half of a fused projection.


def half_reference(both, gain):
    return 2 * scaled(both.cos()[:, :32], gain)


def half_example(device):
    return _normal(device, (10, 64), 32)


def half(both, gain):
    return 2 * scale_(both.cos()[:, :32].contiguous(), gain)


def half_in_place(both, gain):
    return 2 * scale_(both.cos()[:, :32], gain)


# A copy that is kept before its source is changed.


def keep_reference(kept, hidden, gain):
    kept[0:, :] = hidden[0:, :]
    return hidden.copy_(scaled(hidden, gain))


def keep_example(device):
    return torch.zeros(10, 32, device=device), *_normal(device, (10, 32), 32)


def keep(kept, hidden, gain):
    kept[0:, :] = hidden[0:, :]
    return scale_(hidden.clone(), gain)


def keep_in_place(kept, hidden, gain):
    kept[0:, :] = hidden[0:, :]
    return scale_(hidden, gain)


def keep_in_place_only_if_dense(kept, hidden, gain):
    kept.copy_(hidden)
    return scale_(hidden.contiguous(), gain)


def keep_nothing(kept, hidden, gain):
    return scale_(hidden, gain)


# An autograd.Function that finishes its result in place.


def _gated(in_place):
    class Gated(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gate):
            ctx.save_for_backward(x, gate)
            y = x.sin()
            return y.mul_(gate) if in_place else y * gate

        @staticmethod
        def backward(ctx, dy):
            x, gate = ctx.saved_tensors
            return dy * gate * x.cos(), dy * x.sin()

    return lambda x, gate: Gated.apply(x, gate)


gated, gated_in_place = _gated(False), _gated(True)


def gated_reference(x, gate):
    return x.sin() * gate


def gated_example(device):
    return _normal(device, (6, 20), (6, 20))


# Sound, though last-place differences grow a million times.


def sensitive(x):
    return (F.layer_norm(x, x.shape[-1:], eps=1e-6).abs() + 1e-6).reciprocal()


def sensitive_reference(x):
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return 1 / (((x - mean) / (variance + 1e-6).sqrt()).abs() + 1e-6)


def sensitive_example(device):
    return _normal(device, (48, 160))


# Sound, with steps that rounding can land on either side of, and an integer result.


def steps(x, w):
    product = (x.flip(1) @ w.flip(0)).relu()
    return {"product": product, "best": product.argmax(-1), "level": (3 * product).round().to(torch.int8)}


def steps_reference(x, w):
    product = (x @ w).relu()
    return {"level": (3 * product).round().to(torch.int8), "best": product.argmax(-1), "product": product}


def steps_example(device):
    return _normal(device, (512, 64), (64, 1024))


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def attention_reference(q, k, v):
    scores = q.float() @ k.float().mT / q.shape[-1] ** 0.5
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return (scores.masked_fill(future, -torch.inf).softmax(-1) @ v.float()).to(q.dtype)


def attention_example(device):
    return _normal(device, *[(2, 2, 128, 32)] * 3)


def total(x, y):
    return (x * y).float().flatten().cumsum(0)[-1].to(x.dtype)


def total_reference(x, y):
    return (x * y).sum()


total_example = gated_example


# A table that is built for the first length that comes.


def with_positions(x):
    return x + torch.arange(len(x), device=x.device)[:, None]


class WithPositions(torch.nn.Module):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(len(x), device=x.device)
        return x + self.table[torch.arange(len(x), device=x.device) % len(self.table), None]


def lengths(device):
    return [_normal(device, (4, 16)), _normal(device, (9, 16))]
