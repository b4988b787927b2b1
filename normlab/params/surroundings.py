"""What a process has changed in its libraries: torch's settings, and patched functions and classes."""

import functools
import importlib
import inspect
import operator
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any, Self

from normlab.params.recipes import is_installed

LARGEST_REGISTRY = 256
# Under torch: how each is read, how it is set, and what it is at the start. A name that ends in () is called.
_DEFAULTS = (
    ("get_default_dtype()", "set_default_dtype()", "torch.float32"),
    ("get_default_device()", "set_default_device()", "cpu"),
    ("are_deterministic_algorithms_enabled()", "use_deterministic_algorithms()", "False"),
)
_SWITCHES = (
    *_DEFAULTS,
    ("get_float32_matmul_precision()", "set_float32_matmul_precision()", "highest"),
    *(
        (f"backends.{name}", f"backends.{name}", start)
        for name, start in {
            "cuda.matmul.allow_fp16_reduced_precision_reduction": "True",
            "cuda.matmul.allow_bf16_reduced_precision_reduction": "True",
            "cuda.matmul.allow_fp16_accumulation": "False",
            "cudnn.allow_tf32": "True",
            "cudnn.benchmark": "False",
            "cudnn.deterministic": "False",
            "cudnn.enabled": "True",
            "mkldnn.enabled": "True",
            "fp32_precision": "none",
            "cuda.matmul.fp32_precision": "none",
            "cudnn.conv.fp32_precision": "tf32",
        }.items()
    ),
    *(
        (f"backends.cuda.{name}_sdp_enabled()", f"backends.cuda.enable_{name}_sdp()", "True")
        for name in ("flash", "mem_efficient", "math", "cudnn")
    ),
)
_SET_BY_TORCH = ("compile_threads",)
_WRAPPERS: dict[type, str] = {
    **dict.fromkeys((staticmethod, classmethod, MethodType), "__func__"),
    functools.partial: "func",
    property: "fget",
}
_KERNELS = ("JITFunction", "Autotuner", "Heuristics")
Place = tuple[str, str]  # a module, and a path within it


@dataclass(frozen=True)
class Change:
    module: str
    path: str  # what is assigned to, or what is called if it ends in ()
    value: Any

    @property
    def is_a_patch(self) -> bool:
        is_setting = "_config" in vars(sys.modules[self.module]) or self.path.endswith("()")
        return not is_setting and (callable(self.value) or type(self.value) in _WRAPPERS)

    def statement(self, module: str, value: str) -> str:
        is_call = self.path.endswith("()")
        return f"{module}.{self.path[:-1]}{value})" if is_call else f"{module}.{self.path} = {value}"

    def apply(self) -> None:
        scope = {"module": importlib.import_module(self.module), "value": self.value}
        exec(self.statement("module", "value"), scope)


class Changes(list[Change]):
    """A type of its own, which a reproducer writes out as statements."""


def _switches(table: Any = _SWITCHES) -> Iterator[tuple[Place, Any, bool]]:
    for getter, setter, start in table:
        # A release may lack it, and torch refuses to read TF32's old switches once its new ones are in use.
        with suppress(AttributeError, RuntimeError):
            value = operator.attrgetter(getter.removesuffix("()"))(sys.modules["torch"])
            value = value() if getter.endswith("()") else value
            yield ("torch", setter), value, str(value) != start


def _settings(name: str, config: Any) -> Iterator[tuple[Place, Any, bool]]:
    for key, entry in config._config.items():
        if not entry.alias and not key.startswith("_") and key not in _SET_BY_TORCH:
            value = entry.default if config._is_default(key) else getattr(config, key)
            yield (name, key), value, value is not entry.default and value != entry.default


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]


def _home(value: Any) -> str | None:
    """The module whose code it is. A wrapper may have taken the names of what it wraps."""
    kind = type(value)
    if kind is FunctionType:
        return value.__globals__.get("__name__")
    if kind in _WRAPPERS:
        return _home(getattr(value, _WRAPPERS[kind]))
    if issubclass(kind, type):
        return value.__module__
    return _home(value.fn) if kind.__name__ in _KERNELS else kind.__module__


@functools.cache
def _source(file: str) -> str:
    return Path(file).read_text(errors="replace") if file.endswith(".py") else ""


def _is_a_patch(owner: ModuleType, name: str, value: Any, peers: set[str]) -> bool:
    """It is the user's code, or comes from one of the `peers` that its owner knows nothing of."""
    home = _home(value)
    package = _package(home)
    if home not in sys.modules or package == _package(owner.__name__) or package in sys.stdlib_module_names:
        return False
    if not is_installed(sys.modules[home]):
        return True
    if package not in peers or package in (source := _source(vars(owner).get("__file__") or "")):
        return False
    is_passed_on = getattr(value, "__name__", "") == name and not re.search(rf"(def|class) {name}\b", source)
    return not is_passed_on


def _bindings(scope: Any, owner: ModuleType, prefix: str = "") -> Iterator[tuple[str, str, Any]]:
    """The path and name of each callable of a module, of its classes, and of the registries in those."""
    for name, value in list(vars(scope).items()):
        kind = type(value)
        if not name.isidentifier():
            continue
        if issubclass(kind, dict) and not name.startswith("__") and dict.__len__(value) <= LARGEST_REGISTRY:
            for key, held in list(dict.items(value)):
                if type(key) in (str, int) and type(held) in (FunctionType, functools.partial):
                    yield f"{prefix}{name}[{key!r}]", "", held
        elif callable(value) or kind in (classmethod, property):
            yield prefix + name, name, value
            if not prefix and issubclass(kind, type) and vars(value).get("__module__") == owner.__name__:
                yield from _bindings(value, owner, f"{name}.") if value.__name__ == name else ()


def _everything() -> Iterator[tuple[Place, Any, bool]]:
    """Each setting and binding of the libraries that use torch, with whether it has been changed."""
    torch = sys.modules.get("torch")
    if not torch:
        return
    yield from _switches()
    modules = {name: each for name, each in sorted(sys.modules.copy().items()) if inspect.ismodule(each)}
    packages = {_package(name) for name, each in modules.items() if vars(each).get("torch") is torch}
    packages = (packages | {"triton"}) - {"normlab"}
    peers = packages - {"torch", "triton"}  # which patch nobody
    for name, module in modules.items():
        if isinstance(module, torch.utils._config_module.ConfigModule):
            yield from _settings(name, module)
        elif _package(name) in packages and vars(module).get("__name__") == name and is_installed(module):
            for path, own_name, value in _bindings(module, module):
                yield (name, path), value, _is_a_patch(module, own_name, value, peers)


def changes() -> Changes:
    return Changes(Change(*place, value) for place, value, is_changed in _everything() if is_changed)


def as_they_are() -> dict[Place, Any]:
    return {place: value for place, value, _ in _everything()}


def changed_since(before: dict[Place, Any]) -> Changes:
    return Changes(each for each in changes() if before.get((each.module, each.path)) != each.value)


@dataclass
class Patches:
    """Changes that are in force, with what was there before them."""

    changes: list[Change] = field(default_factory=list)
    before: dict[Place, Any] = field(default_factory=dict)

    @classmethod
    def applying(cls, changes: list[Change]) -> Self:
        for change in changes:  # an import may rely on what is about to be replaced
            importlib.import_module(change.module)
        before = as_they_are()
        for change in changes:
            change.apply()
        return cls(changes, before)

    @property
    def liftable(self) -> list[Change]:
        return [each for each in self.changes if each.is_a_patch and (each.module, each.path) in self.before]

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Settings stay as they are."""
        try:
            for each in self.liftable:
                replace(each, value=self.before[each.module, each.path]).apply()
            yield
        finally:
            for each in reversed(self.liftable):
                each.apply()


_held_back: dict[str, Any] = {}


def _reset_defaults() -> None:
    torch = sys.modules["torch"]
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)
    torch.use_deterministic_algorithms(False)


def hold_back_defaults() -> bool:
    """A worker's own arithmetic needs torch's, so the user's hold only in `users_defaults`. True if new."""
    found = {path: value for (_, path), value, is_changed in _switches(_DEFAULTS) if is_changed}
    if found:
        _held_back.update(found)
        _reset_defaults()
    return bool(found)


@contextmanager
def users_defaults() -> Iterator[None]:
    """One that is set already, as a wider dtype may be, stays."""
    unset = (
        {path: value for (_, path), value, is_set in _switches(_DEFAULTS) if not is_set} if _held_back else {}
    )
    with ExitStack() as stack:
        for path in unset.keys() & _held_back.keys():
            Change("torch", path, _held_back[path]).apply()
            stack.callback(Change("torch", path, None if "device" in path else unset[path]).apply)
        yield
