"""Decides which of a batch's notebooks run at the same time."""

import threading
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from tqdm import tqdm

from normlab.core.host import host_memory_bytes
from normlab.publish.batch import Run
from normlab.publish.execution import Executed, execute
from normlab.session.pool import cores, worker_limit

# What a notebook of the default batch is given, on the host and on the GPU alike.
CORES_EACH = 3
BYTES_EACH = 14 * 10**9


def room(environment: dict[str, Any]) -> int:
    """How many notebooks may run together."""
    memory = min(environment["memory_bytes"], host_memory_bytes())
    return max(1, min(cores() // CORES_EACH, memory // BYTES_EACH, worker_limit(cores())))


def executed(runs: list[Run], staging: Path, bar: tqdm, at_once: int) -> Generator[Executed, None, None]:
    """Each as it ends: those marked `together`, then the others one at a time. Closing this stops them."""
    stop = threading.Event()
    for together, threads in ((True, at_once), (False, 1)):
        pool = ThreadPoolExecutor(threads)
        try:
            pending = [
                pool.submit(execute, run, staging, bar, stop) for run in runs if run.together == together
            ]
            yield from (future.result() for future in as_completed(pending))
        except BaseException:
            stop.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)
