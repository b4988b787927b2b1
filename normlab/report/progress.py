"""A progress bar, where someone is watching."""

import io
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


class _InPlace(io.TextIOBase):
    """One output of a cell, which each write replaces. On stderr, a finished bar would leave a pink band."""

    def __init__(self) -> None:
        self._output: Any = None

    def write(self, text: str) -> int:
        from IPython.display import display

        shown = {"text/plain": text.strip()} if text.strip() else {}
        if self._output:
            self._output.update(shown, raw=True)
        elif shown:
            self._output = display(shown, raw=True, display_id=True)
        return len(text)


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """It appears once the work has taken a second, and goes when the work ends."""
    options = {"delay": 1, "mininterval": 0.5} | options
    if _is_live_notebook():
        options |= {"file": _InPlace(), "position": 0}
    is_watched = "file" in options or sys.stderr.isatty() or RELAY_VARIABLE in os.environ
    return tqdm(items, desc=description, leave=False, disable=not is_watched, **options)


@contextmanager
def steps(description: str) -> Iterator[Callable[[str], None]]:
    """For work whose steps are few and long. Yields a function that says which one has begun."""
    with progress(None, description, delay=0, bar_format="{desc}: {n} [{elapsed}]{postfix}") as bar:

        def announce(step: str) -> None:
            bar.update()
            bar.set_postfix_str(step)

        yield announce
