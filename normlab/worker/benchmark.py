"""Times a case, but only once its result has been judged: a dropped kernel looks very fast."""

from dataclasses import replace
from typing import Any

import torch

from normlab.core.cases import TENSORS, Case
from normlab.core.measurement import Measurement
from normlab.ops.norm import timing
from normlab.ops.norm.binding import Arguments, adapt
from normlab.ops.norm.comparing import judge
from normlab.ops.norm.inputs import make_inputs
from normlab.worker.calling import call_once
from normlab.worker.internals.compiler import compiling
from normlab.worker.measuring import inputs_for


def checked_times(target: Any, case: Case, host: bool) -> tuple[Measurement, dict[str, float]]:
    """The function that is timed is the very one that was judged. Only right results are timed."""
    inputs = make_inputs(case, "cuda")
    subject = adapt(target, case, inputs.x)
    inputs = inputs_for(subject, inputs)
    with compiling(subject.function, case.mode) as (function, _):
        bound: list[Any] = [None]

        def call(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
            if bound[0] is not x:  # binding anew each time would count towards the cost of a call
                bound[:] = x, *subject.bind(x, weight, bias)
            return function(*bound[1], **bound[2])

        def as_views(*operands: torch.Tensor) -> Arguments:
            return [operand.view_as(operand) for operand in operands], {}

        # Views are plain tensors, as the timed operands are. Parameters would be compiled apart.
        checked = call_once(call, replace(subject, bind=as_views), inputs, case, "nan")
        measurement = Measurement(case, judge(checked.outputs, inputs, case) | checked.absent)
        del checked
        if measurement.tensors["y"].verdict != "ok":
            return measurement, {}
        x, weight, bias = (tensor.requires_grad_() for tensor in (inputs.x, inputs.weight, inputs.bias))
        has_backward = measurement.having("ok") == TENSORS
        if host:
            return measurement, timing.host_seconds(call, x, weight, bias, inputs.dy) if has_backward else {}
        return measurement, timing.device_seconds(call, x, weight, bias, inputs.dy if has_backward else None)
