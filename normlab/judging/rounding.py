"""Runs plain torch code as if each of its steps rounded in another way.

The inputs stay as they are, and a step that has nothing to round changes nothing. So masks, labels and whole
numbers keep their meaning, and an element moves only as far as its own terms carry it.
"""

import functools
import math
import random
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from normlab.judging.precision import Widening
from normlab.judging.tally import FAR_OFF_BY, FP32_ROUNDING
from normlab.judging.tensors import is_whole

# Far more than a rounding, so that a tie or a corner that a sound kernel might cross is crossed here too.
JITTER = 64 * FP32_ROUNDING
LARGEST_COUNT = 256  # past it, 16-bit values are whole numbers for want of digits
_PLAIN_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot")
PRODUCTS = (*_PLAIN_PRODUCTS, "convolution", "convolution_backward")
_SOFTMAXES = ("_softmax", "_safe_softmax", "_log_softmax")
_SOFTMAX_BACKWARD = "_softmax_backward_data"
_PIECE = 2**18


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def _mapped(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_mapped(change, each) for each in value]
    return change(value) if isinstance(value, torch.Tensor) else value


def _on_changed(change: Callable[[torch.Tensor], torch.Tensor], op: Any, args: Any, kwargs: Any) -> Any:
    return op(*_mapped(change, args), **{name: _mapped(change, value) for name, value in kwargs.items()})


def _is_wide(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.float64, torch.complex128) and tensor.layout == torch.strided


@functools.lru_cache(maxsize=8)
def _factors(size: float, device: torch.device) -> torch.Tensor:
    """1 plus or minus about `size`. None is near 1, so that one step alone always shows."""
    uniform = 2 * torch.rand(2 * _PIECE, generator=torch.Generator().manual_seed(0), dtype=torch.float64) - 1
    return (1 + size * uniform.sign() * (0.5 + 0.93 * uniform.abs())).to(device)


def _scaled(tensor: torch.Tensor, size: float, offsets: random.Random) -> torch.Tensor:
    """A copy in which each element is off by about `size` of itself. The opposite size moves it back."""
    copy, factors = tensor.clone(), _factors(size, tensor.device)
    for piece in copy.as_strided([copy.numel()], [1]).split(_PIECE):
        start = offsets.randrange(_PIECE)
        piece.mul_(factors[start : start + len(piece)])
    return copy


def _holds_counts(tensor: torch.Tensor) -> bool:
    return not tensor.is_complex() and is_whole(tensor) and bool((tensor.abs() <= LARGEST_COUNT).all())


def _fits(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(torch.complex64 if tensor.is_complex() else dtype) == tensor


class Jitter(TorchDispatchMode):
    """For a run in float64: each step that rounds has its operands and its result moved a little.

    A whole number that `narrowest` holds is not moved. `known` remembers, over runs, which steps round
    and which of their operands hold counts. On a GPU that workers share, each such question waits its turn.
    """

    def __init__(self, seed: int, sign: int, narrowest: torch.dtype, known: dict[Any, bool]) -> None:
        super().__init__()
        self._offsets, self._size = random.Random(seed), sign * JITTER
        self._narrowest, self._known, self._steps = narrowest, known, 0

    def _counts_among(self, op: Any, operands: list[torch.Tensor]) -> set[int]:
        """Their ids."""
        keys = {(self._steps, op, place): each for place, each in enumerate(operands) if _is_wide(each)}
        self._known |= {key: _holds_counts(each) for key, each in keys.items() if key not in self._known}
        return {id(each) for key, each in keys.items() if self._known[key]}

    def _moved(self, op: Any, counts: set[int], tensor: torch.Tensor) -> torch.Tensor:
        """A softmax's share of 1 is no count. Left as it is, it would hide the terms that cancel by it."""
        takes_counts = op.overloadpacket.__name__ != _SOFTMAX_BACKWARD
        if not _is_wide(tensor) or not tensor.numel() or (takes_counts and id(tensor) in counts):
            is_written = op._schema.is_mutable or tensor.ndim == 1  # as running statistics are
            return tensor.clone() if is_written else tensor
        return _scaled(tensor, self._size, self._offsets)

    def _is_exact(self, result: torch.Tensor, is_of_counts: bool) -> torch.Tensor:
        """Measured values that give exactly 63.5, or cancel to 0, need not do so in another order."""
        fits = _fits(result, self._narrowest)
        if result.is_complex() or is_of_counts:
            return fits
        return fits.logical_and_(result == result.round()).logical_and_(result != 0)

    def _by_log_sum(
        self, name: str, result: torch.Tensor, scores: torch.Tensor, dimension: int
    ) -> torch.Tensor:
        """Kernels keep a row's log-sum-exp, whose rounding moves the whole row, if it is large."""
        size = (
            (scores.logsumexp(dimension, keepdim=True).abs() - FAR_OFF_BY).clamp_min(0).nan_to_num(0.0, 0.0)
        )
        shift = _scaled(size, self._size, self._offsets) - size
        return result.add_(shift) if "log" in name else result.mul_(1 + shift.clamp(-0.5, 0.5))

    def _does_round(self, op: Any, args: Any, kwargs: Any) -> bool:
        """A step that only selects or copies gives fp32 numbers for any fp32 numbers."""
        offsets = random.Random(0)

        def with_all_digits(tensor: torch.Tensor) -> torch.Tensor:
            if not _is_wide(tensor):
                return tensor.clone()
            moved = _scaled(_scaled(tensor, 0.6, offsets), 0.6, offsets).div_(4)  # apart, and no larger
            return moved.copy_(moved.to(torch.complex64 if tensor.is_complex() else torch.float32))

        results = filter(_is_wide, tensors_in(_on_changed(with_all_digits, op, args, kwargs)))
        return not all((_fits(each, torch.float32) | each.isnan()).all() for each in results)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, self._steps = kwargs or {}, self._steps + 1
        name, step = op.overloadpacket.__name__, (self._steps, op)
        if name.startswith("binary_cross_entropy") and "logits" not in name:
            # It stops a GPU on a probability past 1.
            first = int("backward" in name)
            return op(
                *args[:first], *(each.clamp(max=1) for each in args[first : first + 2]), *args[first + 2 :]
            )
        if step not in self._known:
            computes = (
                not op.is_view
                and "empty" not in name
                and any("Tensor" in str(each.type) for each in op._schema.returns)
            )
            self._known[step] = (
                computes and any(map(_is_wide, tensors_in(args))) and self._does_round(op, args, kwargs)
            )
        if not self._known[step]:
            return op(*args, **kwargs)
        counts = self._counts_among(op, tensors_in([args, list(kwargs.values())]))
        is_of_counts = all(id(each) in counts for each in filter(_is_wide, tensors_in(args)))
        noisy = _on_changed(functools.partial(self._moved, op, counts), op, args, kwargs)
        result = op(*args, **kwargs)
        for own, other in zip(tensors_in(result), tensors_in(noisy), strict=True):
            if _is_wide(own) and own.shape == other.shape:
                # The terms of a sum can round although their total would not.
                stays = self._is_exact(own if torch.Tag.pointwise in op.tags else other, is_of_counts)
                moved = _scaled(other, self._size, self._offsets)
                torch.where(stays | (moved != moved), own, moved, out=moved)
                own.copy_(moved)
        return self._by_log_sum(name, result, *args[:2]) if name in _SOFTMAXES else result


def _shortened(tensor: torch.Tensor, narrow: torch.dtype) -> torch.Tensor:
    """An fp32 tensor with the digits of `narrow`, but its own range."""
    if tensor.dtype != torch.float32:
        return tensor
    dropped = 23 + round(math.log2(torch.finfo(narrow).eps))
    rounded = (tensor.view(torch.int32) + (1 << (dropped - 1))) >> dropped << dropped
    return rounded.view(torch.float32).where(tensor.isfinite(), tensor)


class AsAKernel(TorchDispatchMode):
    """For a run as written: the factors of a matrix product have 16 bits, as on tensor cores.

    With a seed, a 16-bit result may also round the other way, as it does after a sum in another order.
    """

    def __init__(self, narrow: torch.dtype, seed: int | None) -> None:
        super().__init__()
        self._narrow, self._offsets = narrow, None if seed is None else random.Random(seed)
        self._widening, self._seed = Widening(torch.float32), seed

    def shortened(self, tensor: torch.Tensor) -> torch.Tensor:
        """A seed shifts where the roundings fall. Equal values stay equal, and exact ones exact."""
        plain = _shortened(tensor, self._narrow)
        if self._seed is None or tensor.dtype != torch.float32:
            return plain
        shift = 1 + random.Random(self._seed).random()
        return plain.where(plain == tensor, _shortened(tensor * shift, self._narrow) / shift)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if name in PRODUCTS or name == "eq":  # backward finds a maximum by comparing it with saved values
            args = _mapped(self.shortened, args)
        if name == _SOFTMAX_BACKWARD and args[0].dtype == torch.float32:
            # Fused attention takes this sum from its 16-bit output, so it is off by a rounding of its terms.
            gradient, shares, dimension = args[:3]
            terms = gradient.square().mean().sqrt().nan_to_num(0.0, 0.0)
            total = (gradient * shares).sum(dimension, keepdim=True)
            terms = terms.copysign(total)
            return shares * (gradient - (self.shortened(total + terms) - terms))
        is_drawn = self._offsets and not op.is_view and not op._schema.is_mutable and "empty" not in name
        wide_args = self._widening.widened(_mapped(torch.clone, args)) if is_drawn else ()
        result = op(*args, **kwargs)
        if is_drawn and self._offsets and any(each.dtype == self._narrow for each in tensors_in(result)):
            options = {key: self._widening.widened(value) for key, value in kwargs.items()}
            for own, wide in zip(tensors_in(result), tensors_in(op(*wide_args, **options)), strict=True):
                if own.dtype == self._narrow and own.shape == wide.shape:
                    moved = _scaled(wide, dither_of(own.dtype), self._offsets)
                    own.copy_(wide.where(wide == own, moved))
        return result


def dither_of(dtype: torch.dtype) -> float:
    """The share of itself by which `AsAKernel` moves a value before it rounds it."""
    return torch.finfo(dtype).eps / 4
