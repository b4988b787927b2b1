"""Imports a target inside the worker."""

import functools
import importlib
import importlib.util
import sys
import types
from pathlib import Path
from typing import Any

from normlab.core.errors import UsageError, unknown
from normlab.core.targets import is_liger, locate, public_name

_liger_modules: dict[str | None, dict[str, types.ModuleType]] = {}  # by the folder that they came from
_liger_in_use: list[str | None] = []
_files: dict[str, types.ModuleType] = {}


def _take_modules(package: str) -> dict[str, types.ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}


def _use_liger(folder: str | None) -> None:
    """Swaps releases within one process, which saves importing torch again for each."""
    if _liger_in_use != [folder]:
        for previous in _liger_in_use:
            _liger_modules[previous] = _take_modules("liger_kernel")
            if previous:
                sys.path.remove(previous)
        _liger_in_use[:] = [folder]
        sys.modules.update(_liger_modules.get(folder, {}))
        if folder:
            sys.path.insert(0, folder)
    if "liger_kernel.transformers" not in sys.modules:
        # Its __init__ imports patches for every Hugging Face model, which old releases cannot do with a
        # new transformers. The norm modules in it need none of that.
        spec = importlib.util.find_spec("liger_kernel.transformers")
        assert spec is not None
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)


def _import_file(path: str) -> types.ModuleType:
    if path in _files:
        return _files[path]
    file = Path(path)
    root = file.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    parts = file.relative_to(root).with_suffix("").parts
    # Another target's folder may have had modules of the same names.
    for other in {Path(loaded).parent for loaded in _files} - {file.parent}:
        for name, loaded in list(sys.modules.items()):
            if Path(vars(loaded).get("__file__") or "/").parent == other and (root / f"{name}.py").is_file():
                del sys.modules[name]
    sys.path.insert(0, str(root))
    if len(parts) > 1:
        module = importlib.import_module(".".join(parts))
    else:
        module = types.ModuleType(f"normlab_target_{len(sys.modules)}")
        module.__file__ = path
        sys.modules[module.__name__] = module
        exec(compile(file.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    _files[path] = module
    return module


def _forget(place: str) -> None:
    module = _files.pop(place, None) or sys.modules.get(place)
    package = module.__name__.partition(".")[0] if module else ""
    members = [loaded for name, loaded in list(sys.modules.items()) if name.partition(".")[0] == package]
    has_extension = any(str(vars(member).get("__file__")).endswith(".so") for member in members)
    if package not in ("torch", "normlab", "triton_layernorm") and not has_extension:
        _take_modules(package)


def load(target: str, op: str, liger_folder: str | None, fresh: bool = False) -> Any:
    """`fresh` runs the target's modules again, so that it has no state left."""
    place, name = locate(target, op)
    sys.dont_write_bytecode = True  # an edit within the same second would be masked by it
    try:
        if is_liger(target):
            _use_liger(liger_folder)
        if fresh:
            _forget(place)
            if is_liger(target):
                _use_liger(liger_folder)
        module = _import_file(place) if place.endswith(".py") else importlib.import_module(place)
    finally:
        sys.dont_write_bytecode = False
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"target {public_name(target)}: {unknown('name', name, own[:20])}") from None
