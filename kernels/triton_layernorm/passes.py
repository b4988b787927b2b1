"""The forward and backward passes on real tensors. Eager and compiled calls both end here.

A small LayerNorm takes less time on the GPU than Python takes to start it, so whatever follows from shapes
and dtypes alone is worked out once, in `passes_for`.
"""

from functools import lru_cache
from math import prod

import torch
from torch import Tensor

from triton_layernorm import arguments
from triton_layernorm.arguments import Signature
from triton_layernorm.launch import allocator
from triton_layernorm.plans import BackwardPlan, Layout, backward_plan, forward_plan

Needs = tuple[bool, ...]  # whether dx, dw and db are needed


def _packed(tensor: Tensor | None) -> Tensor | None:
    """The tensor, contiguous and 16-byte aligned.

    Triton orders a sum by the alignment it sees, so a kernel for unaligned tensors would give other bits.
    """
    if tensor is None or (tensor.is_contiguous() and not tensor.data_ptr() % 16 and not tensor.is_neg()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _with_strides(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A shape, and the strides of a contiguous tensor that has it."""
    return shape, tuple(prod(max(size, 1) for size in shape[i + 1 :]) for i in range(len(shape)))


class Passes:
    """Both passes for one input shape."""

    def __init__(
        self, layout: Layout, leading_shape: tuple[int, ...], normalized_shape: tuple[int, ...]
    ) -> None:
        self.layout = layout
        self.normalized_shape = normalized_shape
        self._rows = prod(leading_shape)
        self._is_empty = self._rows * layout.width == 0
        self._empty = allocator(layout.device)
        self._like_x = _with_strides(leading_shape + normalized_shape)
        self._like_weight = _with_strides(normalized_shape)
        self._like_statistics = _with_strides((3, self._rows))
        self._has_other_gpus = layout.device.type == "cuda" and torch.cuda.device_count() > 1
        self._backward: dict[Needs, tuple[BackwardPlan, int]] = {}
        if not self._is_empty:
            self._forward = forward_plan(layout)
            self._programs = self._forward.programs(self._rows)

    def forward(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, keep_statistics: bool
    ) -> tuple[Tensor, Tensor | None]:
        """y, and the statistics that `backward` needs if they are asked for."""
        if self._has_other_gpus and torch.cuda.current_device() != self.layout.device.index:
            with torch.cuda.device(self.layout.device):
                return self.forward(x, weight, bias, eps, keep_statistics)

        y = self._empty(*self._like_x, self.layout.y)
        statistics = self._empty(*self._like_statistics, torch.float32) if keep_statistics else None
        if self._is_empty:
            return y, None if statistics is None else statistics.zero_()

        launch = self._forward.launch if keep_statistics else self._forward.launch_without_statistics
        launch(self._programs, (_packed(x), _packed(weight), _packed(bias), y, statistics), self._rows, eps)
        return y, statistics

    def backward(
        self, dy: Tensor, x: Tensor, weight: Tensor | None, statistics: Tensor, needs: Needs
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """dx, dw and db, with None for each that is not needed."""
        layout, empty = self.layout, self._empty
        if self._has_other_gpus and torch.cuda.current_device() != layout.device.index:
            with torch.cuda.device(layout.device):
                return self.backward(dy, x, weight, statistics, needs)

        needs_dx, needs_dw, needs_db = needs
        dx = empty(*self._like_x, layout.x) if needs_dx else None
        dw = empty(*self._like_weight, layout.weight) if needs_dw and layout.weight else None
        db = empty(*self._like_weight, layout.bias) if needs_db and layout.bias else None
        if self._is_empty:
            return dx, None if dw is None else dw.zero_(), None if db is None else db.zero_()

        if needs not in self._backward:
            plan = backward_plan(layout, *needs)
            self._backward[needs] = plan, plan.groups(self._rows)
        plan, groups = self._backward[needs]
        shares = empty((groups * 2 * layout.width,), (1,), torch.float32) if needs_dw or needs_db else None
        plan.walk(
            groups, (_packed(dy), _packed(x), _packed(weight), _packed(statistics), dx, shares), self._rows
        )
        if shares is not None:
            plan.finish(plan.finish_programs, (shares, dw, db), groups)
        return dx, dw, db


@lru_cache(maxsize=1024)
def passes_for(
    x: Signature,
    normalized_shape: tuple[int, ...],
    weight: Signature | None,
    bias: Signature | None,
    autocast: bool,
) -> Passes:
    """Raises if the arguments do not fit together."""
    y_dtype = arguments.check(x, normalized_shape, weight, bias, autocast)
    shape, dtype, device = x
    leading, trailing = tuple(shape[: -len(normalized_shape)]), tuple(shape[-len(normalized_shape) :])
    layout = Layout(device, prod(trailing), dtype, weight and weight[1], bias and bias[1], y_dtype)
    return Passes(layout, leading, trailing)
