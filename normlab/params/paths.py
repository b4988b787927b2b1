"""Finds the file that a relative path means."""

import json
import os
from contextlib import AbstractContextManager
from pathlib import Path

from normlab.core.variables import with_variable

_FOLDERS_VARIABLE = "NORMLAB_SEARCH_FOLDERS"  # in the environment, so that a notebook's kernel inherits it


def searching(*folders: Path) -> AbstractContextManager[None]:
    """Within the block, a relative path is looked for in these folders, in order."""
    return with_variable(_FOLDERS_VARIABLE, json.dumps([str(folder.resolve()) for folder in folders]))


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
