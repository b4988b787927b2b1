"""The one runner: a step, and the sequences of steps that a case can ask for.

The worker runs these, and a reproducer carries the source of those that it needs. In a sequence, `new` makes
a step, `inputs` gives fresh copies of the case's tensors, and `others` gives the same with other values.
"""

from collections.abc import Callable
from typing import Any, Self

import torch

from normlab.core import cases
from normlab.subjects.op import Tensors
from normlab.subjects.operands import as_in_a_model

New = Callable[..., Any]
Source = Callable[[], Tensors]


class Step:
    """One forward and its backward. `gradients` names what each input gets, and `upstream` each output."""

    def __init__(
        self, call: Any, gradients: Any, upstream: Any, parameters: Any, tensors: Tensors, sharing: Any = None
    ) -> None:
        self.call, self.gradients, self.upstream, self.parameters = call, gradients, upstream, parameters
        self.tensors, self.leaves = as_in_a_model(tensors, list(gradients), parameters)
        self.results = {}  # type: dict[str, Any]
        if sharing:
            self.tensors |= {name: sharing.tensors[name] for name in parameters}
            self.leaves |= {name: sharing.leaves[name] for name in parameters if name in gradients}

    def forward(self) -> Self:
        self.outputs = self.call(self.tensors)
        return self

    def backward(self, is_last: bool = True) -> Self:
        self.results = {name: each.detach().clone() for name, each in self.outputs.items()} | self.results
        sources = [name for name in self.upstream if self.outputs[name].requires_grad]
        if sources and self.leaves:
            outputs = [self.outputs[name] for name in sources]
            given = [self.tensors[self.upstream[name]] for name in sources]
            given = given if is_last else [each / 2 for each in given]
            torch.autograd.backward(outputs, given, retain_graph=not is_last)  # checkpointing refuses grad()
            for name, leaf in self.leaves.items():
                self.results[self.gradients[name]], leaf.grad = leaf.grad, None
        return self


def alone(new: New, inputs: Source, others: Source) -> Any:
    return new(inputs()).forward().backward()


def overlapping(new: New, inputs: Source, others: Source) -> Any:
    """The middle one of three layers."""
    steps = [new(each()).forward() for each in (others, inputs, others)]
    return [step.backward() for step in reversed(steps)][1]


def second_backward(new: New, inputs: Source, others: Source) -> Any:
    return new(inputs()).forward().backward(is_last=False).backward()


def second_step(new: New, inputs: Source, others: Source) -> Any:
    """Whatever the first does to the parameters stays, as in training."""
    step = new(inputs())
    new(inputs(), step).forward().backward()
    return step.forward().backward()


def updated(new: New, inputs: Source, others: Source, is_fused: bool = True) -> Any:
    """The same tensors take new values. A fused optimiser leaves a parameter's version counter as it was."""
    tensors = others()
    first = new(tensors).forward().backward()
    for name, values in inputs().items():
        tensors[name].untyped_storage().copy_(values.untyped_storage())
        if not (is_fused and name in first.parameters and name in first.gradients):
            torch.autograd.graph.increment_version(tensors[name])
    tensors = {name: each.detach() if each.grad_fn else each for name, each in tensors.items()}
    return new(tensors, first).forward().backward()


def after_inference(new: New, inputs: Source, others: Source) -> Any:
    """As validation comes before a training step, or as in reentrant checkpointing."""
    step, originals = new(inputs()), inputs()
    with torch.no_grad():
        new(inputs(), step).forward()
    for name in step.parameters:  # to write over them is another fault
        step.tensors[name].untyped_storage().copy_(originals[name].untyped_storage())
    return step.forward().backward()


def in_inference_mode(new: New, inputs: Source, others: Source) -> Any:
    """A buffer that the target first made in that mode would break its later training calls."""
    new(inputs()).forward()
    step = new(inputs())
    with torch.inference_mode():
        step.forward()
    return step.backward()


def on_a_side_stream(new: New, inputs: Source, others: Source) -> Any:
    """It lags by about 0.1 s, so work that goes to another stream comes too early."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        step = new(inputs()).forward()
        torch.cuda._sleep(200_000_000)
        step.backward()
    torch.cuda.synchronize()
    return step


_SEQUENCES: dict[str | None, Callable[..., Any]] = {
    cases.OVERLAPPING: overlapping,
    cases.SECOND_BACKWARD: second_backward,
    cases.IN_A_MODEL: second_step,
    cases.UPDATED: updated,
    cases.AFTER_INFERENCE: after_inference,
}


def sequence_for(usage: cases.Usage) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function, and its keywords. A module in eval mode gets new weights by loading them."""
    if usage.sequence in _SEQUENCES:
        is_loaded = usage.sequence == cases.UPDATED and usage.eval_mode
        return _SEQUENCES[usage.sequence], {"is_fused": False} if is_loaded else {}
    return on_a_side_stream if usage.side_stream else in_inference_mode if usage.inference_mode else alone, {}
