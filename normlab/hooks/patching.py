"""Replaces hundreds of attributes for each interpreted launch, for which unittest.mock is too slow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

Patch = tuple[Any, str, Any]  # the owner, the name, the new value
_ABSENT = object()


@contextmanager
def applied(patches: Sequence[Patch]) -> Iterator[None]:
    """Many replacements at once. A name that its owner lacked, or inherited, is removed afterwards."""
    originals = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in patches]
    for owner, name, value in patches:
        setattr(owner, name, value)
    try:
        yield
    finally:
        for owner, name, original in originals:
            if original is not _ABSENT:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)
