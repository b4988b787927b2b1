"""Lets one process hold several modules of one name, and reads the user's files as they are now."""

import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from normlab.core.cache import cache_folder
from normlab.params.imports import ALWAYS_INSTALLED, OWN_KERNELS, is_library_file, observed_imports

# A home tells apart the packages of one name: a folder, or "" for the one that is installed.
_homes_in_use: dict[str, str] = {}
_set_aside: dict[tuple[str, str], dict[str, ModuleType]] = {}
_sources: dict[Path, bytes] = {}  # the user's files, as they were when they were run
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


def adopt(modules: set[str], added_folders: set[str]) -> dict[str, str]:
    """Gives a home to the packages that came from folders which a target added to sys.path as it ran."""
    homes = {
        name: folder
        for name in modules
        for folder in added_folders
        if "." not in name and Path(vars(sys.modules[name]).get("__file__") or "/").is_relative_to(folder)
    }
    _homes_in_use.update(homes)
    return homes


def _note_import(file: Path) -> None:
    """Lets the session's fingerprint follow an import that the source does not spell out."""
    callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(2)))
    importer = next((name for name in callers if "importlib" not in name), "")
    if not is_library_file(importer) and Path(importer).is_file():
        record = observed_imports(Path(importer).resolve())
        if not record.exists() or str(file) not in record.read_text().splitlines():
            with record.open("a") as lines:
                print(file, file=lines)


def current_code(file: Path) -> CodeType:
    """Cached bytecode would mask an edit made within the same second."""
    _sources[file] = file.read_bytes()
    return compile(_sources[file], file, "exec", dont_inherit=True)


def _get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    file = Path(loader.path)
    is_installed = is_library_file(loader.path) or name.partition(".")[0] in ALWAYS_INSTALLED
    if is_installed or file.is_relative_to(cache_folder("liger")):
        return _cached_code(loader, name)
    _note_import(file.resolve())
    return current_code(file)


def watch_imports() -> None:
    SourceFileLoader.get_code = _get_code  # type: ignore[method-assign,assignment]


def forget_if_edited() -> bool:
    """The session notices an edit only for a target that it has run before, not for a neighbour of one."""
    if all(not file.exists() or file.read_bytes() == source for file, source in _sources.items()):
        return False
    for modules in (sys.modules, *_set_aside.values()):
        for name, module in list(modules.items()):
            is_users = type(module) is ModuleType and Path(vars(module).get("__file__") or "") in _sources
            if is_users and name.partition(".")[0] not in OWN_KERNELS:
                del modules[name]
    use(dict.fromkeys(_homes_in_use, ""))
    _set_aside.clear()  # namespace packages would still hold their old members
    _sources.clear()
    return True
