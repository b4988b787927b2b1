"""Decides which of a batch's notebooks run at the same time."""

import threading
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from tqdm import tqdm

from normlab.core.host import host_memory_bytes
from normlab.session.pool import cores, worker_limit
from normlab.workbook.batch import Run
from normlab.workbook.execution import Executed, execute

# The cores and the bytes that a notebook of the default batch is given.
SHARE_ON_GPU = 3, 14 * 10**9  # of host and GPU memory alike
SHARE_ON_CPU = 1, 4 * 10**9  # with one worker, since most of a notebook's steps cannot use a second
WORKERS_EACH = 6  # at most, where notebooks run together


def room(environment: dict[str, Any]) -> int:
    """How many notebooks may run together."""
    cores_each, bytes_each = SHARE_ON_CPU if environment["device"] == "cpu" else SHARE_ON_GPU
    memory = min(environment["memory_bytes"], host_memory_bytes())
    return max(1, min(cores() // cores_each, memory // bytes_each, worker_limit(cores())))


def workers_each(environment: dict[str, Any], at_once: int) -> int | None:
    """On a CPU, notebooks that run together divide the room. None sets no limit."""
    share = room(environment) // at_once if environment["device"] == "cpu" else worker_limit(cores())
    return None if at_once == 1 else min(WORKERS_EACH, share)


def executed(
    runs: list[Run], staging: Path, bar: tqdm, environment: dict[str, Any]
) -> Generator[Executed, None, None]:
    """Each as it ends: those marked `together`, then the others one at a time. Closing this stops them."""
    stop = threading.Event()
    for together, most in ((True, room(environment)), (False, 1)):
        group = [run for run in runs if run.together == together]
        at_once = max(1, min(most, len(group)))
        workers = workers_each(environment, at_once)
        pool = ThreadPoolExecutor(at_once)
        try:
            pending = [pool.submit(execute, run, staging, bar, stop, workers) for run in group]
            yield from (future.result() for future in as_completed(pending))
        except BaseException:
            stop.set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)
