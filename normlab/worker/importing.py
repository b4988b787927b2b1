"""Lets one process hold several modules of one name, and reads the user's files as they are now."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from normlab.params.imports import is_library_file, observed_imports

# A home tells apart the packages of one name: a folder, or "" for the one that is installed.
_homes_in_use: dict[str, str] = {}
_set_aside: dict[tuple[str, str], dict[str, ModuleType]] = {}
_cached_code = SourceFileLoader.get_code


def take_modules(package: str) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}


def use(homes: Mapping[str, str]) -> None:
    """Swaps packages within one process, which saves importing torch again for each."""
    for package, home in homes.items():
        previous = _homes_in_use.get(package, "")
        if previous != home:
            _set_aside[package, previous] = take_modules(package)
            sys.modules.update(_set_aside.pop((package, home), {}))
            _homes_in_use[package] = home


@contextmanager
def only(homes: Mapping[str, str]) -> Iterator[None]:
    """Hides the packages of other targets. They come back, as one case may need several targets."""
    others = {package: home for package, home in _homes_in_use.items() if package not in homes}
    use(dict.fromkeys(others, "") | dict(homes))
    try:
        yield
    finally:
        use({package: home for package, home in others.items() if home})


def _note_import(file: str) -> None:
    frame = sys._getframe()
    while frame.f_back and (
        is_library_file(frame.f_code.co_filename)
        or frame.f_code.co_filename[0] == "<"
        or "/normlab/" in frame.f_code.co_filename
    ):
        frame = frame.f_back
    if frame.f_back and Path(frame.f_code.co_filename).is_file():
        record = observed_imports(Path(frame.f_code.co_filename))
        if not record.exists() or file not in record.read_text().splitlines():
            with record.open("a") as lines:
                print(file, file=lines)


def _current_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    """Cached bytecode would mask an edit made within the same second."""
    if is_library_file(loader.path) or name.partition(".")[0] in ("torch", "triton", "normlab"):
        return _cached_code(loader, name)
    _note_import(str(Path(loader.path).absolute()))
    return loader.source_to_code(loader.get_data(loader.path), loader.path)


def watch_imports() -> None:
    SourceFileLoader.get_code = _current_code  # type: ignore[method-assign,assignment]
