"""Times a case, but only once its result has been judged: a dropped kernel looks very fast."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from normlab.core.measurement import Comparison, Measurement
from normlab.hooks.compiler import compiling, forgetting_its_tuning
from normlab.subjects.norm import fused_add, timing
from normlab.subjects.norm.op import NormOp
from normlab.worker import memory
from normlab.worker.calling import Call, WatchedStep, read
from normlab.worker.jobs import Time

Times = tuple[Measurement, dict[str, float]]


def _judged(function: Any, op: NormOp) -> Measurement:
    call, step = Call(), WatchedStep(function, op, [], op.inputs())
    step.tensors |= step.leaves  # as the timed call gets them, or the compiler would build another program
    with memory.holding("nan", op.device):
        read(step.forward().backward(), op, call)
    return Measurement(op.case, op.compare(call.results) | call.absent)


def _as_a_norm(fused: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *args, **kwargs: fused(*fused_add.addends(x), *args, **kwargs)


def _has_a_right_sum(call: timing.Call, leaves: list[Tensor], op: NormOp, has_backward: bool) -> bool:
    """The sum is x. With no gradient for y, the sum's own passes unchanged to both addends."""
    (dsum,) = op.upstream.values()
    with memory.holding("nan", op.device):
        y, total = call(*leaves)
        is_right = torch.equal(total, op.operands["x"])
        if not has_backward:
            return is_right
        gradients = torch.autograd.grad((y, total), leaves[:2], (torch.zeros_like(y), dsum.clone()))
    return is_right and all(torch.equal(gradient, dsum) for gradient in gradients)


def _taking_leaves(function: Callable[..., Any], op: NormOp, names: list[str]) -> timing.Call:
    """The named operands are the last leaves. A residual may come before them."""
    bound: list[Any] = [None]

    def call(*leaves: Tensor) -> Any:
        if bound[0] is not leaves[0]:  # binding anew each time would count towards the cost of a call
            args, kwargs = op.binding.arguments(dict(zip(names, leaves[-len(names) :], strict=True)))
            bound[:] = leaves[0], (*leaves[: -len(names)], *args), kwargs
        return function(*bound[1], **bound[2])

    return call


def _times(
    function: Callable[..., Any], op: NormOp, measurement: Measurement, on_host: bool, adds: bool
) -> Times:
    names = timing.operand_names(op)
    is_all_right = len(measurement.having("ok")) == len(measurement.tensors)
    has_backward = is_all_right and len(op.gradient_names) == len(names)
    x, *parameters = (op.operands[name] for name in names)
    leaves = [tensor.requires_grad_() for tensor in (*(fused_add.addends(x) if adds else [x]), *parameters)]
    call = _taking_leaves(function, op, names)
    if adds and not _has_a_right_sum(call, leaves, op, has_backward):
        wrong = Comparison("wrong", "the sum, or the gradient that passes through it, is not exact")
        return Measurement(op.case, measurement.tensors | {"sum": wrong}), {}

    (dy,) = op.upstream.values()
    upstream = ([dy, dy.flip(0)] if adds else [dy]) if has_backward else []
    if on_host:
        return measurement, timing.host_seconds(call, leaves, upstream) if has_backward else {}
    return measurement, timing.device_seconds(call, leaves, upstream, adds)


@contextmanager
def _in_a_process_group() -> Iterator[None]:
    """As in a distributed job, where a kernel may behave otherwise."""
    distributed = torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        distributed.destroy_process_group()


@contextmanager
def _never_waiting() -> Iterator[None]:
    from triton_layernorm import functional, plans

    try:
        with patch.object(plans, "MOST_WAITING", 0):
            functional.forget_plans()
            yield
    finally:
        functional.forget_plans()


def checked_times(op: NormOp, job: Time) -> Times:
    """The function that is timed is the very one that was judged. Only right results are timed."""
    op.parameters = ()  # timed operands are plain tensors, and nn.Parameters would be compiled apart
    called = fused_add.with_add(op) if job.fused_add else op.function
    with (
        _in_a_process_group(),
        _never_waiting() if job.two_launches else nullcontext(),
        forgetting_its_tuning(),
        compiling(called, op.case.mode) as (function, _),
    ):
        measurement = _judged(_as_a_norm(function) if job.fused_add else function, op)
        if job.is_rehearsal or measurement.first.verdict != "ok":
            return measurement, {}
        return _times(function, op, measurement, job.on_host, job.fused_add)
