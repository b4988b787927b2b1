"""Says whose code a worker is running, so that a hang or a death there is not put down to the target."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

listeners: list[Callable[[str], None]] = []
_roles = [""]


@contextmanager
def running(role: str) -> Iterator[None]:
    """`role` is "reference" or "example", or "" for the target."""
    _roles.append(role)
    try:
        _announce()
        yield
    finally:
        _roles.pop()
        _announce()


def _announce() -> None:
    for listener in listeners:
        listener(_roles[-1])
