"""A progress bar on stderr, where someone is watching."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

RELAY_VARIABLE = "NORMLAB_RELAY_PROGRESS"  # set by `render`, which reads a notebook's bars


def _is_live_notebook() -> bool:
    """JupyterLab offers to answer `input()`, and papermill and nbconvert do not."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    request = getattr(shell, "parent_header", {})
    return bool(request.get("content", {}).get("allow_stdin"))


def _is_watched() -> bool:
    return sys.stderr.isatty() or RELAY_VARIABLE in os.environ or _is_live_notebook()


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """It appears once the work has taken a second, and goes when the work ends."""
    options = {"delay": 1, "mininterval": 0.5} | options
    return tqdm(items, desc=description, leave=False, disable=not _is_watched(), **options)


@contextmanager
def steps(description: str) -> Iterator[Callable[[str], None]]:
    """For work whose steps are few and long. Yields a function that says which one has begun."""
    with progress(None, description, delay=0, bar_format="{desc}: {n} [{elapsed}]{postfix}") as bar:

        def announce(step: str) -> None:
            bar.update()
            bar.set_postfix_str(step)

        yield announce
