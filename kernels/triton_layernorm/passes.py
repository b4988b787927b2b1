"""The forward and backward passes on real tensors. Eager and compiled calls both end here."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from triton_layernorm.plans import backward_plan, forward_plan


def _packed(tensor: Tensor) -> Tensor:
    """The tensor, contiguous and 16-byte aligned.

    Triton orders a sum by the alignment it sees, so a kernel for unaligned tensors would give other bits.
    """
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def forward(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    keep_statistics: bool,
) -> tuple[Tensor, Tensor | None]:
    """y in `dtype`, and the statistics that `backward` needs if they are asked for."""
    x = _packed(x)
    y = torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
    width, elements = prod(shape), x.numel()
    if not elements:
        rows = prod(x.shape[: -len(shape)])
        return y, x.new_zeros((3, rows), dtype=torch.float32) if keep_statistics else None

    rows = elements // width
    statistics = x.new_empty((3, rows), dtype=torch.float32) if keep_statistics else None
    weight_dtype = bias_dtype = None
    if weight is not None:
        weight, weight_dtype = _packed(weight), weight.dtype
    if bias is not None:
        bias, bias_dtype = _packed(bias), bias.dtype
    plan = forward_plan(x.device, width, x.dtype, weight_dtype, bias_dtype, dtype, keep_statistics)
    plan((x, weight, bias, y, statistics), rows, eps)
    return y, statistics


def backward(
    dy: Tensor,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    statistics: Tensor,
    needs_dx: bool,
    dw_dtype: torch.dtype | None,
    db_dtype: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """dx, dw and db. A parameter's gradient is computed only if its dtype is given."""
    dx = torch.empty_like(x, memory_format=torch.contiguous_format) if needs_dx else None
    dw = None if dw_dtype is None else x.new_empty(shape, dtype=dw_dtype)
    db = None if db_dtype is None else x.new_empty(shape, dtype=db_dtype)
    width, elements = prod(shape), x.numel()
    if not elements:
        return dx, None if dw is None else dw.zero_(), None if db is None else db.zero_()

    rows = elements // width
    weight_dtype = None
    if weight is not None:
        weight, weight_dtype = _packed(weight), weight.dtype
    plan = backward_plan(x.device, width, dy.dtype, x.dtype, weight_dtype, needs_dx, dw_dtype, db_dtype)
    groups = plan.walk.groups(rows)
    partial_dw = None if dw is None else statistics.new_empty((groups, width))
    partial_db = None if db is None else statistics.new_empty((groups, width))
    plan.walk((_packed(dy), _packed(x), weight, _packed(statistics), dx, partial_dw, partial_db), rows)
    if dw is not None or db is not None:
        plan.finish(plan.finish_programs, (partial_dw, partial_db, dw, db), groups)
    return dx, dw, db
