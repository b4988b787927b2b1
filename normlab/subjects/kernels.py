"""Finds the Triton kernels that a target's code names, and the line at which one fails to build."""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import CellType, CodeType, ModuleType
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from triton.runtime.jit import JITFunction, KernelInterface

_LIBRARIES = ("torch", "triton", "normlab", "numpy", *sys.stdlib_module_names)
_ENTRIES = {"forward", "backward", "__call__"}


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _is_a_librarys(name: object) -> bool:
    return str(name).partition(".")[0] in _LIBRARIES


def _reached(value: Any, names: set[str]) -> Iterator[Any]:
    """What `value` leads to. Of a module or an object, only the members with these names count."""
    if inspect.isfunction(value):
        variables = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
        yield from filter(callable, variables) if _is_a_librarys(value.__module__) else variables
        if not _is_a_librarys(value.__globals__.get("__name__")):
            own = _names_in(value.__code__)
            names |= own
            yield from (value.__globals__[name] for name in own if name in value.__globals__)
            yield from (sys.modules[name] for name in own if name in sys.modules)  # an import inside it
            yield from (op for name, op in OPDEFS.items() if set(name.split("::")) <= own)
    elif isinstance(value, CustomOpDef):
        yield from (value._init_fn, *value._backend_fns.values())
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif inspect.ismethod(value) or isinstance(value, staticmethod | classmethod):
        yield from (value.__func__, getattr(value, "__self__", None))
    elif isinstance(value, dict | list | tuple):
        yield from filter(callable, value.values() if isinstance(value, dict) else value)
    elif isinstance(value, ModuleType):
        yield from () if _is_a_librarys(value.__name__) else (vars(value).get(name) for name in list(names))
    elif callable(value):
        kinds = (value if inspect.isclass(value) else type(value)).__mro__
        for owner in (value, *(kind for kind in kinds if not _is_a_librarys(kind.__module__))):
            yield from (getattr(owner, "__dict__", {}).get(name) for name in list(names))
        yield from value.children() if isinstance(value, torch.nn.Module) else ()


def kernels_behind(target: Any) -> tuple[str, ...]:
    names, kernels = set(_ENTRIES), dict[str, None]()
    known_names = 0
    while known_names < len(names):  # a member can be named only after its owner was passed
        known_names, waiting, seen = len(names), [target], dict[int, Any]()
        while waiting:
            value = waiting.pop()
            if isinstance(value, KernelInterface):
                while not hasattr(value, "src"):  # an autotuner or heuristics
                    value = value.fn
                kernels[value.fn.__name__] = None
            elif id(value) not in seen:
                seen[id(value)] = value
                waiting += _reached(value, names)
    return tuple(kernels)


def _owner_of(source: str, kernel: Any) -> Any:
    """The kernel, or the jitted helper within its reach, that has this source."""
    waiting, visited = [kernel], set()
    while waiting:
        function = waiting.pop()
        if function.src == source:
            return function
        visited.add(id(function))
        values = list(function.fn.__globals__.values())
        values += [inner for value in values if inspect.ismodule(value) for inner in vars(value).values()]
        waiting += {id(v): v for v in values if isinstance(v, JITFunction) and id(v) not in visited}.values()
    return None


def failing_place(kernel: Any, error: Any) -> tuple[Any, int] | None:
    """The innermost function of the user's that Triton's compiler was in, and the line from its `def`."""
    found = None
    while error:
        owner = _owner_of(error.src, kernel) if hasattr(getattr(error, "node", None), "lineno") else None
        if owner is not None and not owner.fn.__module__.startswith("triton."):
            found = owner, error.node.lineno - 1
        error = error.__cause__
    return found


def line_of(function: Any, offset: int) -> tuple[str, int]:
    lines, first = inspect.getsourcelines(function.fn)
    header = next(at for at, line in enumerate(lines) if line.lstrip().startswith("def "))
    return function.fn.__code__.co_filename, first + header + offset
