"""Times a case, but only once its result has been judged: a dropped kernel looks very fast."""

from typing import Any

import torch

from normlab.core.measurement import Measurement
from normlab.ops.norm import timing
from normlab.ops.norm.op import NormOp
from normlab.worker import memory
from normlab.worker.calling import Step
from normlab.worker.internals.compiler import compiling


def _judged(function: Any, op: NormOp) -> Measurement:
    step = Step(function, op)
    step.tensors |= (
        step.leaves
    )  # as the timed call gets them: the compiler would build another program otherwise
    with memory.holding("nan", op.device):
        step.forward()
        results = {name: tensor.detach().clone() for name, tensor in step.outputs.items()}
        gradients = step.backward()
    results |= {name: each for name, each in gradients.items() if isinstance(each, torch.Tensor)}
    absent = {name: each for name, each in gradients.items() if not isinstance(each, torch.Tensor)}
    return Measurement(op.case, op.compare(results) | absent)


def checked_times(op: NormOp, on_host: bool) -> tuple[Measurement, dict[str, float]]:
    """The function that is timed is the very one that was judged. Only right results are timed."""
    has_all_operands = len(op.gradient_names) == len(op.operands)
    op.parameters = ()  # timed operands are plain tensors, and nn.Parameters would be compiled apart
    with compiling(op.function, op.case.mode) as (function, _):
        measurement = _judged(function, op)
        if measurement.first.verdict != "ok":
            return measurement, {}
        bound: list[Any] = [None]

        def call(*operands: torch.Tensor) -> torch.Tensor:
            if bound[0] is not operands[0]:  # binding anew each time would count towards the cost of a call
                bound[:] = operands[0], *op.binding.arguments(dict(zip(op.operands, operands, strict=True)))
            return function(*bound[1], **bound[2])

        first, second, third = (tensor.requires_grad_() for tensor in op.operands.values())
        has_backward = has_all_operands and len(measurement.having("ok")) == len(measurement.tensors)
        (upstream,) = op.upstream.values()
        if on_host:
            return measurement, timing.host_seconds(
                call, first, second, third, upstream
            ) if has_backward else {}
        return measurement, timing.device_seconds(
            call, first, second, third, upstream if has_backward else None
        )
