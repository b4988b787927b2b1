"""The worker process: answers jobs over a connection until its parent goes."""

import ctypes
import faulthandler
import gc
import os
import signal
import sys
import threading
import warnings
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from normlab.core import blame
from normlab.core.errors import JobFailed, UsageError
from normlab.worker import importing
from normlab.worker.jobs import Job, Reply

PR_SET_PDEATHSIG = 1


def _wake_the_gpu() -> None:
    """A context and Triton's helper take seconds, mostly outside Python, so they go beside the imports."""
    import torch
    import triton.compiler

    def wake() -> None:
        with suppress(Exception):  # the first job meets the same error, and reports it
            torch.zeros(1, device="cuda")
            triton.runtime.driver.active.get_current_target()
            vars(triton.runtime.cache).get("triton_key", str)()

    if torch.cuda.is_available():
        threading.Thread(target=wake, daemon=True).start()


def serve(descriptor: int, parent: int) -> None:
    # The kernel enforces this, so it holds even when the parent is killed and a target hangs.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # how the parent asks what is taking so long
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # a crash would lose a buffer
    warnings.simplefilter("ignore")
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)

    with importing.without_collecting():
        _wake_the_gpu()
        from normlab.subjects.errors import error_text, raise_if_host
        from normlab.worker.handlers import Handlers

        handlers = Handlers()
        gc.freeze()
    blame.listeners.append(connection.send)
    importing.listeners.append(connection.send)
    sys.path.append(os.getcwd())  # last, so that a user's file cannot shadow a library

    def answer(job: Job[Any]) -> Any:
        try:
            if job.about:
                handlers.builder.adopt(job.about)
            return handlers.handle(job)
        except UsageError:
            raise
        except Exception as error:
            raise_if_host(error)
            raise JobFailed(error_text(error)) from None
        finally:
            if not handlers.is_spoiled():
                handlers.builder.models.put_back()

    while True:
        try:
            job, handlers.builder.liger_folders = connection.recv()
        except EOFError:
            return
        try:
            reply = Reply(answer(job))
        except (UsageError, JobFailed) as error:
            reply = Reply(error=error)
        sys.stdout.flush()
        connection.send(replace(reply, spoiled=handlers.is_spoiled(), altered_by=handlers.builder.altered_by))


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]))
