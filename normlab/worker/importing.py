"""Lets one process hold several packages of one name, and reports each file that it runs."""

import functools
import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from normlab.core.cache import cache_folder
from normlab.core.sources import ALWAYS_INSTALLED, OWN_KERNELS, is_library_file, state_of
from normlab.worker.jobs import Loaded

Modules = dict[str, ModuleType]

listeners: list[Callable[[Loaded], None]] = []
# A home tells apart the packages of one name: a folder, or "" for the one that is installed.
_homes_in_use: dict[str, str] = {}
_set_aside: dict[tuple[str, str], Modules] = {}
_cached_code = SourceFileLoader.get_code


@contextmanager
def without_collecting() -> Iterator[None]:
    """Searching a library's objects for garbage takes up to a quarter of its import time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def is_shared(package: str) -> bool:
    return package in (*ALWAYS_INSTALLED, *OWN_KERNELS, "__main__") or package in sys.stdlib_module_names


def take_modules(package: str) -> Modules:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}


def use(homes: Mapping[str, str]) -> None:
    """Swaps packages within one process, which saves importing torch again for each."""
    for package, home in homes.items():
        previous = _homes_in_use.get(package, "")
        if previous != home:
            _set_aside[package, previous] = take_modules(package)
            sys.modules.update(_set_aside.pop((package, home), {}))
            _homes_in_use[package] = home


def use_only(homes: Mapping[str, str]) -> None:
    use(dict.fromkeys(_homes_in_use, "") | dict(homes))


def in_use() -> dict[str, str]:
    return {package: home for package, home in _homes_in_use.items() if home}


class _BringingBack(Loader):
    def __init__(self, modules: Modules) -> None:
        self._modules = modules

    def exec_module(self, module: ModuleType) -> None:
        sys.modules.update(self._modules)


class _NotingHomes:
    """An import finder. A package of the user's that another target has run is shared, not run again."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if path is not None or is_shared(name) or _homes_in_use.get(name, "").startswith("release"):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, None) for finder in later)), None)
        place = spec and next(iter(spec.submodule_search_locations or [spec.origin or ""]), "")
        if not place or not place.startswith("/") or is_library_file(place):
            return spec
        _homes_in_use[name] = home = str(Path(place).parent)
        known = _set_aside.get((name, home))
        return ModuleSpec(name, _BringingBack(known)) if known else spec


def forget(package: str) -> None:
    """So that its next import runs it again. An extension cannot be."""
    members = [each for name, each in list(sys.modules.items()) if name.partition(".")[0] == package]
    has_extension = any(str(vars(member).get("__file__")).endswith(".so") for member in members)
    if package not in (*ALWAYS_INSTALLED, "triton_layernorm") and not has_extension:
        take_modules(package)
        _set_aside.pop((package, _homes_in_use.get(package, "")), None)


def _report(file: str) -> None:
    for listener in listeners:
        listener(Loaded(file, state_of(file)))


def current_code(file: Path) -> CodeType:
    """Cached bytecode would mask an edit made within the same second."""
    _report(str(file))
    return compile(file.read_bytes(), file, "exec", dont_inherit=True)


@functools.cache
def _releases_folder() -> str:
    return f"{cache_folder('liger')}/"


def _get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    package = name.partition(".")[0]
    if (is_shared(package) and package not in OWN_KERNELS) or loader.path.startswith(_releases_folder()):
        return _cached_code(loader, name)
    if not is_library_file(loader.path):
        return current_code(Path(loader.path))
    _report(loader.path)
    return _cached_code(loader, name)


def watch_imports() -> None:
    if SourceFileLoader.get_code is not _get_code:
        SourceFileLoader.get_code = _get_code  # type: ignore[method-assign,assignment]
        sys.meta_path.insert(0, _NotingHomes())
