"""Checks the name of a target, without importing it."""

import importlib.util
import os
import re
from pathlib import Path

from normlab.core.errors import UsageError, unknown
from normlab.core.privacy import public_path
from normlab.core.targets import BUILT_IN, FORMS, is_liger, live_folder, locate
from normlab.params import paths

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"


def names_a_file(text: str) -> bool:
    """Whether it is FILE.py:NAME for a file that exists, or the copy of a live object."""
    if folder := live_folder(text):
        return os.path.isdir(folder) and "," not in text.removeprefix(folder)
    place, _, name = text.rpartition(":")
    return bool(re.fullmatch(_DOTTED, name) and paths.find(place))


def _module_elsewhere(module: str) -> Path | None:
    """Its file, if that lies in a searched folder from which the worker would not import it."""
    stem = module.replace(".", "/")
    for name in (f"{stem}/__init__.py", f"{stem}.py"):
        if (file := paths.find(name)) and file.resolve() != Path(name).resolve():
            return file
    return None


def parse_target(text: str) -> str:
    """The target's canonical name. Nothing is imported."""
    if live_folder(text):
        return text
    compact = text.lower().replace(" ", "")
    if compact in BUILT_IN or is_liger(compact):
        return compact
    if text.lower().endswith(".py"):
        raise UsageError(f"name the function or class in the file too, as in {public_path(text)}:layer_norm")
    place, name = locate(text)
    if place.endswith(".py") and re.fullmatch(_DOTTED, name):
        if not (file := paths.find(place)):
            raise UsageError(f"target file {public_path(place)!r} does not exist")
        return f"{paths.named_with(file, ('.py',))}:{name}"
    if place.lower().endswith(".py") and not place.endswith(".py"):
        raise UsageError(f"Python cannot import {public_path(place)!r}; rename it to end in .py")
    if re.fullmatch(_DOTTED, place) and re.fullmatch(_DOTTED, name):
        if file := _module_elsewhere(place):
            return f"{paths.named_with(file, ('.py',))}:{name}"
        if package_path(place) is None:
            raise UsageError(f"target {text!r}: no package {place.partition('.')[0]!r} is installed")
        return text
    raise unknown("target", text, FORMS)


def package_path(module: str) -> Path | None:
    top = module.partition(".")[0]
    if Path(f"{top}.py").is_file():
        return Path(f"{top}.py")
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # __main__
        return None
    if spec is None:
        return Path(top) if Path(top).is_dir() else None
    return Path(next(iter(spec.submodule_search_locations or [spec.origin or top])))
