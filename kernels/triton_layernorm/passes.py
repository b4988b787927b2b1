"""The forward and backward passes on real tensors. Eager and compiled calls both end here.

A small norm takes less time on the GPU than Python takes to start it, so whatever follows from shapes and
dtypes alone is worked out once, in `passes_for`.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from triton_layernorm import arguments
from triton_layernorm.arguments import Signature
from triton_layernorm.launch import allocator_lookup
from triton_layernorm.plans import BackwardPlan, Layout, backward_plan, forward_plan
from triton_layernorm.precedent import Precedent
from triton_layernorm.strides import NO_GAPS, Gaps, packed, readable

Needs = tuple[bool, bool, bool]  # whether dx, dw and db are needed. The residual's gradient comes with dx
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]  # of x, residual, weight, bias
Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides and dtype


def _contiguous(shape: tuple[int, ...], dtype: torch.dtype) -> Allocation:
    return shape, tuple(prod(max(size, 1) for size in shape[i + 1 :]) for i in range(len(shape))), dtype


def statistics_shape(rows: int, centred: bool) -> tuple[int, int]:
    return 3 if centred else 1, rows


class Passes:
    """Both passes for one input shape. `are_packed` vouches that no tensor needs a copy."""

    def __init__(self, layout: Layout, shape: tuple[int, ...], normalized_dimensions: int) -> None:
        self.layout = layout
        self.normalized_shape = shape[-normalized_dimensions:]
        self.backward_precedent: Precedent | None = None
        self._shape = shape
        self._dimensions = normalized_dimensions
        self._rows = prod(shape[:-normalized_dimensions])
        self._is_empty = self._rows * layout.width == 0
        self._allocator = allocator_lookup(layout.device)
        self._y = _contiguous(shape, layout.y)
        self._sum = None if layout.sum is None else _contiguous(shape, layout.sum)
        self._statistics = _contiguous(statistics_shape(self._rows, layout.centred), torch.float32)
        self._has_other_gpus = layout.device.type == "cuda" and torch.cuda.device_count() > 1
        self._forward = cache(self._prepare_forward)
        self._backward = cache(self._prepare_backward)

    def _prepare_forward(
        self, has_gaps: bool, keep_statistics: bool
    ) -> tuple[Callable[..., None], int, list[Any]]:
        plan = forward_plan(self.layout, has_gaps, keep_statistics)
        return plan.launch(self._rows), plan.programs(self._rows), plan.unbuilt

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        keep_statistics: bool,
        are_packed: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """y, the sum if there is a residual, and the statistics that `backward` needs if asked for."""
        if self._has_other_gpus and torch.cuda.current_device() != self.layout.device.index:
            with torch.cuda.device(self.layout.device):
                return self.forward(x, residual, weight, bias, eps, keep_statistics, are_packed)

        empty = self._allocator()
        y = empty(*self._y)
        total = None if self._sum is None else empty(*self._sum)
        statistics = empty(*self._statistics) if keep_statistics else None
        if self._is_empty:
            return y, total, None if statistics is None else statistics.zero_()

        gaps: Gaps = NO_GAPS
        if not are_packed:
            x, gaps = readable(x, self._dimensions)
            residual, weight, bias = map(packed, (residual, weight, bias))
        launch, programs, unbuilt = self._forward(gaps is not NO_GAPS, keep_statistics)
        tensors = x, residual, weight, bias, y, total, statistics
        while unbuilt:
            unbuilt.pop()(0, tensors, 0, eps, *gaps)
        launch(programs, tensors, self._rows, eps, *gaps)
        return y, total, statistics

    def _allocations(self, needs: Needs) -> list[Allocation | None]:
        """Of the four gradients. The residual's is dx itself, unless its dtype is another."""
        layout, (needs_dx, needs_dw, needs_db) = self.layout, needs
        gradients = (
            (needs_dx, self._shape, layout.x),
            (needs_dx and layout.residual != layout.x, self._shape, layout.residual),
            (needs_dw, self.normalized_shape, layout.weight),
            (needs_db, self.normalized_shape, layout.bias),
        )
        return [_contiguous(shape, dtype) if needed and dtype else None for needed, shape, dtype in gradients]

    def _prepare_backward(
        self, has_gaps: bool, needs: Needs
    ) -> tuple[BackwardPlan | None, int, int, list[Allocation | None]]:
        """The plan, its groups or else its programs, and how to allocate the gradients and their shares."""
        if self._is_empty:
            return None, 0, 0, [*self._allocations(needs), None]
        plan = backward_plan(self.layout, has_gaps, *needs)
        groups = plan.groups(self._rows)
        has_shares = groups and any(needs[1:])
        shares = _contiguous((groups * 2 * self.layout.width,), torch.float32) if has_shares else None
        return plan, groups, plan.short_programs(self._rows), [*self._allocations(needs), shares]

    def check_saved(self, x: Tensor, weight: Tensor | None) -> None:
        """Raises if one was recast, resized or moved since forward, as assigning to `.data` does."""
        layout = self.layout
        arguments.check_unchanged("input", x, (self._shape, layout.sum or layout.x, layout.device))
        if weight is not None and layout.weight:
            arguments.check_unchanged("weight", weight, (self.normalized_shape, layout.weight, layout.device))

    def backward(
        self,
        dy: Tensor,
        dsum: Tensor | None,
        x: Tensor,
        weight: Tensor | None,
        statistics: Tensor,
        needs: Needs,
        are_packed: bool = False,
    ) -> Gradients:
        """None stands for a gradient that is not needed, or is dx. After a fused add, x is the sum."""
        if self._has_other_gpus and torch.cuda.current_device() != self.layout.device.index:
            with torch.cuda.device(self.layout.device):
                return self.backward(dy, dsum, x, weight, statistics, needs, are_packed)

        gaps: Gaps = NO_GAPS
        if not are_packed:
            x, gaps = readable(x, self._dimensions)
            dy, dsum, weight, statistics = map(packed, (dy, dsum, weight, statistics))
        plan, groups, programs, allocations = self._backward(gaps is not NO_GAPS, needs)
        empty = self._allocator()
        dx, dresidual, dw, db, shares = [None if each is None else empty(*each) for each in allocations]
        if plan is None:
            return dx, dresidual, None if dw is None else dw.zero_(), None if db is None else db.zero_()

        tensors = dy, dsum, x, weight, statistics, dx, dresidual
        if plan.is_unbuilt:
            plan.build(tensors, dw, db, *gaps)
        if groups:
            plan.walk(groups, (*tensors, shares), self._rows, *gaps)
        else:
            plan.short(programs, (*tensors, dw, db), self._rows, *gaps)
        if shares is not None:
            plan.finish(plan.finish_programs, (shares, dw, db), groups)
        return dx, dresidual, dw, db


passes_of = lru_cache(maxsize=1024)(Passes)


@lru_cache(maxsize=1024)
def passes_for(
    x: Signature,
    residual: Signature | None,
    normalized_shape: tuple[int, ...],
    weight: Signature | None,
    bias: Signature | None,
    centred: bool,
    offset: float,
    fp32_sum: bool,
    autocast: bool,
) -> Passes:
    """Raises if the arguments do not fit together."""
    y_dtype = arguments.check(x, normalized_shape, weight, bias, centred, autocast)
    sum_dtype = residual and arguments.check_residual(x, residual, fp32_sum)
    shape, dtype, device = x
    width = prod(shape[-len(normalized_shape) :])
    dtypes = dtype, weight and weight[1], bias and bias[1], y_dtype, residual and residual[1], sum_dtype
    return passes_of(Layout(device, width, *dtypes, centred, offset), tuple(shape), len(normalized_shape))
