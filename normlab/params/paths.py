"""Finds the file that a relative path means."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_FOLDERS_VARIABLE = "NORMLAB_SEARCH_FOLDERS"  # in the environment, so that a notebook's kernel inherits it


def search_variable(*folders: Path) -> dict[str, str]:
    """For the environment of a process that is to look for relative paths in these folders, in order."""
    return {_FOLDERS_VARIABLE: json.dumps([str(folder.resolve()) for folder in folders])}


@contextmanager
def searching(*folders: Path) -> Iterator[None]:
    """Within the block, this process looks there."""
    before = os.environ.get(_FOLDERS_VARIABLE)
    os.environ.update(search_variable(*folders))
    try:
        yield
    finally:
        del os.environ[_FOLDERS_VARIABLE]
        if before is not None:
            os.environ[_FOLDERS_VARIABLE] = before


def find(name: str) -> Path | None:
    """Outside `searching`, only the working folder is tried."""
    folders = json.loads(os.environ.get(_FOLDERS_VARIABLE, '["."]'))
    places = (Path(folder, os.path.expanduser(name)) for folder in folders)
    return next(filter(os.path.isfile, places), None)


def named_with(file: Path, suffixes: tuple[str, ...]) -> Path:
    """Its absolute path. A symlink keeps its own name where only that has the extension.

    Hugging Face's cache is made of such links.
    """
    real = file.resolve()
    return real if real.suffix.lower() in suffixes else file.parent.resolve() / file.name
