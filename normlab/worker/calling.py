"""One call of a target, forward and backward, as the case's usage asks, over memory with known content."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from normlab.core.cases import (
    AFTER_INFERENCE,
    IN_A_MODEL,
    OVERLAPPING,
    SECOND_BACKWARD,
    SECOND_SHAPE,
    UPDATED,
)
from normlab.core.measurement import Comparison, Reason, Role
from normlab.judging.precision import autocasting
from normlab.judging.tensors import same_bits, torch_dtype
from normlab.ops.op import Malformed, Op, Tensors
from normlab.ops.operands import as_in_a_model, copies, distinct, laid_out, other_values
from normlab.worker import memory
from normlab.worker.failures import NO_BACKWARD, failure
from normlab.worker.internals import compiler, streams
from normlab.worker.internals.launches import Launches, recording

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


class Step:
    """One forward, and the backward that belongs to it, on copies of the op's tensors."""

    def __init__(self, function: Callable[..., Any], op: Op, disturbing: bool = False) -> None:
        self.function, self.op = function, op
        self.storage = self._copies(disturbing)
        usage = op.case.usage
        trainable = [name for name in op.gradient_names if op.case.backward and name not in usage.frozen]
        self.tensors, self.leaves = as_in_a_model(self.storage, trainable, list(op.parameters))
        _recent_operands.extend(
            self.tensors[name] for name in op.operands if self.tensors[name].numel() <= SMALL
        )
        if usage.sequence == SECOND_SHAPE:
            for name in op.operands.keys() - set(op.parameters):
                compiler.mark_leading_sizes_dynamic(self.tensors[name])

    def _copies(self, disturbing: bool) -> Tensors:
        tensors = copies(self.op.operands | self.op.upstream, other_values if disturbing else None)
        operand, _, layout = (self.op.case.input.layout or "").rpartition(" ")
        return tensors | ({operand: laid_out(tensors[operand], layout)} if operand in tensors else {})

    def _write_own_values(self, names: Iterable[str]) -> None:
        """Through `data`, so that no version counter moves."""
        sources = self._copies(disturbing=False)
        for name in names:
            distinct(self.storage[name].data).copy_(distinct(sources[name]))

    def update_in_place(self) -> None:
        """The same tensors, and the same parameter objects, take the case's own values."""
        # torch's fused optimisers leave the version counter as it was. Loading weights for eval does not.
        stepped = set() if self.op.case.usage.eval_mode else self.leaves.keys() & self.op.parameters
        self._write_own_values(self.storage)
        for name in self.storage:
            if name not in stepped:
                torch.autograd.graph.increment_version(self.storage[name])
            if self.storage[name].grad_fn:  # the first call wrote to it
                self.storage[name] = self.storage[name].detach()
        activations = [name for name in self.leaves if name not in self.op.parameters]
        tensors, leaves = as_in_a_model(self.storage, activations, [])
        self.tensors = tensors | {name: self.tensors[name] for name in self.op.parameters}
        self.leaves |= leaves

    def _with_the_same_parameters(self) -> "Step":
        other = Step(self.function, self.op)
        other.tensors |= {name: self.tensors[name] for name in self.op.parameters}
        other.leaves |= {name: self.leaves[name] for name in self.op.parameters if name in self.leaves}
        return other

    def take_a_first_step(self) -> None:
        """Whatever it does to the parameters stays, as in training."""
        earlier = self._with_the_same_parameters()
        earlier.forward()
        earlier.backward()

    def infer_with_the_same_parameters(self) -> None:
        """As validation does before a training step, and so does reentrant checkpointing."""
        with torch.no_grad():
            self._with_the_same_parameters().forward()
        # A target that overwrites its parameters has another fault, which must not show here as well.
        self._write_own_values(self.op.parameters)

    def forward(self, inference_mode: bool = False) -> None:
        op, case = self.op, self.op.case
        with op.bound(self.tensors) as (args, kwargs), ExitStack() as modes:
            if case.usage.autocast:
                modes.enter_context(autocasting(op.device, torch_dtype(case.autocast_dtype)))
            if inference_mode:
                modes.enter_context(torch.inference_mode())
            result = self.function(*args, **kwargs)
        outputs, self.extras = op.outputs(result)
        self.outputs = outputs | {name: self.tensors[name] for name in op.written}

    def backward(self) -> dict[str, torch.Tensor | Comparison]:
        """Each gradient, or why there is none."""
        op = self.op
        names = [op.gradient_names[operand] for operand in self.leaves]
        if not names or not op.case.with_gradients:
            return {}
        sources = [name for name in op.upstream_names if op.case.usage.through in (None, name)]
        outputs = [self.outputs[name] for name in sources if self.outputs[name].requires_grad]
        upstream = [
            self.tensors[op.upstream_names[name]] for name in sources if self.outputs[name].requires_grad
        ]
        if not outputs:
            return dict.fromkeys(names, NO_BACKWARD)
        if any(output.shape != gradient.shape for output, gradient in zip(outputs, upstream, strict=True)):
            return dict.fromkeys(names, Comparison("skipped", "an output has the wrong shape", Role.GRADIENT))
        if op.case.usage.infinite_gradient:
            upstream = [torch.full_like(gradient, torch.inf) for gradient in upstream]
        differentiate = partial(torch.autograd.grad, outputs, list(self.leaves.values()), allow_unused=True)
        is_second = op.case.usage.sequence == SECOND_BACKWARD
        try:
            if is_second:
                differentiate([gradient / 2 for gradient in upstream], retain_graph=True)
            gradients = differentiate(upstream)
        except Exception as error:
            raised = failure(error, Role.GRADIENT)
            if is_second and raised.reason == Reason.BUG:  # backward may free what it saved
                raised = replace(raised, reason=Reason.LIMIT)
            return dict.fromkeys(names, raised)
        found: dict[str, torch.Tensor | Comparison] = {}
        for name, leaf, gradient in zip(names, self.leaves.values(), gradients, strict=True):
            if gradient is None:
                found[name] = MISSING if op.needs(name) else torch.zeros_like(leaf)
            else:
                found[name] = gradient.to_dense()
        return found

    def overwritten(self) -> tuple[str, ...]:
        originals = self.op.operands | self.op.upstream
        unwritten = [name for name in originals if name not in self.op.written]
        return tuple(name for name in unwritten if not same_bits(originals[name], self.tensors[name]))


def _snapshot(tensors: Tensors) -> Tensors:
    """Backward, a CUDA graph, or a target that keeps its buffers may write over the originals."""
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


@contextmanager
def _between_other_calls(function: Callable[..., Any], op: Op) -> Iterator[Callable[[], None]]:
    """As for the middle layer of three. Yields what to do between its forward and its backward."""
    before, after = Step(function, op, disturbing=True), Step(function, op, disturbing=True)

    def run_next_layer() -> None:
        after.forward()
        after.backward()

    before.forward()
    yield run_next_layer
    before.backward()


def _run(function: Callable[..., Any], op: Op, call: Call, hold_stream: Callable[[], None]) -> None:
    sequence, inference_mode = op.case.usage.sequence, op.case.usage.inference_mode
    if inference_mode:
        # A buffer that the target first made in that mode would break its later training calls.
        Step(function, op).forward()
    hold_stream()
    step = Step(function, op, disturbing=sequence == UPDATED)
    if sequence == UPDATED:
        step.forward()
        step.backward()
        step.update_in_place()
    if sequence == AFTER_INFERENCE:
        step.infer_with_the_same_parameters()
    if sequence == IN_A_MODEL:
        step.take_a_first_step()
        call.launches.names.clear()  # or its backward would count as part of the next forward
    alone = nullcontext(lambda: None)
    with _between_other_calls(function, op) if sequence == OVERLAPPING else alone as run_next_layer:
        step.forward(inference_mode)
        run_next_layer()
        call.results, call.extras = _snapshot(step.outputs), _snapshot(step.extras)
        call.launches.begin_backward()
        hold_stream()
        gradients = step.backward()
    call.results |= _snapshot(
        {name: each for name, each in gradients.items() if isinstance(each, torch.Tensor)}
    )
    call.absent = {name: each for name, each in gradients.items() if isinstance(each, Comparison)}
    call.overwritten = step.overwritten()


def call_once(
    function: Callable[..., Any], op: Op, content: str | torch.Tensor, record: bool = False
) -> Call:
    call = Call()
    _ = op.operands, op.upstream  # made before the poison and the side stream are in force
    torch.compiler.cudagraph_mark_step_begin()
    with ExitStack() as stack:
        if record:
            call.launches = stack.enter_context(recording())
        stack.enter_context(memory.holding(content, op.device))
        stack.enter_context(torch.set_grad_enabled(op.case.with_gradients))
        hold_stream = (
            stack.enter_context(streams.on_side_stream()) if op.case.usage.side_stream else lambda: None
        )
        try:
            _run(function, op, call, hold_stream)
        except Malformed as error:
            call.absent = {op.case.output: Comparison("wrong", error.args[0], reason=error.reason)}
        except Exception as error:  # a row, so that the compiler's evidence is kept
            call.results, call.absent = {}, {op.case.output: failure(error)}
    return call
