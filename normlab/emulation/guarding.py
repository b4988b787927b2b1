"""For a reproducer of a stray access or a race, neither of which need show in any result."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from normlab.core.tracing import What
from normlab.emulation import driver
from normlab.emulation.checking import Trace, tracing


@contextmanager
def failing_on(what: str) -> Iterator[None]:
    """Raises AssertionError after the block, if a Triton kernel in it has a "stray" or a "race"."""
    if not torch.cuda.is_available():
        driver.enable()
    with tracing(Trace(), seconds=60) as trace:
        yield
    for event in trace.noted(What(what)):
        fault = f"out-of-bounds {event.fact('access')}" if what == What.STRAY else "a race"
        raise AssertionError(f"{fault} at {event.place.location}: {event.place.code}")
