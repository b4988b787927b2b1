"""What a packed object calls as the worker unpacks it."""

import builtins
import functools
import importlib
import itertools
import linecache
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from normlab.core.errors import UsageError

_numbers = itertools.count()


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def same(value: Any) -> Any:
    return value


def resolve(module: str, path: str, *made_first: Any) -> Any:
    return functools.reduce(getattr, filter(None, path.split(".")), importlib.import_module(module))


def provide_op(name: str, modules: list[str]) -> None:
    """torch.library.Library refuses to define an op twice."""
    import torch

    space, _, op = name.partition("::")
    if not hasattr(getattr(torch.ops, space), op):
        for module in modules:
            importlib.import_module(module)


def namespace(name: str, attributes: dict[str, Any]) -> ModuleType:
    """Dynamo finds a function's globals by their __name__, so each copy needs a name of its own."""
    module = ModuleType(f"normlab_live_{next(_numbers)}_{name.replace('.', '_')}")
    vars(module).update(attributes, __builtins__=vars(builtins))
    sys.modules[module.__name__] = module
    return module


def with_source(code: CodeType, text: str) -> CodeType:
    linecache.cache[code.co_filename] = len(text), None, text.splitlines(keepends=True), code.co_filename
    return code


def complete(value: Any, calls: Any) -> None:
    """Unpacking the calls has made them."""


def cell() -> CellType:
    return CellType()


def fill_class(empty: type, state: tuple[Callable[..., Any], Any, ModuleType | None]) -> None:
    fill, attributes, home = state
    fill(empty, attributes)
    if home:  # Dynamo looks a class up there
        vars(home).setdefault(empty.__name__, empty)


def fill_module(empty: Any, state: dict[str, Any]) -> None:
    vars(empty).update(state)


def fill_cell(empty: CellType, content: tuple[Any]) -> None:
    (empty.cell_contents,) = content


def function(code: CodeType, module: ModuleType, closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(code, vars(module), closure=closure)


def fill_function(empty: FunctionType, state: tuple[dict[str, Any], dict[str, Any], Any]) -> None:
    attributes, used_globals, _ = state
    empty.__globals__.update(used_globals)
    for name, value in attributes.items():
        setattr(empty, name, value)


def storage(file: str, device: str) -> Any:
    import numpy
    import torch

    # The copy is aligned as torch aligns its own memory, which kernels are specialised on.
    return torch.from_numpy(numpy.fromfile(file, numpy.uint8)).to(device, copy=True).untyped_storage()


def blank_storage(size: int, device: str) -> Any:
    import torch

    return torch.UntypedStorage(size, device=device)


def filled(blank: Any, content: Any) -> Any:
    return blank.copy_(content)


def placed(values: Any, storage: Any, layout: tuple[Any, ...]) -> Any:
    values.data = values.new_empty(0).set_(storage, *layout).copy_(values.detach())
    return values


class LeftBehind:
    """Stands for something in a module that could not be copied, and that may well never be used."""

    def __init__(self, refusal: str) -> None:
        self._refusal = refusal

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError(self._refusal)

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self._refuse()

    __call__ = __bool__ = __iter__ = __next__ = __getitem__ = __enter__ = _refuse
