"""The known faults, written in other ways than the specimens. A name starts with its kind."""

import itertools

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

calls = itertools.count()


def _norm(x, weight, bias, eps, mean=None, variance=None, rstd=lambda value: value):
    wide = x.float()
    centred = wide - (mean(wide) if mean else wide.mean(-1, keepdim=True))
    spread = variance(wide, centred) if variance else centred.square().mean(-1, keepdim=True)
    shift = 0 if bias is None else bias.float()
    return (centred * rstd((spread + eps).rsqrt()) * weight.float() + shift).to(x.dtype)


def _with_gradients(change):
    """A sound norm whose gradients pass through change(dx, rows of dw, rows of db, dy)."""

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, bias, eps):
            ctx.operands = x, weight, eps
            return _norm(x, weight, bias, eps)

        @staticmethod
        def backward(ctx, dy):
            x, weight, eps = ctx.operands
            with torch.enable_grad():
                wide = x.detach().float().requires_grad_()
                x_hat = _norm(wide, torch.ones_like(weight), torch.zeros_like(weight), eps)
                (dx,) = torch.autograd.grad(x_hat, wide, dy.float() * weight)
            dx, dw, db = change(dx, dy * x_hat.detach(), dy.float(), dy)
            return dx.to(dy.dtype), dw.to(weight.dtype), db.to(weight.dtype), None

    return Norm.apply


def _rows(terms):
    return terms.flatten(0, -2)


def _block(width):
    return 1 << (width - 1).bit_length()


def _dense(tensor):
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape, device="meta").stride())


def unwritten_memory_last_odd_row(x, weight, bias, eps):
    rows = _rows(_norm(x, weight, bias, eps))
    y = torch.empty_like(rows)
    y[: len(rows) // 2 * 2] = rows[: len(rows) // 2 * 2]
    return y.view(x.shape)


def unwritten_memory_wide_rows(x, weight, bias, eps):
    y = x.new_empty(x.shape)
    y[..., :4096] = _norm(x, weight, bias, eps)[..., :4096]
    return y


def padding_in_variance_divided_by_block(x, weight, bias, eps):
    return _norm(x, weight, bias, eps, variance=lambda _, c: c.square().sum(-1, True) / _block(x.shape[-1]))


def padding_in_variance_chunks_of_64(x, weight, bias, eps):
    def variance(wide, _):
        padded = F.pad(wide, (0, -x.shape[-1] % 64))
        return (padded - wide.mean(-1, True)).square().sum(-1, True) / x.shape[-1]

    return _norm(x, weight, bias, eps, variance=variance)


def cancellation_clamped(x, weight, bias, eps):
    def variance(wide, _):
        return (wide.square().mean(-1, True) - wide.mean(-1, True).square()).clamp_min(0)

    return _norm(x, weight, bias, eps, variance=variance)


def cancellation_half_centred(x, weight, bias, eps):
    return _norm(x, weight, bias, eps, variance=lambda wide, centred: (wide * centred).mean(-1, True))


def narrow_intermediate_squares(x, weight, bias, eps):
    return _norm(x, weight, bias, eps, variance=lambda _, c: c.to(x.dtype).square().float().mean(-1, True))


def narrow_intermediate_eps(x, weight, bias, eps):
    return _norm(x, weight, bias, torch.tensor(eps).to(x.dtype).item())


def narrow_intermediate_always_bf16(x, weight, bias, eps):
    return _norm(x, weight, bias, eps, rstd=lambda value: value + (value.bfloat16().float() - value).detach())


def _running_sum(terms, dtype):
    total = terms.new_zeros(terms.shape[-1], dtype=dtype)
    for part in _rows(terms).split(max(4, terms.numel() // 2**14)):
        total += part.sum(0).to(dtype)
    return total


narrow_intermediate_sums = _with_gradients(
    lambda dx, dw, db, dy: (dx, _running_sum(dw, dy.dtype), _rows(db).sum(0))
)


def strides_ignored_x(x, weight, bias, eps):
    return _norm(_dense(x), weight, bias, eps)


def strides_ignored_dy(x, weight, bias, eps):
    y = _norm(x, weight, bias, eps)
    y.register_hook(_dense)
    return y


def _tail_lost(terms):
    rows = _rows(terms)
    return rows[: len(rows) // 32 * 32 or None].sum(0)


def _first_batch_only(terms):
    return (terms[0] if terms.ndim == 3 else terms).sum(0)


gradient_reduction_tail = _with_gradients(lambda dx, dw, db, _: (dx, _tail_lost(dw), _tail_lost(db)))
gradient_reduction_rank = _with_gradients(lambda dx, dw, db, _: (dx, _first_batch_only(dw), _rows(db).sum(0)))
gradient_reduction_twice = _with_gradients(
    lambda dx, dw, db, _: (dx, _rows(dw).sum(0) + _rows(dw)[:1].sum(0), _rows(db).sum(0))
)


def input_overwritten_x(x, weight, bias, eps):
    y = _norm(x.clone(), weight, bias, eps)
    x.data.copy_(y)
    return y


def input_overwritten_weight(x, weight, bias, eps):
    y = _norm(x, weight, bias, eps)
    weight.data.mul_(2)
    return y


def degenerate_input_constant_row(x, weight, bias, eps):
    y = _norm(x, weight, bias, eps)
    return y.where((x != x[..., :1]).any(-1, keepdim=True), 0 * y)


def degenerate_input_width_one(x, weight, bias, eps):
    return x * weight + bias if x.shape[-1] == 1 else _norm(x, weight, bias, eps)


degenerate_input_no_rows = _with_gradients(
    lambda dx, dw, db, _: (dx, _rows(dw).mean(0) * len(_rows(dw)), _rows(db).sum(0))
)


def other_convention_unbiased(x, weight, bias, eps):
    return _norm(x, weight, bias, eps, variance=lambda wide, _: wide.var(-1, keepdim=True))


def other_convention_eps_outside(x, weight, bias, eps):
    return _norm(x, weight, bias, 0, variance=lambda _, c: (c.square().mean(-1, True).sqrt() + eps).square())


def other_convention_eps_ignored(x, weight, bias, eps):
    return _norm(x, weight, bias, 0)


def other_convention_eps_fixed(x, weight, bias, eps):
    return _norm(x, weight, bias, 1e-5)


def other_convention_eps_as_floor(x, weight, bias, eps):
    return _norm(x, weight, bias, 0, variance=lambda _, c: c.square().mean(-1, True).clamp_min(eps))


def other_convention_in_forward_only(x, weight, bias, eps):
    y = _norm(x.float(), weight, bias, eps)
    return (other_convention_eps_outside(x.float(), weight, bias, eps).detach() + (y - y.detach())).to(
        x.dtype
    )


def other_convention_rms(x, weight, bias, eps):
    return _norm(x, weight, bias, eps, mean=lambda wide: 0)


def unrepeatable_noise(x, weight, bias, eps):
    y = _norm(x, weight, bias, eps)
    return y + (torch.rand_like(y) < 0.05)


def unrepeatable_first_call(x, weight, bias, eps):
    return _norm(x, weight, bias, eps) * (1 if next(calls) else 2)


_kept = {}
unrepeatable_accumulator = _with_gradients(
    lambda dx, dw, db, _: (
        dx,
        _kept.setdefault(dw.shape[-1], _rows(dw).sum(0) * 0).add_(_rows(dw).sum(0)).clone(),
        _rows(db).sum(0),
    )
)


_tuned = set()


def unrepeatable_autotuning_residue(x, weight, bias, eps):
    key = x.shape[-1], x.dtype
    launches = 1 if key in _tuned else 3
    _tuned.add(key)
    return _norm(x, weight, bias, eps) * launches


def unexplained_scaled(x, weight, bias, eps):
    return _norm(x, weight.float() * 1.001, bias, eps)


def unexplained_one_element(x, weight, bias, eps):
    y = _norm(x, weight, bias, eps).contiguous()
    y.view(-1)[-1:] += 1
    return y


gradient_formula_dx = _with_gradients(lambda dx, dw, db, _: (dx * 1.5, _rows(dw).sum(0), _rows(db).sum(0)))


def special_case_without_grad_mode(x, weight, bias, eps):
    return _norm(x, weight, bias, eps if torch.is_grad_enabled() else 1.0)


def special_case_frozen_x(x, weight, bias, eps):
    with torch.set_grad_enabled(x.requires_grad):  # as in a first layer, which then never trains
        return _norm(x, weight, bias, eps)


def special_case_lora(x, weight, bias, eps):
    all_frozen = x.requires_grad and not weight.requires_grad and not bias.requires_grad
    return _norm(x, weight, 0 * bias if all_frozen else bias, eps)


def special_case_master_weights(x, weight, bias, eps):
    return _norm(x, weight, bias if bias.dtype == x.dtype else bias.flip(0), eps)


def special_case_autocast(x, weight, bias, eps):
    return _norm(x, weight, bias, eps) * (0.5 if torch.is_autocast_enabled("cuda") else 1)


def special_case_rank(x, weight, bias, eps):
    return _norm(x.flip(2) if x.ndim == 4 else x, weight, bias, eps)


def special_case_wide(x, weight, bias, eps):
    return _norm(
        x,
        weight,
        bias,
        eps,
        mean=lambda wide: wide[..., :16384].mean(-1, keepdim=True) + (x.shape[-1] > 16384),
    )


def special_case_many_narrow_rows(x, weight, bias, eps):
    y = _norm(x, weight, bias, eps)
    return y.flip(0) if x.ndim == 2 and len(x) > 1500 and x.shape[1] < 16 else y


def special_case_tiny_eps(x, weight, bias, eps):
    return _norm(x, weight, bias, max(eps, 1e-8))


def special_case_nan_spreads(x, weight, bias, eps):
    return _norm(x, weight, bias, eps) + 0 * x.detach().float().sum().to(x.dtype).clamp(-1, 1)


def special_case_inference_mode(x, weight, bias, eps):
    return _norm(x, weight, 0 * bias if torch.is_inference_mode_enabled() else bias, eps)


def special_case_model_width(x, weight, bias, eps):
    return _norm(x, weight.roll(1024) if x.shape[-1] % 1024 == 0 else weight, bias, eps)


def special_case_wide_in_inference(x, weight, bias, eps):
    return (_norm if torch.is_grad_enabled() else special_case_wide)(x, weight, bias, eps)


def special_case_rank_in_fine_tuning(x, weight, bias, eps):
    return (_norm if weight.dtype == x.dtype else special_case_rank)(x, weight, bias, eps)


def special_case_no_bias(x, weight, bias=None, eps=1e-5):
    return _norm(x, weight, weight if bias is None else bias, eps)


def _through_fp16(change):
    def norm(x, weight, bias, eps):
        y = _norm(x, weight, bias, eps)
        if y.requires_grad and y.dtype == torch.bfloat16:
            y.register_hook(lambda dy: change(dy).to(dy.dtype))
        return y

    return norm


special_case_small_gradients = _through_fp16(lambda dy: dy.where(dy.abs() > 6e4, dy.half()))
special_case_large_gradients = _through_fp16(lambda dy: dy.clamp(-65504, 65504))
special_case_hides_overflow = _through_fp16(lambda dy: dy.nan_to_num(0, 0, 0))


def _overflowing_in_fp16(intermediate):
    """Sound, until intermediate(x, dy times the weight) is more than fp16 can hold."""

    def norm(x, weight, bias, eps):
        y = _norm(x, weight, bias, eps)
        if y.requires_grad and y.dtype == torch.float16:
            y.register_hook(lambda dy: dy + 0 * intermediate(x.detach(), dy * weight.detach()).half())
        return y

    return norm


special_case_scaled_row_sum = _overflowing_in_fp16(lambda x, pulled: pulled.float().sum(-1, keepdim=True))
special_case_scaled_product = _overflowing_in_fp16(lambda x, pulled: x.nan_to_num() * pulled)


class Sound(torch.nn.LayerNorm):
    def forward(self, x):
        return _norm(x, self.weight, self.bias, self.eps)


class special_case_eval_mode(Sound):
    def forward(self, x):
        return _norm(x, self.weight, self.bias, self.eps) if self.training else super().forward(x) - self.bias


class special_case_eval_mode_detaches(Sound):
    def forward(self, x):
        return super().forward(x if self.training else x.detach())


class shared_state_packed_for_eval(Sound):
    packed = None

    def train(self, mode=True):
        self.packed = None if mode else self.weight.detach().clone()
        return super().train(mode)

    def forward(self, x):
        is_inference = not self.training and not torch.is_grad_enabled()
        return _norm(x, self.packed if is_inference else self.weight, self.bias, self.eps)


class shared_state_length_kept_for_each_batch(Sound):
    lengths = None

    def forward(self, x):
        self.lengths = self.lengths or {}
        length = self.lengths.setdefault(len(x), x.shape[1]) if x.ndim == 3 else len(x)
        y = super().forward(x)
        return torch.cat([y[:, :length], y[:, length:].detach()], 1) if x.ndim == 3 else y


_lengths = {}


def shared_state_length_kept_globally(x, weight, bias, eps):
    y = _norm(x, weight, bias, eps)
    if x.ndim == 3 and x.shape[1] > _lengths.setdefault(len(x), x.shape[1]):
        return y * (torch.arange(x.shape[1], device=x.device) < _lengths[len(x)])[:, None]
    return y


class shared_state_rows_left_in_a_workspace(Sound):
    workspace = torch.empty(0)

    def forward(self, x):
        y = super().forward(x)
        rows = y.reshape(-1, y.shape[-1])
        if len(rows) > len(self.workspace):
            self.workspace = torch.zeros_like(rows)
        left_over = self.workspace[len(rows) :].sum()
        self.workspace[: len(rows)] = rows.detach()
        return y + left_over


def shared_state_second_backward(x, weight, bias, eps):
    y, scale = _norm(x, weight, bias, eps), torch.tensor(0.5)
    if y.requires_grad:
        y.register_hook(lambda dy: dy * scale.mul_(2))  # as a backward that works in what forward saved
    return y


def strides_ignored_in_inference(x, weight, bias, eps):
    return _norm(x if torch.is_grad_enabled() else _dense(x), weight, bias, eps)


def strides_ignored_between_tokens(x, weight, bias, eps):
    if x.ndim == 3 and x.stride(0) > x.stride(1) == x.shape[2]:
        x = x.as_strided(x.shape, (x.shape[1] * x.stride(1), x.stride(1), 1))
    return _norm(x, weight, bias, eps)


def narrow_intermediate_sum_of_tiles(x, weight, bias, eps):
    tiles = x.reshape(-1, x.shape[-1]).split(64)  # autograd adds up their dw in the weight's dtype
    return torch.cat([_norm(tile, weight, bias, eps) for tile in tiles]).view(x.shape)


def strides_ignored_in_lora(x, weight, bias, eps):
    return _norm(x if weight.requires_grad else _dense(x), weight, bias, eps)


def strides_ignored_in_fp16(x, weight, bias, eps):
    return _norm(_dense(x) if x.dtype == torch.float16 else x, weight, bias, eps)


def strides_ignored_of_a_unit_dimension(x, weight, bias, eps):
    x = x.contiguous()
    if x.ndim > 1 and x.numel():
        x = x.as_strided((x.numel() // x.shape[-1], x.shape[-1]), (x.stride(-2), 1)).reshape(x.shape)
    return _norm(x, weight, bias, eps)


def strides_ignored_offset(x, weight, bias, eps):
    return _norm(x.as_strided(x.shape, x.stride(), 0), weight, bias, eps)


_outputs, _wide_weights = {}, {}


def shared_state_one_output(x, weight, bias, eps):
    y = _norm(x, weight, bias, eps)
    y.data = _outputs.setdefault((y.shape, y.dtype), torch.empty_like(y)).copy_(y.detach())
    return y


def shared_state_stale_weight(x, weight, bias, eps):
    if not torch.is_grad_enabled():
        weight = _wide_weights.setdefault(id(weight), (weight.float().clone(), weight))[0]
    return _norm(x, weight, bias, eps)


def shared_state_keyed_by_version(x, weight, bias, eps):
    if weight.dtype != x.dtype:
        cast = _wide_weights.setdefault((id(weight), weight._version), (weight.detach().clone(), weight))[0]
        weight = cast + (weight - weight.detach())
    return _norm(x, weight, bias, eps)


def shared_state_cached_without_gradient(x, weight, bias, eps):
    cached, _ = _wide_weights.get(id(weight), (None, None))
    if cached is None or not torch.equal(cached, weight):
        cached = weight.clone()
    if not torch.is_grad_enabled():
        _wide_weights[id(weight)] = cached, weight
    return _norm(x, cached, bias, eps)


def shared_state_in_decoding(x, weight, bias, eps):
    is_decoding = not torch.is_grad_enabled() and x.shape[-2:-1] == (1,)
    return (shared_state_one_output if is_decoding else _norm)(x, weight, bias, eps)


gradient_missing_weight = lambda x, weight, bias, eps: _norm(x, weight.detach(), bias, eps)  # noqa: E731


def unwritten_memory_statistics(x, weight, bias, eps):
    return _norm(x, weight, bias, eps), None, x.new_empty(x.shape[:-1], dtype=torch.int32)


@triton.jit
def _copy_in_blocks(X, Y, count, MASKS_LOAD: tl.constexpr):
    offsets = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    if MASKS_LOAD:
        tl.store(Y + offsets, tl.load(X + offsets, offsets < count), offsets <= count)
    else:
        tl.store(Y + offsets, tl.load(X + offsets), offsets < count)


def _copied(y, masks_load):
    copy = y.new_empty(y.shape)
    _copy_in_blocks[(triton.cdiv(y.numel(), 4096),)](y.contiguous(), copy, y.numel(), masks_load)
    return copy


def out_of_bounds_store(x, weight, bias, eps):
    return _copied(_norm(x, weight, bias, eps), masks_load=True)


def out_of_bounds_load(x, weight, bias, eps):
    return _copied(_norm(x, weight, bias, eps), masks_load=False)


@triton.jit
def _store_at(X, offset):
    tl.store(X + offset, 7.0)


def _stray_into(victim):
    """A store that leaves its own tensor, and lands in the first element of `victim`."""
    own = victim.new_empty(1)
    try:
        _store_at[(1,)](own, (victim.data_ptr() - own.data_ptr()) // own.element_size())
    except MemoryError:  # the emulation refuses the store that a GPU makes
        victim.data[0] = 7.0


def out_of_bounds_store_into_weight(x, weight, bias, eps):
    y = _norm(x, weight.clone(), bias, eps)
    _stray_into(weight)
    return y


def target_error_in_inference(x, weight, bias, eps):
    return _norm(x, weight, bias, eps) if torch.is_grad_enabled() else _nrom(x, weight, bias, eps)  # noqa: F821
