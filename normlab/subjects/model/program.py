"""A callable with its batch, which can be run any number of times from the same state.

Reproducer scripts carry this source.
"""

import functools
import inspect
import random
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from normlab.judging.precision import autocasting
from normlab.judging.tensors import same_bits
from normlab.subjects.example.results import result_parts
from normlab.subjects.model.holdings import Holdings
from normlab.subjects.nested import copied, find_tensors
from normlab.subjects.op import Arguments, Tensors
from normlab.subjects.operands import copies, gradient_generator
from normlab.subjects.steps import Step

Change = Callable[[str, torch.Tensor], torch.Tensor]


def named_parts(result: Any) -> dict[str, Any]:
    """Under names such as loss, output[0] or cache.layers[0].keys."""
    names = {re.sub(r"\['(.*?)'\]", r".\1", path): part for path, part in result_parts(result).items()}
    return {name[1:] if name.startswith(".") else f"output{name}": part for name, part in names.items()}


def zero_dropout(module: torch.nn.Module) -> None:
    """It stays in training mode, so nothing else about its path changes."""
    for name, value in list(vars(module).items()):
        if isinstance(value, float) and "drop" in (type(module).__name__ if name == "p" else name).lower():
            setattr(module, name, 0.0)


def on_one_rank(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """DistributedDataParallel's forward, without talking to other ranks. Dynamo still splits its graphs."""
    if wrapper.device_ids:
        args, kwargs = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda each: each.to(wrapper.device), (args, kwargs)
        )
    return wrapper._run_ddp_forward(*args, **kwargs)


def resized(tensor: torch.Tensor, sizes: Any) -> torch.Tensor:
    """`sizes` holds a dimension, its size and another size for it, for each that changes."""
    for dimension, old, new in sizes:
        if tensor.ndim > dimension and tensor.shape[dimension] == old:
            kept = torch.arange(new, device=tensor.device) % old
            tensor = tensor.detach().index_select(dimension, kept).requires_grad_(tensor.requires_grad)
    return tensor


def argument_names(function: Any, count: int) -> list[str]:
    function = getattr(function, "_orig_mod", function)
    try:
        parameters = list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except ValueError:  # a C++ function
        parameters = []
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"args[{index}]" for index in range(len(names), count))][:count]


class Program:
    """A whole training step, which runs backward itself, is called three times in a row.

    `sizes` gives a new size for some dimensions of the batch.
    """

    def __init__(
        self,
        function: Any,
        arguments: Arguments,
        holdings: Holdings,
        seed: int = 0,
        backward: bool = True,
        autocast: torch.dtype | None = None,
        is_evaluated: bool = False,
        has_dropout: bool = True,
        sizes: Any = (),
    ) -> None:
        self.function, self.arguments, self.holdings, self.seed = function, arguments, holdings, seed
        self.backward, self.autocast = backward, autocast
        self.is_evaluated, self.has_dropout = is_evaluated, has_dropout
        self.excluded = {}  # type: dict[Any, Any]
        names = argument_names(function, len(arguments[0]))
        self._originals = find_tensors({"input": dict(zip(names, arguments[0], strict=True)) | arguments[1]})
        firsts = {id(each): name for name, each in reversed(self._originals.items())}
        self._originals = {name: each for name, each in self._originals.items() if name in firsts.values()}
        largest = max(self._originals.values(), key=torch.Tensor.numel, default=torch.zeros(()))
        self.sizes = [(at, largest.shape[at], size) for at, size in sizes]
        self.given = {name: resized(each, self.sizes) for name, each in self._originals.items()}
        every = holdings.tensors | self.given
        self.device = "cuda" if any(each.is_cuda for each in every.values()) else "cpu"
        self.trainable = [name for name, each in every.items() if each.requires_grad and backward]
        self.parameters = [name for name, each in holdings.tensors.items() if each.requires_grad]
        self.is_a_whole_step = False
        self.written = []  # type: list[str]
        self.upstream = {}  # type: dict[str, Any]

    def keep_out(self, paths: Any) -> None:
        """Of the compiler, as the workaround that a finding prints."""
        self.holdings.reset()
        modules = [self.holdings.modules[path] for path in paths]
        self.excluded = {module: torch.compiler.disable(module.forward) for module in modules}

    def inputs(self, change: Change | None = None) -> Tensors:
        """The model's own tensors, as they were at first, and copies of the batch's."""
        self.holdings.reset()
        for name, tensor in self.holdings.tensors.items() if change else ():
            if change and tensor.is_floating_point():
                tensor.data = change(name, tensor.data)
        given = copies(self.given) | {f"{name}.grad": each.clone() for name, each in self.upstream.items()}
        given |= {
            name: change(name, each) for name, each in given.items() if change and each.is_floating_point()
        }
        return self.holdings.tensors | given

    def _batch(self, tensors: Tensors) -> Arguments:
        shared = {id(each): each for each in self.holdings.modules.values()}
        return copied(
            self.arguments, shared | {id(each): tensors[name] for name, each in self._originals.items()}
        )

    @contextmanager
    def bound(self, tensors: Tensors) -> Iterator[Arguments]:
        for module in self.holdings.modules.values():
            if self.is_evaluated and module.training:
                module.eval()
            if not self.has_dropout:
                zero_dropout(module)
        for module, forward in self.excluded.items():
            module.forward = forward
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(self.seed % 2**32)
        with ExitStack() as stack:
            stack.enter_context(
                patch.object(torch.nn.parallel.DistributedDataParallel, "forward", on_one_rank)
            )
            if self.autocast:
                stack.enter_context(autocasting(self.device, self.autocast))
            yield self._batch(tensors)
        owned = self.holdings.owned()  # a module may have assigned a new tensor
        tensors |= {name: each for name, each in owned if name in tensors and isinstance(each, torch.Tensor)}

    @contextmanager
    def _noting_gradients(self) -> Iterator[Tensors]:
        """An optimiser may clear them before the step returns."""
        found = {}  # type: dict[str, Any]

        def note(name: str, parameter: Any) -> None:
            found[f"{name}.grad"] = parameter.grad.to_dense().detach().clone()

        with ExitStack() as hooks:
            for name in self.parameters:
                hook = torch.compiler.disable(functools.partial(note, name))
                hooks.enter_context(self.holdings.tensors[name].register_post_accumulate_grad_hook(hook))
            yield found

    def parts_of_call(self, function: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if not self.is_a_whole_step:
            return named_parts(function(*args, **kwargs))
        parts = {}  # type: dict[str, Any]
        shared = {id(each): each for each in self.holdings.modules.values()}
        for step in (1, 2, 3):
            batch = copied((args, kwargs), shared)
            with self._noting_gradients() as gradients:
                own = copied(named_parts(function(*batch[0], **batch[1])))
            parts |= {f"{name} in step {step}" if step > 1 else name: each for name, each in own.items()}
            if step == 1:  # later ones carry the roundings of each update
                tensors = self.holdings.tensors
                parts |= {
                    f"{name}.grad": torch.zeros_like(tensors[name]) for name in self.parameters
                } | gradients
        return parts

    def _call(self, function: Any, tensors: Tensors) -> dict[str, Any]:
        with self.bound(tensors) as (args, kwargs):
            parts = self.parts_of_call(function, *args, **kwargs)
        return parts | {name: tensors[name] for name in self.written}

    def roles(self) -> tuple[dict[str, str], dict[str, str], list[str]]:
        gradients = {name: f"{name}.grad" for name in self.trainable if self.upstream}
        return gradients, {name: f"{name}.grad" for name in self.upstream}, self.parameters

    def explore(self) -> dict[str, Any]:
        """One forward shows whether it is a whole step and what it writes. Gives the parts of its result."""
        self.is_a_whole_step, self.written = False, []
        gradients = {name: name for name in self.trainable}
        with torch.set_grad_enabled(self.backward), self._noting_gradients() as noted:
            step = Step(
                functools.partial(self._call, self.function), gradients, {}, self.parameters, self.inputs()
            )
            parts = step.forward().outputs
        self.is_a_whole_step = bool(noted)
        before = self.holdings.values | self.given
        judged = {name for name, _ in self.holdings.owned()} | {*self.given, *self.parameters}
        self.written = [
            name
            for name in before
            if name in judged
            and not same_bits(step.tensors[name], before[name])
            or (noted and name in self.parameters)
        ]
        return parts

    def start_backward_from(self, parts: dict[str, Any]) -> None:
        """From the loss, if there is one, and otherwise from random gradients that any dtype can hold."""
        outputs = {name: each for name, each in parts.items() if getattr(each, "requires_grad", False)}
        self.upstream = {}
        for name, output in outputs.items() if self.trainable and not self.is_a_whole_step else ():
            generator = gradient_generator(len(self.upstream), output.device)
            values = torch.randn(output.shape, generator=generator, device=output.device, dtype=torch.float32)
            if name == "loss" or "loss" not in outputs:
                values = torch.ones_like(values) if name == "loss" else values
                self.upstream[name] = values.bfloat16().half().to(output.dtype)

    def step(self, function: Any, tensors: Tensors | None = None, backward: bool = True) -> Tensors:
        """Its outputs, what it writes, and its gradients."""

        def call(tensors: Tensors) -> Tensors:
            parts = self._call(function, tensors)
            return {name: each for name, each in parts.items() if isinstance(each, torch.Tensor)}

        gradients, upstream, parameters = self.roles()
        with torch.set_grad_enabled(self.backward):
            step = Step(call, gradients, upstream if backward else {}, parameters, tensors or self.inputs())
            results = step.forward().backward().results
        return {name: each.to_dense().detach() for name, each in results.items() if each is not None}

    def step_with_hooks(self, add_hooks: Callable[[ExitStack], Any]) -> None:
        """They are added once the model has been put back, which would remove them."""
        with ExitStack() as hooks:
            pending = [add_hooks]

            def function(*args: Any, **kwargs: Any) -> Any:
                while pending:
                    pending.pop()(hooks)
                return self.function(*args, **kwargs)

            self.step(function)
