"""A progress bar on stderr."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """It appears once the work has taken a second, and goes when the work ends."""
    return tqdm(items, desc=description, leave=False, delay=1, mininterval=0.5, **options)


@contextmanager
def steps(description: str) -> Iterator[Callable[[str], None]]:
    """For work whose steps are few and long. Yields a function that says which one has begun."""
    with tqdm(desc=description, leave=False, bar_format="{desc}: {n} [{elapsed}]{postfix}") as bar:

        def announce(step: str) -> None:
            bar.update()
            bar.set_postfix_str(step)

        yield announce
