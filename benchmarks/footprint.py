"""Runs a command, and prints its wall time and peak host memory.

    python benchmarks/footprint.py normlab check triton

`time -v` would not do: it reports the largest single process, and normlab's work is spread over several.
"""

import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

SAMPLE_SECONDS = 0.2


@dataclass
class Footprint:
    seconds: float = 0.0
    gigabytes: float = 0.0  # resident, summed over this process and all below it


def _resident_bytes() -> int:
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


@contextmanager
def measured() -> Iterator[Footprint]:
    footprint, done = Footprint(), threading.Event()

    def sample() -> None:
        while not done.wait(SAMPLE_SECONDS):
            footprint.gigabytes = max(footprint.gigabytes, _resident_bytes() / 1e9)

    started = time.monotonic()
    threading.Thread(target=sample, daemon=True).start()
    try:
        yield footprint
    finally:
        done.set()
        footprint.seconds = time.monotonic() - started
        footprint.gigabytes = max(footprint.gigabytes, _resident_bytes() / 1e9)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with measured() as used:
        code = subprocess.run(sys.argv[1:]).returncode
    print(f"Exit code {code}, {used.seconds:.0f} s, at most {used.gigabytes:.2f} GB of host memory.")
    sys.exit(code)
