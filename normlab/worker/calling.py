"""One call of a target, forward and backward, as the case's usage asks, over memory with known content."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch

from normlab.core.cases import SECOND_BACKWARD, SECOND_SHAPE
from normlab.core.measurement import Comparison, Reason, Role
from normlab.hooks import compiler
from normlab.hooks.launches import Launches, recording
from normlab.judging.precision import autocasting
from normlab.judging.tensors import same_bits, storage_address, torch_dtype
from normlab.params.surroundings import users_defaults
from normlab.subjects.op import Malformed, Op, Tensors
from normlab.subjects.steps import Step, sequence_for
from normlab.worker import memory
from normlab.worker.failures import NO_BACKWARD, failure

MISSING = Comparison("wrong", "no gradient came back", Role.GRADIENT, Reason.MISSING)
# Small operands outlive their call, as a model's parameters do. A new one at an old one's address would look
# stale to a cache that is keyed by address, and only by chance.
_recent_operands: deque[torch.Tensor] = deque(maxlen=4096)
SMALL = 2**14


@dataclass
class Call:
    results: Tensors = field(default_factory=dict)  # outputs, written arguments and gradients
    extras: Tensors = field(default_factory=dict)  # outputs that have no truth
    absent: dict[str, Comparison] = field(default_factory=dict)  # why a result is missing
    launches: Launches = field(default_factory=Launches)
    overwritten: tuple[str, ...] = ()
    scratch: tuple[tuple[str, str], ...] = ()  # each kernel and argument that got only such operands


def _snapshot(tensors: Tensors) -> Tensors:
    """Backward, a CUDA graph, or a target that keeps its buffers may write over the originals."""
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


class WatchedStep(Step):
    """It notes its own launches, and why a gradient does not come back."""

    def __init__(
        self, function: Callable[..., Any], op: Op, launched: list[str], tensors: Tensors, sharing: Any = None
    ) -> None:
        super().__init__(op.as_called(function), *op.roles(), tensors, sharing)
        self._op, self._launched = op, launched
        self.absent: dict[str, Comparison] = {}
        _recent_operands.extend(self.tensors[name] for name in op.operands if tensors[name].numel() <= SMALL)
        if op.case.usage.sequence == SECOND_SHAPE:
            for name, dimensions in op.resizable().items():
                compiler.mark_dynamic(self.tensors[name], dimensions)

    def forward(self) -> Self:
        op, case, before = self._op, self._op.case, len(self._launched)
        is_cast = case.usage.autocast
        with (
            op.bound(self.tensors) as (args, kwargs),
            autocasting(op.device, torch_dtype(case.autocast_dtype)) if is_cast else nullcontext(),
        ):
            result = self.call(*args, **kwargs)
        self.forward_launches = self._launched[before:]
        outputs, self.extras = op.outputs(result)
        self.outputs = outputs | {name: self.tensors[name] for name in op.written}
        return self

    def _obstacle(self) -> Comparison | None:
        sources = [name for name in self.upstream if self.outputs[name].requires_grad]
        if any(self.outputs[name].shape != self.tensors[self.upstream[name]].shape for name in sources):
            return Comparison("skipped", "an output has the wrong shape", Role.GRADIENT)
        return None if sources or not self._op.case.with_gradients else NO_BACKWARD

    def backward(self, is_last: bool = True) -> Self:
        self.extras, before, obstacle = _snapshot(self.extras), len(self._launched), self._obstacle()
        if obstacle:
            self.upstream = {}
        try:
            super().backward(is_last)
        except Exception as error:
            obstacle = failure(error, Role.GRADIENT)
            if self._op.case.usage.sequence == SECOND_BACKWARD and obstacle.reason == Reason.BUG:
                obstacle = replace(obstacle, reason=Reason.LIMIT)  # backward may free what it saved
        self.backward_launches = self._launched[before:]
        self.absent = self.absent or (dict.fromkeys(self.gradients.values(), obstacle) if obstacle else {})
        return self


def read(step: WatchedStep, op: Op, call: Call) -> None:
    call.launches.keep(step.forward_launches, step.backward_launches)
    call.extras, call.absent = step.extras, step.absent
    call.results = {name: step.results[name] for name in step.outputs}
    for operand, name in step.gradients.items():
        if name not in step.results or name in step.absent:
            continue
        if step.results[name] is not None:
            call.results[name] = step.results[name].to_dense().detach().clone()
        elif op.needs(name):
            call.absent[name] = MISSING
        else:
            call.results[name] = torch.zeros_like(step.leaves[operand].detach())
    unwritten = {name: each for name, each in op.given().items() if name not in op.written}
    call.overwritten = tuple(
        name for name, each in unwritten.items() if not same_bits(each, step.tensors[name])
    )
    spent = {storage_address(step.tensors[name]) for name in call.overwritten}
    call.scratch = tuple(key for key, storages in call.launches.storages.items() if storages <= spent)


def call_once(
    function: Callable[..., Any],
    op: Op,
    content: str | torch.Tensor,
    record: bool = False,
    look: Callable[[Step], None] = lambda step: None,
) -> Call:
    """`look` gets the step that is judged, once it is done."""
    call = Call()
    op.given()  # made before the poison and the side stream are in force
    sequence, options = sequence_for(op.case.usage)
    with compiler.new_step(), ExitStack() as stack:
        if record:
            call.launches = stack.enter_context(recording())
        stack.enter_context(memory.holding(content, op.device))
        stack.enter_context(users_defaults())
        stack.enter_context(torch.set_grad_enabled(op.case.with_gradients))
        try:
            new = partial(WatchedStep, function, op, call.launches.names)
            step = sequence(new, op.inputs, partial(op.inputs, disturbing=True), **options)
            read(step, op, call)
            look(step)
        except Malformed as error:
            call.absent = {op.case.output: Comparison("wrong", error.args[0], reason=error.reason)}
        except Exception as error:  # a row, so that the compiler's evidence is kept
            call.results, call.absent = {}, {op.case.output: failure(error)}
    return call
