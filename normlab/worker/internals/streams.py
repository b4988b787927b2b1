"""Runs a call on a stream that lags, so that work which is put on another stream comes too early."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

LAG_CYCLES = 200_000_000  # about 0.1 s: far longer than the host needs to launch a call


@contextmanager
def on_side_stream() -> Iterator[Callable[[], None]]:
    """Yields a function that holds the stream back."""
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield lambda: torch.cuda._sleep(LAG_CYCLES)
    finally:
        torch.cuda.synchronize()
