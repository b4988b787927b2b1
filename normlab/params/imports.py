"""Finds the user's files that a module imports, without running any of it."""

import ast
import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import pathlib
import site
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from normlab.core.cache import cache_folder
from normlab.params.paths import named_with

OWN_KERNELS = ("triton_layernorm", "layernorm_specimens")
ALWAYS_INSTALLED = ("torch", "triton", "cloudpickle", "normlab")  # even as a source checkout
_LIBRARY_FOLDERS = tuple(
    f"{folder}/"
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), Path(__file__).parents[1])
)
# Only expressions that call nothing else are evaluated, so a scan has no effect.
_PATH_CALLS = {"Path", "str", "fspath", "join", "joinpath", "dirname", "abspath", "realpath", "normpath"}
_PATH_CALLS |= {
    "resolve",
    "absolute",
    "expanduser",
    "with_name",
    "as_posix",
    "getcwd",
    "cwd",
    "home",
    "getenv",
}


def is_library_file(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS) or "/site-packages/" in file or "/dist-packages/" in file


def package_root(file: Path) -> Path:
    """The folder to import a file from. A relative import shows a package that has no __init__.py."""
    levels = [node.level for node in _statements(file.read_bytes()) if isinstance(node, ast.ImportFrom)]
    root = file.parents[min(max(levels, default=0), len(file.parents) - 1)]
    while (root / "__init__.py").is_file():
        root = root.parent
    return root


def observed_imports(file: Path) -> Path:
    """Lists what a worker saw the file import, which covers names and folders that are computed."""
    return cache_folder("imports") / hashlib.sha256(bytes(file)).hexdigest()[:24]


def _called(node: ast.Call) -> str:
    return getattr(node.func, "attr", None) or getattr(node.func, "id", "")


def _is_path_expression(node: ast.expr) -> bool:
    return all(_called(call) in _PATH_CALLS for call in ast.walk(node) if isinstance(call, ast.Call))


@functools.lru_cache(maxsize=4096)
def _statements(source: bytes) -> list[Any]:
    """The imports, and what may change where they are found, in order."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return []
    found: list[Any] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            found.append(node)
        elif isinstance(node, ast.Call) and _called(node) in ("insert", "append", "extend", "addsitedir"):
            found += [node] * ast.unparse(node.func).endswith(("path." + _called(node), "addsitedir"))
        elif isinstance(node, ast.Call) and _called(node) in ("import_module", "__import__") and node.args:
            name = str(getattr(node.args[0], "value", ""))
            found.append(ast.copy_location(ast.Import([ast.alias(name)]), node))
    if any(isinstance(node, ast.Call) for node in found):
        found += [node for node in tree.body if isinstance(node, ast.Assign | ast.AnnAssign) and node.value]
    return sorted(found, key=lambda node: node.lineno)


def _folders_added(file: Path, statements: list[Any]) -> list[str]:
    """What the file puts on sys.path."""
    scope = {"__builtins__": {"str": str}, "__file__": str(file), "os": os, "pathlib": pathlib, "Path": Path}
    scope |= {"osp": os.path, "path": os.path} | {
        name: vars(os.path).get(name) for name in _PATH_CALLS - {*scope, "str"}
    }
    folders: list[str] = []
    for node in statements:
        with suppress(Exception):  # it uses names that only a run would give
            expression = node.args[-1] if isinstance(node, ast.Call) else node.value
            if not _is_path_expression(expression):
                continue
            value = eval(ast.unparse(expression), scope)
            if isinstance(node, ast.Call):
                folders += map(os.path.abspath, value if isinstance(value, list) else [value])
            else:
                scope[ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)] = value
    return folders


class Imports:
    """Follows imports from the files or modules given to it. It does not enter installed libraries."""

    def __init__(self, folders: Iterable[str] = ()) -> None:
        self.folders = [*folders]  # searched before sys.path
        self.files: dict[Path, bytes] = {}
        self.modules: set[str] = set()
        self.homes: dict[str, str] = {}  # for each top-level name: where it is, or "" if not the user's

    def digest(self) -> str:
        return hashlib.sha256(b"\0".join(self.files[file] for file in sorted(self.files))).hexdigest()

    def add_file(self, file: Path) -> None:
        waiting = [file]
        while waiting:
            file = named_with(waiting.pop(), (".py",))
            if file not in self.files and file.is_file():
                self.files[file] = file.read_bytes()
                waiting += self._imported_by(file) if file.suffix == ".py" else []

    def add_module(self, name: str) -> None:
        for file in self._files_of(name):
            self.add_file(file)

    def _imported_by(self, file: Path) -> list[Path]:
        statements = _statements(self.files[file])
        self.folders[:0] = _folders_added(file, statements)
        record = observed_imports(file)
        found = [Path(line) for line in record.read_text().splitlines()] if record.exists() else []
        for node in statements:
            if isinstance(node, ast.Import):
                found += [each for alias in node.names for each in self._files_of(alias.name)]
            elif isinstance(node, ast.ImportFrom):
                base = file.parents[min(node.level, len(file.parents)) - 1] if node.level else None
                prefix = f"{node.module}." if node.module else ""
                found += [each for alias in node.names for each in self._files_of(prefix + alias.name, base)]
        return found

    def _files_of(self, name: str, base: Path | None = None) -> list[Path]:
        """The module and the packages above it. The last part of `name` may be no module, or `*`."""
        parts = name.split(".")
        if base:
            places = [base]
        else:
            self.modules.add(name)
            places = self._places(parts.pop(0))
        found = []
        for place in places:
            chain = [place.joinpath(*parts[:count]) for count in range(len(parts) + 1)]
            found += [file for each in chain for file in (each / "__init__.py", Path(f"{each}.py"))]
        return found

    def _places(self, top: str) -> list[Path]:
        """The folders of a package of the user's, or the file of a module without its suffix."""
        if not top.isidentifier() or top in (*ALWAYS_INSTALLED, *sys.stdlib_module_names, "__main__"):
            return []
        search = [*self.folders, *sys.path, os.getcwd()]
        nearby = [
            place
            for place in search
            if any(os.path.exists(f"{place or '.'}/{top}{end}") for end in ("", ".py"))
        ]
        spec = importlib.machinery.PathFinder.find_spec(top, nearby)
        if spec is None or spec.origin is None:  # an editable install may have a finder of its own
            others = [finder for finder in sys.meta_path if "editable" in repr(finder).lower()]
            spec = next(filter(None, (finder.find_spec(top, None) for finder in others)), spec)
        if spec is None:
            found = []
        elif spec.origin is None and nearby:
            found = [f"{place or '.'}/{top}" for place in nearby]
        else:
            found = list(spec.submodule_search_locations or [str(spec.origin).removesuffix(".py")])
        places = [Path(place).absolute() for place in found if not is_library_file(place)]
        self.homes[top] = str(places[0]) if places and top not in OWN_KERNELS else ""
        return places


def imports_of(place: str) -> Imports:
    """`place` is a file or the name of a module."""
    importlib.machinery.PathFinder.invalidate_caches()  # a file may be newer than a finder's listing
    if not place.endswith(".py"):
        imports = Imports()
        imports.add_module(place)
        return imports
    file = Path(place)
    root = package_root(file)
    imports = Imports([str(root)])
    imports.add_file(file)
    if root != file.parent:
        imports.add_module(".".join(file.relative_to(root).with_suffix("").parts))
    return imports
