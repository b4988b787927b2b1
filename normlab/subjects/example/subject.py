"""A target, its reference and its examples, checked against each other."""

import inspect
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from normlab.core import blame
from normlab.core.cases import Case, Recipe
from normlab.core.errors import UsageError
from normlab.core.finding import listed
from normlab.judging.tensors import as_numbers, dtype_name
from normlab.params.surroundings import users_defaults
from normlab.subjects.callables import as_function, refuse_uncallable, signature_of
from normlab.subjects.errors import error_text, raise_if_host
from normlab.subjects.example.arguments import (
    Example,
    checked_examples,
    main_shape,
    main_tensor,
    refuse_misfit,
)
from normlab.subjects.example.results import result_parts
from normlab.subjects.example.state import Substituting, holding, state_of
from normlab.subjects.example.variations import Variations, is_variable_number
from normlab.subjects.op import Arguments, Tensors
from normlab.subjects.operands import copies


def _instance(value: Any, role: str) -> Any:
    """A module class stands for a module made with no arguments."""
    refuse_uncallable(value, role)
    if not (inspect.isclass(value) and issubclass(value, nn.Module)):
        return value
    try:
        inspect.signature(value).bind()
    except TypeError:
        raise UsageError(
            f"the {role} is a module class that needs arguments; name a module made from it"
        ) from None
    torch.manual_seed(0)
    return value()


def _counterparts(reference: Tensors, target: Tensors, operands: dict[str, str]) -> dict[str, str]:
    """For each of the reference's tensors, the target's: by path, or else by a unique shape."""
    paths = {path: operands[path] for path in reference if path in target}
    for path, tensor in reference.items():
        free = {operands[own] for own in target if target[own].shape == tensor.shape} - set(paths.values())
        rivals = [own for own in reference if own not in paths and reference[own].shape == tensor.shape]
        if path not in paths and len(free) == len(rivals) == 1:
            paths[path] = free.pop()
    lost = [
        path for path, tensor in reference.items() if path not in paths and isinstance(tensor, nn.Parameter)
    ]
    if lost and target:
        raise UsageError(
            f"the reference's {listed(lost, 4)} can't be matched with the target's {listed(target, 4)}; give "
            "their parameters the same names"
        )
    return paths


def _shared_floats(signatures: list[inspect.Signature | None], call: Arguments) -> dict[str, float]:
    """The float arguments that the call leaves out, and for which the two have the same default."""

    def floats(signature: inspect.Signature | None) -> dict[str, float]:
        given = refuse_misfit(signature, call, "target")
        return {
            name: each.default
            for name, each in (signature.parameters.items() if signature else ())
            if is_variable_number(each.default) and name not in given and each.kind != each.POSITIONAL_ONLY
        }

    first, second = map(floats, signatures)
    return {name: value for name, value in first.items() if second.get(name) == value}


class Subject:
    def __init__(self, target: Any, reference: Any, example: Any, seed: int, device: str) -> None:
        self.target, self.reference = _instance(target, "target"), _instance(reference, "reference")
        self.is_instantiated = self.target is not target
        torch.manual_seed(seed)
        try:
            with blame.running("example"):
                calls = checked_examples(example, device)
        except UsageError:
            raise
        except Exception as error:
            raise_if_host(error)
            raise UsageError(f"the example raised {error_text(error)}") from None
        signature = signature_of(self.reference)
        for call in calls:
            refuse_misfit(signature, call, "reference")
            refuse_misfit(signature_of(self.target), call, "target")
        signature = signature or signature_of(self.target)
        self.examples = [Example.read(call, signature) for call in calls]
        self._device = device

        by_path = state_of(self.target)
        taken = {name for each in self.examples for name in each.tensors}
        first_paths = {
            id(tensor): path for path, tensor in reversed(by_path.items())
        }  # a tied weight has two
        names = {key: f"self.{path}" if path in taken else path for key, path in first_paths.items()}
        self.target_paths = {path: names[id(tensor)] for path, tensor in by_path.items()}
        self.state = {self.target_paths[path]: tensor for path, tensor in by_path.items()}
        self.reference_paths = _counterparts(state_of(self.reference), by_path, self.target_paths)
        if not all(each.tensors or self.state for each in self.examples):
            raise UsageError("the example holds no tensor")
        self._variations = [
            Variations(
                given=each,
                state=self.state,
                defaults=_shared_floats([signature, signature_of(self.target)], calls[item]),
                source=example,
                item=item,
                call=self._plain_results,
                signature=signature,
                seed=seed,
                device=device,
            )
            for item, each in enumerate(self.examples)
        ]

    def call_reference(self, example: Example, tensors: Tensors) -> dict[str, Any]:
        reads_module = self.state and not self.reference_paths
        with holding(self.reference, self.reference_paths, tensors), users_defaults():
            args, kwargs = example.arguments(tensors)
            with Substituting(self.state, tensors) if reads_module else nullcontext():
                return result_parts(as_function(self.reference)(*args, **kwargs))

    def _plain_results(self, example: Example) -> list[torch.Tensor]:
        """With the arguments that it writes, but for those that were not all numbers before."""
        given = example.tensors | self.state | example.state
        is_portable = all(tensor.device.type == "cpu" for tensor in given.values())
        tensors = copies(given, device=self._device if is_portable else None)
        versions = {name: tensor._version for name, tensor in tensors.items()}
        with sdpa_kernel(SDPBackend.MATH):  # the fused ones do not check all their sizes
            parts = self.call_reference(example, tensors)
        written = [
            tensor
            for name, tensor in tensors.items()
            if tensor._version != versions[name] and as_numbers(given[name]).isfinite().all()
        ]
        return [part for part in parts.values() if isinstance(part, torch.Tensor)] + written

    def variations(self, case: Case) -> Variations:
        return self._variations[(case.input.item or 1) - 1]

    def cases(self, case: Case) -> list[Case]:
        """One for each example, with the shape and dtype of its largest tensors."""
        cases = []
        for item, example in enumerate(self.examples, 1):
            main = main_tensor(example.tensors, self.state)
            dtype = dtype_name(main.dtype) if main is not None else "other"
            recipe = Recipe(item=item if len(self.examples) > 1 else None)
            cases.append(case.but(shape=main_shape(example.tensors or self.state), dtype=dtype, input=recipe))
        return cases
