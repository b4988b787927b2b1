"""Keeps the user's name, host and folders out of anything that may be shared."""

import getpass
import os
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path

# A slash that starts a word, then at least one folder. URLs and fractions do not match.
_ABSOLUTE_PATH = re.compile(r"(?<![\w.:/<>)\]~*+-])(?:~|file://)?/(?:[\w.@+=~-]+/)+[\w.@+=~-]*")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_COMMON_WORDS = {"root", "user", "admin", "test", "runner", "worker", "host", "localhost", "main", "data"}
_COMMON_WORDS |= {"torch", "triton", "liger", "normlab", "python", "kernel", "cuda", "h100", "h200", "a100"}


def public_path(path: str | Path) -> str:
    """From the package's root, or from the working folder, or else the bare file name."""
    text = str(path)
    if not text.startswith(("/", "~", "file://")):
        return text
    if installed := re.search(r"/(?:site-packages|dist-packages|normlab-live-[0-9a-f]{24})/(.+)", text):
        return installed[1]
    file = Path(text)
    root = file.parent
    while root != root.parent and os.path.isfile(root / "__init__.py"):
        root = root.parent
    if root != file.parent:
        return str(file.relative_to(root))
    for folder in sys.path:
        if folder and Path(folder).name.startswith("liger-") and file.is_relative_to(folder):
            return str(file.relative_to(folder))
    here = Path.cwd()
    inside = file.is_relative_to(here) and not Path.home().is_relative_to(here)
    return str(file.relative_to(here)) if inside else file.name


def _own_names() -> dict[str, str]:
    names = {socket.gethostname(): "HOST"}
    with suppress(KeyError, OSError):  # a container may run under a uid that has no name
        names[getpass.getuser()] = "USER"
    return {name: mask for name, mask in names.items() if len(name) > 3 and name not in _COMMON_WORDS}


def scrub(text: str) -> str:
    text = _COLOUR.sub("", text)
    for folder in (Path.cwd(), Path.home()):
        if " " in str(folder):  # the pattern would stop at the space
            text = text.replace(f"{folder}/", "")
    text = _ABSOLUTE_PATH.sub(lambda match: public_path(match[0]), text)
    for name, mask in _own_names().items():
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", mask, text)
    return text
