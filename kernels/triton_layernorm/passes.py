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
from triton_layernorm.plans import Layout, backward_plan, forward_plan


def _packed(tensor: Tensor) -> Tensor:
    """The tensor, contiguous and 16-byte aligned.

    Triton orders a sum by the alignment it sees, so a kernel for unaligned tensors would give other bits.
    """
    if tensor.is_contiguous() and not tensor.data_ptr() % 16 and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class Passes:
    """Both passes for one input shape."""

    def __init__(self, layout: Layout, rows: int, normalized_shape: tuple[int, ...]) -> None:
        self.layout = layout
        self.normalized_shape = normalized_shape
        self._rows = rows
        self._is_empty = rows * layout.width == 0
        if not self._is_empty:
            self._forward = forward_plan(layout)
            self._programs = self._forward.programs(rows)

    def forward(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, keep_statistics: bool
    ) -> tuple[Tensor, Tensor | None]:
        """y, and the statistics that `backward` needs if they are asked for."""
        layout, rows = self.layout, self._rows
        x = _packed(x)
        y = torch.empty_like(x) if layout.y is layout.x else torch.empty_like(x, dtype=layout.y)
        statistics = None
        if keep_statistics:
            statistics = torch.empty(3, rows, dtype=torch.float32, device=layout.device)
        if self._is_empty:
            return y, None if statistics is None else statistics.zero_()

        weight = None if weight is None else _packed(weight)
        bias = None if bias is None else _packed(bias)
        launch = self._forward.launch if keep_statistics else self._forward.launch_without_statistics
        launch(self._programs, (x, weight, bias, y, statistics), rows, eps)
        return y, statistics

    def backward(
        self,
        dy: Tensor,
        x: Tensor,
        weight: Tensor | None,
        statistics: Tensor,
        needs_dx: bool,
        needs_dw: bool,
        needs_db: bool,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """dx, dw and db, with None for each that is not needed."""
        layout, rows = self.layout, self._rows
        x = _packed(x)
        weight = None if weight is None else _packed(weight)
        dx = torch.empty_like(x) if needs_dx else None
        dw = self._new_gradient(layout.weight, weight) if needs_dw else None
        db = self._new_gradient(layout.bias, weight) if needs_db else None
        if self._is_empty:
            return dx, None if dw is None else dw.zero_(), None if db is None else db.zero_()

        plan = backward_plan(layout, needs_dx, needs_dw, needs_db)
        groups = plan.groups(rows)
        shares = None
        if needs_dw or needs_db:
            shares = torch.empty(groups * 2 * layout.width, dtype=torch.float32, device=layout.device)
        plan.walk(groups, (_packed(dy), x, weight, _packed(statistics), dx, shares), rows)
        if shares is not None:
            plan.finish(plan.finish_programs, (shares, dw, db), groups)
        return dx, dw, db

    def _new_gradient(self, dtype: torch.dtype | None, weight: Tensor | None) -> Tensor:
        if weight is not None and dtype is self.layout.weight:
            return torch.empty_like(weight)  # the cheapest allocation there is
        return torch.empty(self.normalized_shape, dtype=dtype, device=self.layout.device)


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
    leading, trailing = shape[: -len(normalized_shape)], tuple(shape[-len(normalized_shape) :])
    layout = Layout(device, prod(trailing), dtype, weight and weight[1], bias and bias[1], y_dtype)
    return Passes(layout, prod(leading), trailing)
