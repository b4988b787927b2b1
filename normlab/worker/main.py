"""The worker process: answers jobs over a connection until its parent goes."""

import ctypes
import faulthandler
import os
import signal
import sys
import warnings
from multiprocessing.connection import Connection

from normlab.core.errors import UsageError

PR_SET_PDEATHSIG = 1


def serve(descriptor: int, parent: int) -> None:
    # The kernel enforces this, so it holds even when the parent is killed and a target hangs.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    faulthandler.enable()
    warnings.simplefilter("ignore")
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)

    from normlab.worker.calling import failure
    from normlab.worker.jobs import Jobs

    jobs = Jobs()
    sys.path.append(os.getcwd())  # last, so that a user's file cannot shadow a library
    while True:
        try:
            name, arguments, liger_folders = connection.recv()
        except EOFError:
            return
        jobs.liger_folders = liger_folders
        try:
            outcome = "done", getattr(jobs, name)(*arguments)
        except UsageError as error:
            outcome = "refused", str(error)
        except Exception as error:
            outcome = "failed", failure(error).detail
        connection.send((*outcome, jobs.is_spoiled()))


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]))
