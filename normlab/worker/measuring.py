"""Runs a case inside the worker: a few calls over changing poison, judged."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from normlab.core.cases import TENSORS, Case
from normlab.core.measurement import Comparison, Measurement
from normlab.ops.norm.binding import Subject, adapt
from normlab.ops.norm.comparing import checksum, judge, pieces
from normlab.ops.norm.inputs import Inputs, make_inputs
from normlab.worker.calling import Call, call_once
from normlab.worker.evidence import gather
from normlab.worker.internals.compiler import compiling

CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")  # their third call is the first from the graph


def inputs_for(subject: Subject, inputs: Inputs) -> Inputs:
    """A target without a weight or a bias is judged as one with weight 1 or bias 0."""
    weight = inputs.weight if "weight" in subject.roles else torch.ones_like(inputs.weight)
    bias = inputs.bias if "bias" in subject.roles else torch.zeros_like(inputs.bias)
    return replace(inputs, weight=weight, bias=bias)


def _follows_poison(over_nan: list[Call], over_number: Call, name: str) -> int:
    """How many elements are NaN whenever memory held NaN, and not otherwise."""
    tensors = [call.outputs.get(name) for call in (over_number, *over_nan)]
    present = [tensor for tensor in tensors if tensor is not None]
    if len(present) < len(tensors) or len({tensor.shape for tensor in present}) > 1:
        return 0
    count = 0
    for number, *nans in zip(*map(pieces, present), strict=True):
        count += int((~number.isnan() & torch.stack([piece.isnan() for piece in nans]).all(0)).sum())
    return count


def _judged(call: Call, inputs: Inputs, case: Case) -> dict[str, Comparison]:
    return judge(call.outputs, inputs, case) | call.absent


def _over_both_calls(shown: Comparison, other: Comparison, unwritten: int) -> Comparison:
    if unwritten:
        detail = f"{unwritten} of {shown.elements} elements follow what memory held"
        return replace(shown, verdict="unwritten", detail=detail, unwritten=unwritten)
    worse = max(shown, other, key=lambda figures: (figures.verdict != "ok", figures.excess))
    if worse.verdict != "wrong":
        return shown if shown.verdict == worse.verdict else worse
    # Two calls that are wrong in the same way differ only by rounding.
    lesser = min(shown.excess, other.excess)
    return replace(
        worse, unrepeatable=shown.verdict != other.verdict or worse.excess - lesser > 1 + lesser / 1e3
    )


def measure(target: Any, case: Case, device: str) -> tuple[Measurement, Inputs, dict[str, torch.Tensor]]:
    """Also gives the inputs, and the outputs of the call that ran over `case.memory`."""
    inputs = make_inputs(case, device)
    subject = adapt(target, case, inputs.x)
    inputs = inputs_for(subject, inputs)
    content: str | torch.Tensor = case.memory
    if case.memory == "freed result":
        content = call_once(subject.function, subject, inputs, case, "nan").outputs["y"]

    compiled = case.mode != "eager"
    with compiling(subject.function, case.mode) as (function, compilation):
        call = partial(call_once, function, subject, inputs, case)
        # Launches are recorded in one call only, since a target's fastest path may step aside for that.
        first = shown = recorded = call("nan", record=not compiled)
        has_nan = any(piece.isnan().any() for tensor in first.outputs.values() for piece in pieces(tensor))
        if case.repeat or compiled or has_nan or case.memory != "poison":
            shown = call(content, record=compiled)
            recorded = shown if compiled else first
        over_nan = [first]
        suspect = has_nan and any(_follows_poison(over_nan, shown, name) for name in first.outputs)
        if suspect or case.mode in CUDA_GRAPH_MODES:
            over_nan.append(call("nan"))
        overwritten = dict.fromkeys(name for each in [*over_nan, shown] for name in each.overwritten)
        evidence = replace(gather(recorded.launches, compilation, compiled), overwritten=tuple(overwritten))

    figures = _judged(shown, inputs, case)
    for other in over_nan:
        sums = {name: checksum(tensor) for name, tensor in other.outputs.items()}
        if other is shown or sums == {name: figures[name].checksum for name in shown.outputs}:
            continue
        for name, seen in _judged(other, inputs, case).items():
            figures[name] = _over_both_calls(
                figures.get(name, seen), seen, _follows_poison(over_nan, shown, name)
            )
    if compiled and not evidence.graphs:
        reason = evidence.graph_breaks[0] if evidence.graph_breaks else "Dynamo captured no graph"
        detail = f"right, but nothing was compiled: {reason}"
        figures |= {
            n: replace(f, verdict="skipped", detail=detail) for n, f in figures.items() if f.verdict == "ok"
        }
    ordered = {name: figures[name] for name in TENSORS if name in figures}
    return Measurement(case, ordered, evidence), inputs, shown.outputs
