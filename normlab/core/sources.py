"""Tells the user's files from a library's, and when a file has changed."""

import hashlib
import os
import re
import site
import sysconfig
from pathlib import Path

OWN_KERNELS = ("triton_layernorm", "layernorm_specimens")
ALWAYS_INSTALLED = ("torch", "triton", "cloudpickle", "normlab")  # even as a source checkout
_LIBRARY_FOLDERS = tuple(
    f"{folder}/"
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), Path(__file__).parents[1])
)


def is_library_file(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS) or "/site-packages/" in file or "/dist-packages/" in file


def package_root(file: Path) -> Path:
    """The folder to import a file from. A relative import shows a package that has no __init__.py."""
    levels = map(len, re.findall(rb"(?m)^\s*from (\.+)[\w.]* import\b", file.read_bytes()))
    root = file.parents[min(max(levels, default=0), len(file.parents) - 1)]
    while (root / "__init__.py").is_file():
        root = root.parent
    return root


def state_of(file: str) -> str:
    """It changes with an edit, even one made within the same tick of the clock. Empty if the file is gone."""
    if not os.path.isfile(file):
        return ""
    if is_library_file(file):  # there can be thousands
        status = os.stat(file)
        return f"{status.st_mtime_ns} {status.st_size}"
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()
