"""Pickles a live object with the user's code and values that it reaches, always to the same bytes."""

import dis
import hashlib
import importlib.util
import inspect
import io
import itertools
import marshal
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from normlab.core.errors import UsageError
from normlab.core.sources import ALWAYS_INSTALLED, is_library_file
from normlab.params import rebuilding
from normlab.params.cell_source import file_name, nested_code, source_of
from normlab.params.recipes import (
    Call,
    Named,
    installed_in,
    installed_name,
    is_installed,
    is_jitted,
    module_state,
    ops_named_in,
    recipe,
    registrations,
)

_FUNCTION_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
    "__doc__",
)
# Python, autograd and Dynamo add these to what they have been given.
ADDED_ATTRIBUTES = (
    "__slotnames__",
    "_backward_cls",
    "___",
    "_torchdynamo",
    "get_compiler_config",
    "_is_torch_compile",
)

LARGE_STORAGE = 2**26  # bytes


def global_names(code: CodeType) -> list[str]:
    steps = [step for part in nested_code(code) for step in dis.get_instructions(part)]
    return sorted({step.argval for step in steps if step.opname.endswith(("_GLOBAL", "LOAD_NAME"))})


def _imported_names(function: FunctionType) -> Iterator[str]:
    """The modules that a function imports when it is called, and what it takes from them."""
    for part in nested_code(function.__code__):
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for level, taken, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError):
                    name = importlib.util.resolve_name(
                        "." * level.argval + step.argval, function.__globals__.get("__package__")
                    )
                    yield from [name, *(f"{name}.{each}" for each in taken.argval or ())]
        if {"import_module", "__import__"} & set(part.co_names):
            yield from (constant for constant in part.co_consts if isinstance(constant, str))


def module_contents(scope: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in scope.items()
        if not name.startswith("__") or name in ("__all__", "__getattr__", "__version__")
    }


def submodules(code: CodeType, used: Iterable[Any]) -> list[ModuleType]:
    """After `import a.b` a function names only `a`, so the installed `a.b` must be imported for it."""
    words = sorted({word for part in nested_code(code) for word in part.co_names})
    packages = [value for value in used if isinstance(value, ModuleType) and is_installed(value)]
    found: list[ModuleType] = []
    for package in itertools.chain(packages, found):  # it grows meanwhile
        names = [f"{package.__name__}.{word}" for word in words]
        found += [
            sys.modules[name] for name in names if getattr(sys.modules.get(name), "__name__", "") == name
        ]
    return found


def kernel_source(kernel: Any) -> str:
    """As Triton read it when the kernel was defined, at the same lines. The file may have changed since."""
    lines, first = (
        (kernel.raw_src, kernel.starting_line_number)
        if hasattr(kernel, "raw_src")
        else inspect.getsourcelines(kernel.fn)
    )
    return "\n" * (first - 1) + "".join(lines)


class Packer(cloudpickle.Pickler):
    def __init__(self, storage_folder: Path) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream)
        self.storage_folder = storage_folder
        self.storages: dict[int, Call] = {}  # by address
        self._blanks: dict[int, Call] = {}  # likewise, for those of which only small views are needed
        self._small_views: list[Any] = []  # held, so that no other storage takes an address of theirs
        self._namespaces: dict[int, Call] = {}
        self._kernel_sources: dict[int, str] = {}
        self._whole_modules: list[ModuleType] = []
        self._may_leave_behind = False
        self._user = ""  # the function that was entered last, for a refusal to name

    def pack(self, value: Any) -> bytes:
        """A series of pickles: the value, then the contents of each module that it reaches as a whole."""
        self.dump(value)
        self._may_leave_behind = True
        for module in self._whole_modules:  # it grows meanwhile
            self.dump((module.__name__, module, module_contents(vars(module))))
        self.dump(None)
        return self._stream.getvalue()

    def packages(self) -> list[str]:
        """The user's, of which some module travels as a whole."""
        return sorted({module.__name__.partition(".")[0] for module in self._whole_modules} - {"__main__"})

    def reducer_override(self, value: Any) -> Any:
        import torch

        if isinstance(value, Call):
            return NotImplemented
        if isinstance(value, torch.UntypedStorage):
            return rebuilding.same, (self._storage(value),)
        if name := installed_name(value):
            is_plain = isinstance(value, type | FunctionType) or inspect.isbuiltin(value)
            return NotImplemented if is_plain and value.__qualname__ == name[1] else Named(*name).__reduce__()
        if self._is_a_small_view(value):
            return self._view(value).__reduce__()
        if made := recipe(value):
            if is_jitted(value):
                self._kernel_sources[id(value.fn.__code__)] = kernel_source(value)
            return *made.__reduce__(), registrations(value) or None, None, None, rebuilding.complete
        if isinstance(value, torch.nn.Module) and (state := module_state(value)):
            return object.__new__, (type(value),), state, None, None, rebuilding.fill_module
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type) and not is_installed(sys.modules.get(value.__module__)):
            return self._class(value)
        if isinstance(value, ModuleType) and not str(vars(value).get("__file__")).endswith(".so"):
            self._whole_modules.append(value)
            return rebuilding.same, (self._namespace(vars(value)),)
        if isinstance(value, CodeType):  # version 2 of the format does not depend on reference counts
            return marshal.loads, (marshal.dumps(value, 2),)
        if isinstance(value, CellType):
            with suppress(ValueError):  # it is empty
                return rebuilding.cell, (), (value.cell_contents,), None, None, rebuilding.fill_cell
            return rebuilding.cell, ()
        return self._other(value)

    def _other(self, value: Any) -> Any:
        if isinstance(value, type):
            return super().reducer_override(value)
        with suppress(Exception):
            reducer = self.dispatch_table.get(type(value))
            return reducer(value) if reducer else value.__reduce_ex__(self.proto)
        # A handle, such as a compiled extension, is made again by the module that made it.
        for name, module in list(sys.modules.items()):
            if type(module) is ModuleType and vars(module).get("__spec__") and name != "__main__":
                keys = [key for key, held in vars(module).items() if held is value]
                if keys and not self._may_leave_behind:
                    return Named(name, keys[0]).__reduce__()
        where = f", reached through {self._user}," if self._user and not self._may_leave_behind else ""
        refusal = f"an object of type {type(value).__name__}{where} cannot be copied to the worker process"
        if self._may_leave_behind:
            return rebuilding.LeftBehind, (refusal,)
        raise UsageError(refusal)

    def _is_a_small_view(self, value: Any) -> bool:
        import torch

        if type(value) not in (torch.Tensor, torch.nn.Parameter) or not recipe(value) or value.is_conj():
            return False
        storage, is_dense = value.untyped_storage(), 0 not in value.stride()
        is_small = storage.nbytes() > LARGE_STORAGE + 4 * value.numel() * value.element_size()
        return is_small and is_dense and not value.is_neg() and storage._cdata not in self.storages

    def _view(self, view: Any) -> Call:
        """Only its own elements travel. The worker puts them in their places, in memory left blank."""
        import torch

        storage = view.untyped_storage()
        blank = Call(rebuilding.blank_storage, storage.nbytes(), str(storage.device))
        values = view.detach().clone().requires_grad_(view.requires_grad)
        values = (
            torch.nn.Parameter(values, view.requires_grad) if type(view) is torch.nn.Parameter else values
        )
        self._small_views += [view, values]
        layout = view.storage_offset(), tuple(view.shape), view.stride()
        return Call(rebuilding.placed, values, self._blanks.setdefault(storage._cdata, blank), layout)

    def _storage(self, storage: Any) -> Call:
        """Files are named by their content, so an unchanged tensor is written once."""
        import torch

        if storage._cdata not in self.storages:
            content = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu().numpy()
            file = self.storage_folder / hashlib.sha256(content.data).hexdigest()
            if not file.exists():
                content.tofile(file.with_suffix(".part"))
                file.with_suffix(".part").rename(file)
            self.storages[storage._cdata] = Call(rebuilding.storage, str(file), str(storage.device))
            if blank := self._blanks.get(storage._cdata):  # a small view of it came first
                self._blanks[storage._cdata] = Call(rebuilding.filled, blank, self.storages[storage._cdata])
        return self._blanks.get(storage._cdata, self.storages[storage._cdata])

    def _namespace(self, scope: dict[str, Any]) -> Call:
        if id(scope) not in self._namespaces:
            name = scope.get("__name__") or ""
            attributes: dict[str, Any] = {
                key: scope[key] for key in ("__file__", "__package__") if key in scope
            }
            attributes |= {"__path__": list(scope["__path__"])} if "__path__" in scope else {}
            self._namespaces[id(scope)] = Call(rebuilding.namespace, name, attributes)
        return self._namespaces[id(scope)]

    def _code(self, code: CodeType) -> Call:
        """Under a file name that depends on the source alone, and that is shown without its folder."""
        text, placed = (
            (self._kernel_sources[id(code)], code)
            if id(code) in self._kernel_sources
            else source_of(code) or ("", code)
        )
        file = f"/normlab-live-{hashlib.sha256(text.encode()).hexdigest()[:24]}/{file_name(code)}"
        shift = placed.co_firstlineno - code.co_firstlineno

        def moved(part: CodeType) -> CodeType:
            constants = tuple(moved(each) if isinstance(each, CodeType) else each for each in part.co_consts)
            return part.replace(
                co_filename=file, co_consts=constants, co_firstlineno=part.co_firstlineno + shift
            )

        return Call(rebuilding.with_source, moved(code), text)

    def _function(self, function: FunctionType) -> tuple[Any, ...]:
        scope, code = function.__globals__, function.__code__
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        attributes |= {
            name: held for name, held in vars(function).items() if not name.startswith(ADDED_ATTRIBUTES)
        }
        home = sys.modules.get(scope.get("__name__", ""))
        if is_installed(home) and vars(home) is scope:  # such as the wrapper that a library's decorator makes
            state: tuple[Any, ...] = attributes, {}, None
            return (
                rebuilding.function,
                (code, home, function.__closure__),
                state,
                None,
                None,
                rebuilding.fill_function,
            )
        self._user = function.__qualname__
        names = global_names(code)
        names += list(module_contents(scope)) if {"globals", "eval"} & (set(names) - set(scope)) else []
        names += [
            word
            for text in function.__annotations__.values()
            if isinstance(text, str)
            for word in text.split(".")[:1]
        ]
        used = {name: scope[name] for name in names if name in scope and name != "__name__"}
        needs = ops_named_in(code), submodules(code, used.values()), self._imported_by(function)
        arguments = self._code(code), self._namespace(scope), function.__closure__
        return rebuilding.function, arguments, (attributes, used, needs), None, None, rebuilding.fill_function

    def _imported_by(self, function: FunctionType) -> list[ModuleType]:
        """Modules that are loaded travel as they are now. The worker reads the others from their files."""
        tops = {name.partition(".")[0] for name in _imported_names(function)}
        loaded = [
            sys.modules[name] for name in sorted(sys.modules) if name.partition(".")[0] in tops - {"__main__"}
        ]
        return [module for module in loaded if isinstance(module, ModuleType) and not is_installed(module)]

    def _class(self, cls: type) -> tuple[Any, ...]:
        make, arguments, (attributes, slots), _, _, fill = cloudpickle.cloudpickle._dynamic_class_reduce(cls)
        arguments = *arguments[:-2], None, None  # without its random identifier
        attributes = {
            name: held for name, held in attributes.items() if not name.startswith(ADDED_ATTRIBUTES)
        }
        scope = vars(sys.modules.get(cls.__module__, sys.modules["__main__"]))
        attributes |= {
            "__module__": Call(getattr, self._namespace(scope), "__name__"),
            "__qualname__": cls.__qualname__,
        }
        home = self._namespace(scope) if scope.get(cls.__name__) is cls else None
        return make, arguments, (fill, (attributes, slots), home), None, None, rebuilding.fill_class


def search_path() -> list[str]:
    """The user's folders on sys.path."""
    return [folder for folder in map(os.path.abspath, sys.path) if not is_library_file(f"{folder}/")]


def installed_elsewhere() -> dict[str, str]:
    """The folder of each loaded package that pip put outside the environment. Another may have its name."""
    tops = {
        name: each for name, each in sys.modules.copy().items() if "." not in name and inspect.ismodule(each)
    }
    folders = {name: installed_in(each) for name, each in tops.items() if name not in ALWAYS_INSTALLED}
    return {name: folder for name, folder in folders.items() if folder and not is_library_file(f"{folder}/")}
