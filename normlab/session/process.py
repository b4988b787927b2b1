"""Starts, talks to and stops one worker process."""

import importlib.util
import os
import shutil
import signal
import subprocess
import tempfile
import time
import weakref
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

from normlab.core.cache import cache_folder
from normlab.core.errors import UsageError
from normlab.core.privacy import scrub

OWN_PACKAGES = ("normlab", "triton_layernorm", "layernorm_specimens")
KEPT_OUTPUT_BYTES = 4000


class JobFailed(RuntimeError):
    """A job raised, or the worker died or ran out of time."""


class WorkerLost(JobFailed):
    pass


def _stop(process: subprocess.Popen[bytes], folder: Path) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # with whatever the target started
    process.wait()
    if process.stdout:
        process.stdout.close()
    shutil.rmtree(folder, ignore_errors=True)


def _environment(folder: Path, inherit_path: bool) -> dict[str, str]:
    # Links to our packages alone, so that another interpreter keeps its own torch.
    (folder / "packages").mkdir()
    for name in OWN_PACKAGES:
        spec = importlib.util.find_spec(name)
        if spec and spec.submodule_search_locations:
            (folder / "packages" / name).symlink_to(
                Path(next(iter(spec.submodule_search_locations))).resolve()
            )
    inherited = [os.environ["PYTHONPATH"]] if inherit_path and os.environ.get("PYTHONPATH") else []
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(folder / "packages"), *inherited]),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "torchinductor"),
    }
    # Binaries are keyed by their source and are built after the analysis, so they are safe to keep.
    environment.setdefault("TRITON_CACHE_DIR", str(cache_folder("triton")))
    environment.pop("TRITON_INTERPRET", None)
    return environment


class Worker:
    def __init__(self, python: str, inherit_path: bool) -> None:
        folder = Path(tempfile.mkdtemp(prefix="normlab-"))
        self._connection, far_end = Pipe()
        self._process = subprocess.Popen(
            [python, "-P", "-m", "normlab.worker.main", str(far_end.fileno()), str(os.getpid())],
            env=_environment(folder, inherit_path),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[far_end.fileno()],
            start_new_session=True,
        )
        far_end.close()
        self._output = b""
        self.stop = weakref.finalize(self, _stop, self._process, folder)

    @property
    def alive(self) -> bool:
        return self.stop.alive and self._process.poll() is None

    def ask(self, job: str, arguments: tuple[Any, ...], liger_folders: dict[str, Any], seconds: float) -> Any:
        try:
            self._output = b""
            self._connection.send((job, arguments, liger_folders))
            self._wait(seconds)
            status, answer, spoiled = self._connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerLost(self._cause_of_death()) from None
        except BaseException:  # a time-out or Ctrl-C: the worker is still busy
            self.stop()
            raise
        if spoiled:
            self.stop()
        if status != "done":
            raise (UsageError if status == "refused" else JobFailed)(answer)
        return answer

    def _wait(self, seconds: float) -> None:
        """Reads the worker's output meanwhile, since a full pipe would block it."""
        deadline = time.monotonic() + seconds
        while not self._connection.poll():
            if self._process.poll() is not None:
                raise EOFError
            if time.monotonic() > deadline:
                raise WorkerLost(f"it hung: no answer within {seconds:.0f} s")
            self._read_output(self._connection, timeout=0.5)

    def _read_output(self, *others: Any, timeout: float) -> None:
        output = self._process.stdout
        assert output is not None
        if output.fileno() in wait([output.fileno(), *others], timeout):
            self._output = (self._output + os.read(output.fileno(), 2**20))[-KEPT_OUTPUT_BYTES:]

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._read_output(timeout=0)
        self.stop()
        code = self._process.returncode
        if code < 0:
            return f"it died of signal {signal.Signals(-code).name} ({signal.strsignal(-code)})"
        last_words = self._output.decode(errors="replace").strip().rpartition("\n")[2]
        return f"it exited with status {code}" + (f": {scrub(last_words)[:200]}" if last_words else "")
