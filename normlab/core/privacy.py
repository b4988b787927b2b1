"""Keeps the user's name, host and folders out of anything that may be shared."""

import getpass
import os
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path

# A slash that starts a word. URLs and fractions do not match.
_PATH_START = re.compile(r"(?<![\w.:/<>)\]~*+-])(?:~|file://)?/(?=[^\s/])")
_PLAIN_NAMES = re.compile(r"((?:[\w.@+=~%-]+/)*)[\w.@+=~%-]*")
_ANY_FOLDER = re.compile(r"([^/]{1,255})/")
# Quotes show where a file's path ends, whatever its folders are called, and whether or not they exist.
_QUOTED_FILE = re.compile(r"""(["'])(~?/[^\s/](?:(?!\1)[^\n]){0,1000}/[\w .-]+\.\w+)(?=(?::[\w.]+)?\1)""")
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


def _real_folders(text: str, start: re.Match[str]) -> tuple[str, int]:
    """The folders that exist at the start of a path, and where they end in the text.

    Only the disk can tell a space or a comma in a folder's name from the end of the path.
    """
    path, end = start[0].removeprefix("file://"), start.end()
    while written := _ANY_FOLDER.match(text, end):
        unwrapped = re.sub(r"\n *", " ", re.sub(r"-\n *", "-", written[1]))  # text may be filled to a width
        if not os.path.isdir(os.path.expanduser(path + unwrapped)):
            break
        path, end = f"{path}{unwrapped}/", written.end()
    return path, end


def _without_paths(text: str) -> str:
    pieces, done = [], 0
    for start in _PATH_START.finditer(text):
        if start.start() < done:
            continue
        folders, end = _real_folders(text, start)
        rest = _PLAIN_NAMES.match(text, end)
        if rest and (rest[1] or end > start.end()):  # it has at least one folder
            pieces += [text[done : start.start()], public_path(folders + rest[0])]
            done = rest.end()
    return "".join(pieces) + text[done:]


def scrub(text: str) -> str:
    text = _COLOUR.sub("", text)
    text = _QUOTED_FILE.sub(lambda match: match[1] + public_path(match[2]), text)
    text = _without_paths(text)
    for name, mask in _own_names().items():
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", mask, text)
    return text
