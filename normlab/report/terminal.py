"""Prints to a terminal, a log or a pipe whose reader may have gone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO


@contextmanager
def writing_to(stream: TextIO) -> Iterator[None]:
    """A closed pipe, as after `| head`, is no error: the files and the exit code are still wanted."""
    try:
        yield
        stream.flush()
    except OSError as error:
        # Python would try the rest of the buffer again as it exits, and then exit with 120.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        if not isinstance(error, BrokenPipeError):
            raise


def say(text: str, stream: TextIO) -> None:
    with writing_to(stream):
        print(text, file=stream)
