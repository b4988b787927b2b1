"""Names the code that a result comes from."""

import subprocess
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_CODE = ("normlab", "kernels", "notebooks")


def _git(root: Path, *arguments: str) -> str:
    done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True, check=True)
    return done.stdout.strip()


def commit(root: Path = ROOT) -> str | None:
    """That of the checkout which normlab runs from. An installed copy has none, in whatever repository."""
    with suppress(OSError, subprocess.CalledProcessError):
        _git(root, "ls-files", "--error-unmatch", "normlab/__init__.py")
        is_edited = bool(_git(root, "status", "--porcelain", "--", *_CODE))
        return _git(root, "rev-parse", "--short", "HEAD") + " with edits" * is_edited
    return None
