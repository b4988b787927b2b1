"""Reads a file within a limit of size, and saves one so that a run stopped midway leaves no half of it."""

import os
from pathlib import Path

from normlab.core.errors import UsageError

_MOST_LINKS = 40  # as in Linux


def read_at_most(path: Path, mebibytes: int) -> bytes:
    """It may be a pipe, whose size is not known beforehand."""
    try:
        with path.open("rb") as file:
            content = file.read(mebibytes * 2**20 + 1)
    except FileNotFoundError:
        raise UsageError("it does not exist") from None
    except OSError as error:
        raise UsageError(str(error.strerror)) from None
    if len(content) > mebibytes * 2**20:
        raise UsageError(f"it is larger than the limit of {mebibytes} MiB")
    return content


def descriptor(path: Path) -> int | None:
    """The open file of this process that a path such as /dev/stdout stands for."""
    for _ in range(_MOST_LINKS):
        if not path.is_symlink():
            break
        if path.parent.resolve() == Path("/proc/self/fd").resolve():
            return int(path.name)
        path = path.parent / path.readlink()
    return None


def is_stream(path: Path) -> bool:
    """A device, a pipe or an open file. It can be written to, but must never be replaced or deleted."""
    return descriptor(path) is not None or (path.exists() and not path.is_file() and not path.is_dir())


def followed(path: Path) -> Path:
    """The file behind any symlinks. It need not exist."""
    return Path(os.path.realpath(path))


def is_partial(path: Path) -> bool:
    """What `write_whole` leaves if its process is killed."""
    return path.name.startswith(".normlab") and path.suffix == ".part"


def _replace(file: Path, content: bytes) -> None:
    partial = file.with_name(f".normlab-{os.getpid()}.part")
    try:
        partial.write_bytes(content)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, content: str | bytes) -> None:
    content = content.encode() if isinstance(content, str) else content
    try:
        if is_stream(path):
            number = descriptor(path)  # opening it again would empty a log that it appends to
            with open(path if number is None else os.dup(number), "wb") as stream:
                stream.write(content)
        else:
            _replace(followed(path), content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
