"""Tells when the code behind a target has changed."""

import functools
import hashlib
from pathlib import Path

from normlab.core.targets import is_liger, live_folder, locate
from normlab.params.imports import imports_of
from normlab.params.targets import package_path


def fingerprint(target: str) -> str:
    """Changes when the target's source is edited, or that of any file of the user's that it imports."""
    if live_folder(target):  # its name changes with its content
        return ""
    place, _ = locate(target)
    if is_liger(target) or place.partition(".")[0] in ("torch", "normlab"):
        return ""
    if place.endswith(".py") and not Path(place).is_file():
        return ""
    imports = imports_of(place)
    if not imports.files and (installed := package_path(place)):
        files = installed.rglob("*.py") if installed.is_dir() else [installed]
        imports.files = {file: file.read_bytes() for file in files if file.is_file()}
    return imports.digest()


@functools.cache
def own_fingerprint(*stages: str) -> str:
    """Changes with normlab's own source, or with that of the stages named."""
    root = Path(__file__).parents[1]
    files = [file for stage in stages or [""] for file in sorted((root / stage).rglob("*"))]
    return hashlib.sha256(
        b"".join(f.read_bytes() for f in files if f.suffix in (".py", ".j2", ".css"))
    ).hexdigest()
