"""Everything that a callable can reach and change. Reproducer scripts carry this source."""

import functools
import gc
import inspect
import random
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from normlab.judging.tensors import same_bits


def is_from_a_library(file: str | None) -> bool:
    return "-packages/" in str(file) or str(file).startswith(random.__file__.removesuffix("random.py"))


def may_hold_state(value: Any) -> bool:
    """An object of the user's, or of a library that works with tensors. The compiler keeps its own."""
    kind = type(value)
    homes = [getattr(sys.modules.get(each.__module__), "__dict__", {}) for each in kind.__mro__]
    if isinstance(value, torch.nn.Module) or kind.__name__ in ("Namespace", "SimpleNamespace", "UserDict"):
        return True
    if kind.__module__.startswith(("builtins", "torch._", "torch.utils", "torch.fx", "triton")):
        return False
    is_own = (
        not is_from_a_library(homes[0].get("__file__")) and kind.__module__ not in sys.stdlib_module_names
    )
    return not isinstance(value, type | torch.Tensor) and (
        is_own or any({"torch", "nn", "Tensor"} & each.keys() for each in homes)
    )


def names_used_by(code: types.CodeType) -> list[str]:
    inner = [name for each in code.co_consts if inspect.iscode(each) for name in names_used_by(each)]
    return [*code.co_names, *inner]


def members_of(value: Any) -> list[tuple[Any, Any]]:
    """Each with its name. An empty name stands for the value itself."""
    if isinstance(value, functools.partial):
        return [("", value.func), *enumerate(value.args), *value.keywords.items()]
    if isinstance(value, types.MethodType):
        return [("", value.__self__), ("", value.__func__)]
    if isinstance(value, types.FunctionType):
        code, scope = value.__code__, value.__globals__
        names = [] if is_from_a_library(code.co_filename) else names_used_by(code)
        found = [("", value.__defaults__)]  # type: list[tuple[Any, Any]]
        found += zip(code.co_freevars, value.__closure__ or (), strict=True)
        found += [(name, scope[name]) for name in names if name in scope]
        own = [each for _, each in found if inspect.ismodule(each)]
        own = [each for each in own if not is_from_a_library(vars(each).get("__file__", "-packages/"))]
        return found + [(name, vars(each)[name]) for each in own for name in names if name in vars(each)]
    if isinstance(value, types.CellType):
        return [("", value.cell_contents)] if value != types.CellType() else []
    if isinstance(value, dict):
        return [(key if isinstance(key, str) else at, each) for at, (key, each) in enumerate(value.items())]
    if isinstance(value, list | tuple | deque):
        return list(enumerate(value)) if len(value) < 2**14 else []
    if isinstance(value, type):
        homes = [
            (each, getattr(sys.modules.get(each.__module__), "__file__", None)) for each in value.__mro__[:-1]
        ]
        own_classes = [
            each for each, file in homes if not is_from_a_library(file) and each.__module__ != "builtins"
        ]
        return [member for each in own_classes for member in vars(each).items()]
    if isinstance(value, set | frozenset | staticmethod | classmethod | property) or hasattr(
        type(value), "cache_info"
    ):
        return [("", each) for each in gc.get_referents(value)]
    if not may_hold_state(value):
        return []
    return [("", getattr(value, "__dict__", None)), *(("", each) for each in gc.get_referents(value))]


def reached_by(function: Any) -> list[tuple[str, Any]]:
    """The nearest first, each under the path that led to it."""
    found, seen = [("", function)], {id(function)}
    for path, value in found:  # it grows meanwhile
        for name, member in members_of(value):
            if id(member) not in seen and type(member) not in (str, int, float, bool, type(None)):
                seen.add(id(member))
                found.append((f"{path}.{name}".strip("."), member))
    return found


def modules_among(reached: list[tuple[str, Any]]) -> dict[str, torch.nn.Module]:
    """As `named_modules` gives them. Where there are several models, a path starts with the model's name."""
    every = [
        (path, getattr(each, "_orig_mod", each))
        for path, each in reached
        if isinstance(each, torch.nn.Module)
    ]
    every = list({id(each): (path, each) for path, each in reversed(every)}.values())[::-1]
    inner = {id(child) for _, each in every for child in each.children()}
    inner |= {id(getattr(child, "_orig_mod", child)) for _, each in every for child in each.children()}
    roots = [(path, each) for path, each in every if not path or id(each) not in inner]
    modules = {}  # type: dict[str, Any]
    memo = set()  # type: set[Any]
    for path, root in roots:
        modules |= root.named_modules(memo, prefix=path if len(roots) > 1 else "")
    return modules


def undoing(value: Any) -> Callable[[], Any] | None:
    """A function that puts a container, a variable or a random generator back as it is now."""
    if isinstance(value, dict | list | set | deque):
        before = list(value.items()) if isinstance(value, dict) else list(value)
        refill = getattr(value, "update", None) or value.extend  # type: ignore[union-attr]

        def ids(items: Any) -> list[int]:
            return [id(each) for item in items for each in (item if isinstance(value, dict) else [item])]

        def undo() -> None:
            if ids(value.items() if isinstance(value, dict) else value) != ids(before):
                value.clear()
                refill(dict(before) if isinstance(value, dict) else before)

        return undo
    if isinstance(value, types.CellType) and value != types.CellType():
        return functools.partial(setattr, value, "cell_contents", value.cell_contents)
    if isinstance(value, types.FunctionType) and not is_from_a_library(value.__code__.co_filename):
        scope = value.__globals__
        used = {name: scope[name] for name in names_used_by(value.__code__) if name in scope}
        return functools.partial(scope.update, used)
    if isinstance(value, torch.Generator | np.random.RandomState):
        return functools.partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return functools.partial(value.setstate, value.getstate()) if type(value) is random.Random else None


class Holdings:
    """A callable's modules and tensors, and the way back to their present state."""

    def __init__(self, function: Any) -> None:
        reached = reached_by(function)
        self.modules = modules_among(reached)
        self._undos = [undo for _, each in reached if (undo := undoing(each))]
        named = [*self.owned(), *reached]
        plain = [
            (name, each)
            for name, each in named
            if isinstance(each, torch.Tensor)
            and each.layout == torch.strided
            and each.is_leaf
            and not each.is_meta
        ]
        self.tensors = dict(list({id(each): (name, each) for name, each in reversed(plain)}.values())[::-1])
        self.values = {name: each.detach().clone() for name, each in self.tensors.items()}
        self._memory = {name: (each.data, each.grad) for name, each in self.tensors.items()}

    def owned(self) -> list[tuple[str, Any]]:
        """What the modules hold at this moment: parameters, buffers and other attributes."""
        return [
            (f"{path}.{name}".lstrip("."), each)
            for path, module in self.modules.items()
            for name, each in (module._parameters | module._buffers | vars(module)).items()
        ]

    def reset(self, with_gradients: bool = False) -> None:
        """The tensors keep their identity and their memory, which an optimiser or a CUDA graph relies on."""
        for undo in self._undos:
            undo()
        for name, tensor in self.tensors.items():
            memory, gradient = self._memory[name]
            if not same_bits(memory, self.values[name]):
                memory.copy_(self.values[name])
            tensor.grad = None
            if tensor.data_ptr() != memory.data_ptr() or tensor.shape != memory.shape:
                tensor.data = memory
            tensor.grad = gradient if with_gradients else None
