"""What an audit runs: a model or one of its modules, with its inputs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parameter import is_lazy

from normlab.core.cases import NO_DROPOUT, PLAIN_ATTENTION
from normlab.judging.precision import autocasting, computing_in
from normlab.judging.tensors import dtype_name, same_bits
from normlab.subjects.callables import signature_of
from normlab.subjects.example.arguments import positional_names
from normlab.subjects.model.stepping import (
    as_activations,
    copied,
    find_tensors,
    restoring,
    run_backward,
    zero_dropout,
)
from normlab.subjects.op import Arguments, Tensors

Change = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class StepResults:
    outputs: Tensors
    state: Tensors  # arguments and buffers, after the forward
    gradients: Tensors
    overwritten: tuple[str, ...]  # the weights that the step changed, and the state that its backward changed


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in ("_parameters", "_buffers")}


@dataclass
class Unit:
    function: Callable[..., Any]
    arguments: Arguments
    modules: dict[str, nn.Module]  # by path
    device: str
    seed: int
    autocast: torch.dtype | None = None
    with_gradients: bool = True
    free_tensors: Tensors = field(default_factory=dict)  # the parameters that a plain function closes over
    coarsest_dtype: torch.dtype = torch.float32  # that it computes in
    steadied: str | None = None

    def _owned(self, named: Callable[[nn.Module], Iterator[tuple[str, Any]]]) -> Tensors:
        """A tied tensor is there once, under its first path."""
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for path, module in self.modules.items():
            for name, tensor in named(module):
                found.setdefault(id(tensor), (f"{path}.{name}".lstrip("."), tensor))
        return dict(found.values())

    @cached_property
    def parameters(self) -> Tensors:
        return self._owned(lambda module: module.named_parameters(recurse=False)) | self.free_tensors

    @property
    def buffers(self) -> Tensors:
        return self._owned(lambda module: module.named_buffers(recurse=False))

    @cached_property
    def _untouched(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Each weight with a copy of it. A tensor that a module merely holds counts as one."""
        held = self._owned(lambda module: iter(find_tensors(_plain_attributes(module), depth=2).items()))
        weights = (held | self.parameters).items()
        return {name: (each, each.detach().clone()) for name, each in weights if not is_lazy(each)}

    @contextmanager
    def _keeping_weights(self) -> Iterator[list[str]]:
        """Afterwards the list names those that the block changed, and they are as they were before it."""
        untouched, changed = self._untouched, list[str]()
        try:
            yield changed
        finally:
            for name, (tensor, copy) in untouched.items():
                if tensor.shape == copy.shape and not same_bits(tensor, copy):
                    changed.append(name)
                    tensor.data.copy_(copy)

    def named_arguments(self, arguments: Arguments) -> Tensors:
        args, kwargs = arguments
        names = positional_names(signature_of(self.function), len(args))
        return find_tensors({"input": dict(zip(names, args, strict=True)) | kwargs})

    @contextmanager
    def _changed(self, tensors: list[torch.Tensor], change: Change) -> Iterator[None]:
        originals = [(tensor, tensor.data) for tensor in tensors if dtype_name(tensor.dtype)]
        try:
            for tensor, values in originals:
                tensor.data = change(values)
            yield
        finally:
            for tensor, values in originals:
                tensor.data = values

    def step(
        self,
        function: Callable[..., Any] | None = None,
        wide: torch.dtype | None = None,
        nudge: Change | None = None,
        backward: bool = True,
        between_passes: Callable[[], None] = lambda: None,
    ) -> StepResults:
        """`wide` computes everything in that dtype. `nudge` moves the parameters, or else the arguments."""
        modules, parameters = list(self.modules.values()), list(self.parameters.values())

        def converted(tensor: torch.Tensor) -> torch.Tensor:
            if not dtype_name(tensor.dtype):
                return tensor
            return tensor.to(wide) if wide else nudge(tensor) if nudge and not parameters else tensor

        with ExitStack() as stack:
            changed = stack.enter_context(self._keeping_weights())
            stack.enter_context(restoring(modules))
            if self.steadied == NO_DROPOUT:
                zero_dropout(modules)
            elif self.steadied == PLAIN_ATTENTION:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if wide:
                stack.enter_context(self._changed([*parameters, *self.buffers.values()], converted))
            elif nudge:
                stack.enter_context(self._changed(parameters, nudge))
            stack.enter_context(torch.set_grad_enabled(self.with_gradients))
            leaves = copied(self.arguments, modules, converted)
            args, kwargs = arguments = as_activations(leaves, modules)
            if wide:
                stack.enter_context(computing_in(wide))
            torch.manual_seed(self.seed)
            with autocasting(self.device, self.autocast) if self.autocast and not wide else ExitStack():
                result = (self.function if function is None else function)(*args, **kwargs)
            outputs, state = (
                {name: tensor.detach().clone() for name, tensor in tensors.items()}
                for tensors in (find_tensors(result), self.named_arguments(arguments) | self.buffers)
            )
            between_passes()
            inputs = self.parameters | self.named_arguments(leaves)
            trainable = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
            gradients = run_backward(result, trainable, self.coarsest_dtype) if backward else {}
            # A gradient that was written over a weight would be lost when that is put back.
            weights = {each.untyped_storage().data_ptr() for each, _ in self._untouched.values()}
            gradients |= {
                name: each.clone()
                for name, each in gradients.items()
                if each.untyped_storage().data_ptr() in weights
            }
            now = {} if wide else self.named_arguments(arguments) | self.buffers
            changed += [name for name in state if name in now and not same_bits(now[name], state[name])]
        return StepResults(outputs, state, gradients, tuple(changed))
