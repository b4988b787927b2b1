"""Imports a target inside the worker, or unpacks it if it was a live object."""

import functools
import importlib
import importlib.machinery
import importlib.util
import itertools
import json
import pickle
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from normlab.core.errors import UsageError, unknown
from normlab.core.sources import package_root
from normlab.core.targets import is_liger, live_folder, locate, public_name
from normlab.hooks import custom_ops
from normlab.worker import importing


@dataclass
class _Loaded:
    content: Any  # a module, or a live object
    homes: dict[str, str]  # of the user's packages that it imported
    folders: list[str]  # sys.path as it left it
    ops: dict[str, Any]  # that it defined


_loaded: dict[str, _Loaded] = {}
_numbers = itertools.count()


@functools.cache
def _usual_path() -> list[str]:
    return list(sys.path)


def _search_first(folders: list[str]) -> None:
    sys.path[:] = dict.fromkeys([*folders, *sys.path])


def use_liger(folder: str | None, fresh: bool = False) -> None:
    """From here on, `import liger_kernel` finds the release in that folder, or else the installed one."""
    importing.use({"liger_kernel": f"release in {folder}"})
    if fresh:
        importing.take_modules("liger_kernel")
    if "liger_kernel.transformers" not in sys.modules:
        sys.path.insert(0, folder or sys.path[0])
        try:
            # Its __init__ imports patches for every Hugging Face model, which old releases cannot do with a
            # new transformers. The modules in it need none of that.
            spec = importlib.util.find_spec("liger_kernel.transformers")
        finally:
            del sys.path[0]
        assert spec is not None
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)


def skip_ligers_search_for_devices() -> None:
    """With no GPU, Liger asks transformers for an NPU. That can break a graph that is whole on a GPU."""
    utilities = sys.modules.get("liger_kernel.utils")
    if utilities:
        vars(utilities)["is_npu_available"] = lambda: False


def _import_file(file: Path) -> types.ModuleType:
    root = package_root(file)
    parts = file.relative_to(root).with_suffix("").parts
    if len(parts) > 1:
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    namesake = sys.modules.get(file.stem)
    if namesake and vars(namesake).get("__file__") == str(file):  # another of the user's files imported it
        return namesake
    module = types.ModuleType(f"normlab_target_{next(_numbers)}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    exec(importing.current_code(file), vars(module))
    return module


def _import_module(name: str) -> types.ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):  # and not one that the target's own code asks for
            raise UsageError(f"there is no module {error.name!r}") from None
        raise


def _unpack(folder: Path) -> Any:
    with (folder / "object.pickle").open("rb") as stream:
        unpickler = pickle.Unpickler(stream)
        value = unpickler.load()
        modules = {}
        for name, module, contents in iter(unpickler.load, None):
            vars(module).update(contents)
            modules[name] = module
    modules.pop("__main__", None)
    sys.modules.update(modules)  # for imports inside functions
    return value


def _starting_point(place: str, is_live: bool) -> tuple[dict[str, str], list[str]]:
    """The packages that it brings, which hide any that are installed, and the folders to search first."""
    if is_live:
        needs = json.loads(Path(place, "imports.json").read_text())
        return needs["homes"], needs["path"]
    if not place.endswith(".py"):
        return {}, []
    root = package_root(Path(place))
    names = [each.stem for each in root.glob("*.py")] + [
        each.parent.name for each in root.glob("*/__init__.py")
    ]
    return {name: str(root) for name in names if name in sys.modules and not importing.is_shared(name)}, [
        str(root)
    ]


def _load_anew(place: str, is_live: bool, fresh: bool) -> _Loaded:
    sys.path[:] = _usual_path()  # another target's folder may have modules of the same names
    homes, folders = _starting_point(place, is_live)
    homes = (_loaded[place].homes if place in _loaded else {}) | homes
    _search_first(folders)
    importing.use_only(homes)
    importlib.invalidate_caches()  # a file may be newer than a finder's listing
    if fresh:
        for package in [*homes, *([] if is_live or place.endswith(".py") else [place.partition(".")[0]])]:
            importing.forget(package)
    ops_before = custom_ops.defined()
    if is_live:
        content = _unpack(Path(place))
    else:
        content = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    return _Loaded(content, importing.in_use(), list(sys.path), custom_ops.defined_since(ops_before))


def _content(place: str, is_live: bool, fresh: bool, is_target: bool) -> Any:
    """A target's own packages and folders stay in force while its reference and example are loaded."""
    homes, folders = ({}, []) if is_target else (importing.in_use(), list(sys.path))
    if place in _loaded and not _loaded[place].ops.items() <= custom_ops.defined().items():
        fresh = True  # another target has since defined an op of the same name
    if fresh or place not in _loaded:
        with importing.without_collecting():
            _loaded[place] = _load_anew(place, is_live, fresh)
    importing.use_only(_loaded[place].homes | homes)
    sys.path[:] = dict.fromkeys([*folders, *_loaded[place].folders])
    return _loaded[place].content


def load(target: str, op: str, liger_folder: str | None, fresh: bool = False, is_target: bool = True) -> Any:
    """`fresh` runs the target's modules again, or unpacks it again, so that it has no state left."""
    importing.watch_imports()
    _usual_path()
    if folder := live_folder(target):
        return _content(folder, True, fresh, is_target)
    place, name = locate(target, op)
    if is_liger(target):
        use_liger(liger_folder, fresh)
    module = importlib.import_module(place) if is_liger(target) else _content(place, False, fresh, is_target)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"target {public_name(target)}: {unknown('name', name, own[:20])}") from None
