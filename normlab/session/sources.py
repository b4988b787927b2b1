"""Tells when the code behind a target has changed."""

import ast
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path

from normlab.core.targets import is_liger, locate
from normlab.params.targets import package_path


def _with_neighbours(file: Path, seen: set[Path]) -> Iterator[Path]:
    """The file, and the modules beside it that it imports."""
    if file in seen or not file.is_file():
        return
    seen.add(file)
    yield file
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):
        return
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    for top in sorted({name.partition(".")[0] for name in names} - {""}):
        yield from _with_neighbours(file.with_name(f"{top}.py"), seen)
        yield from sorted(file.with_name(top).rglob("*.py"))


def fingerprint(target: str) -> str:
    """Changes when the target's source is edited."""
    place, _ = locate(target)
    if is_liger(target) or place.partition(".")[0] in ("torch", "normlab"):
        return ""
    root = Path(place) if place.endswith(".py") else package_path(place)
    if root is None:
        return ""
    package = root.parent if (root.parent / "__init__.py").is_file() else root
    digest = hashlib.sha256()
    for file in sorted(package.rglob("*.py")) if package.is_dir() else _with_neighbours(root, set()):
        digest.update(file.read_bytes())
    return digest.hexdigest()


@functools.cache
def own_fingerprint(*stages: str) -> str:
    """Changes with normlab's own source, or with that of the stages named."""
    root = Path(__file__).parents[1]
    files = [file for stage in stages or [""] for file in sorted((root / stage).rglob("*"))]
    return hashlib.sha256(
        b"".join(f.read_bytes() for f in files if f.suffix in (".py", ".j2", ".css"))
    ).hexdigest()
