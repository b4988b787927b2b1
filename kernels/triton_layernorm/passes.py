"""The forward and backward passes on real tensors. Eager and compiled calls both end here.

A small LayerNorm takes less time on the GPU than Python takes to start it, so whatever follows from shapes
and dtypes alone is worked out once, in `passes_for`.
"""

from functools import cache, lru_cache
from math import prod

import torch
from torch import Tensor

from triton_layernorm import arguments
from triton_layernorm.arguments import Signature
from triton_layernorm.launch import allocator_lookup
from triton_layernorm.plans import BackwardPlan, Layout, backward_plan, forward_plan

Needs = tuple[bool, ...]  # whether dx, dw and db are needed
Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides and dtype


def _packed(*tensors: Tensor | None) -> list[Tensor | None]:
    """The tensors, contiguous and 16-byte aligned.

    Triton orders a sum by the alignment it sees, so a kernel for unaligned tensors would give other bits.
    """
    return [
        tensor
        if tensor is None or (tensor.is_contiguous() and not tensor.data_ptr() % 16 and not tensor.is_neg())
        else tensor.clone(memory_format=torch.contiguous_format)
        for tensor in tensors
    ]


def _contiguous(shape: tuple[int, ...], dtype: torch.dtype) -> Allocation:
    return shape, tuple(prod(max(size, 1) for size in shape[i + 1 :]) for i in range(len(shape))), dtype


class Passes:
    """Both passes for one input shape."""

    def __init__(
        self, layout: Layout, leading_shape: tuple[int, ...], normalized_shape: tuple[int, ...]
    ) -> None:
        self.layout = layout
        self.normalized_shape = normalized_shape
        self._shape = leading_shape + normalized_shape
        self._rows = prod(leading_shape)
        self._is_empty = self._rows * layout.width == 0
        self._allocator = allocator_lookup(layout.device)
        self._y = _contiguous(self._shape, layout.y)
        self._statistics = _contiguous((3, self._rows), torch.float32)
        self._has_other_gpus = layout.device.type == "cuda" and torch.cuda.device_count() > 1
        self._backward = cache(self._prepare_backward)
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

        empty = self._allocator()
        y = empty(*self._y)
        statistics = empty(*self._statistics) if keep_statistics else None
        if self._is_empty:
            return y, None if statistics is None else statistics.zero_()

        launch = self._forward.launch if keep_statistics else self._forward.launch_without_statistics
        launch(self._programs, (*_packed(x, weight, bias), y, statistics), self._rows, eps)
        return y, statistics

    def _prepare_backward(self, *needs: bool) -> tuple[BackwardPlan | None, int, list[Allocation | None]]:
        """The plan, its groups, and how to allocate dx, dw, db and the groups' shares of the last two."""
        layout = self.layout
        shapes = (self._shape, self.normalized_shape, self.normalized_shape)
        gradients = [
            _contiguous(shape, dtype) if needed and dtype else None
            for needed, shape, dtype in zip(
                needs, shapes, (layout.x, layout.weight, layout.bias), strict=True
            )
        ]
        if self._is_empty:
            return None, 0, [*gradients, None]
        plan = backward_plan(layout, *needs)
        groups = plan.groups(self._rows)
        shares = _contiguous((groups * 2 * layout.width,), torch.float32) if any(needs[1:]) else None
        return plan, groups, [*gradients, shares]

    def backward(
        self, dy: Tensor, x: Tensor, weight: Tensor | None, statistics: Tensor, needs: Needs
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """dx, dw and db, with None for each that is not needed."""
        if self._has_other_gpus and torch.cuda.current_device() != self.layout.device.index:
            with torch.cuda.device(self.layout.device):
                return self.backward(dy, x, weight, statistics, needs)

        plan, groups, allocations = self._backward(*needs)
        empty = self._allocator()
        dx, dw, db, shares = [None if each is None else empty(*each) for each in allocations]
        if plan is None:
            return dx, None if dw is None else dw.zero_(), None if db is None else db.zero_()

        plan.walk(groups, (*_packed(dy, x, weight, statistics), dx, shares), self._rows)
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
