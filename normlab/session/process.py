"""Starts, talks to and stops one worker process."""

import importlib.util
import os
import re
import signal
import subprocess
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

from normlab.core.cache import cache_folder
from normlab.core.cleanup import IfKilled
from normlab.core.errors import JobFailed, NotApplicable
from normlab.core.privacy import public_path, scrub
from normlab.worker.jobs import Job, Loaded, Reply

OWN_PACKAGES = (
    "normlab",
    "triton_layernorm",
    "layernorm_specimens",
    "cloudpickle",
    "lazy_loader",
    "platformdirs",
)
REMOVED_SWITCHES = ("TRITON_INTERPRET", "TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE")
KEPT_OUTPUT_BYTES = 2**16
EXIT_SECONDS = 30  # torch 2.8 can take several to end its compile workers
PRINTED_LINES = 8
_STACK = re.compile(r"^(Fatal Python error|(Current thread|Thread) 0x)", re.MULTILINE)
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_LIBRARY = re.compile(
    r"/(normlab/(worker|subjects|judging|hooks|emulation)|torch|triton|numpy)/|/python3\.\d+/(?!site-packages)|^<"
)
# Time spent here is the checker's own, and says nothing of whether the kernel would hang on a GPU.
_SLOW_WORK = {
    "emulation/interpreter.py": "Triton's interpreter",
    "triton/compiler/compiler.py": "Triton's compiler",
}


class WorkerLost(JobFailed):
    """It died or hung."""


class TooSlow(WorkerLost):
    """It ran out of time while it was still at work."""


def worker_environment(folder: Path, inherit_path: bool) -> dict[str, str]:
    # Links to our packages alone, so that another interpreter keeps its own torch.
    (folder / "packages").mkdir(exist_ok=True)
    for name in OWN_PACKAGES:
        spec, link = importlib.util.find_spec(name), folder / "packages" / name
        if spec and spec.submodule_search_locations and not link.exists():
            link.symlink_to(Path(next(iter(spec.submodule_search_locations))).resolve())
    inherited = [os.environ["PYTHONPATH"]] if inherit_path and os.environ.get("PYTHONPATH") else []
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(folder / "packages"), *inherited]),
        "NORMLAB_CACHE": str(cache_folder("")),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "torchinductor"),
    }
    # Binaries are keyed by their source and are built after the analysis, so they are safe to keep.
    environment.setdefault("TRITON_CACHE_DIR", str(cache_folder("triton")))
    # Idle threads would spin on the other workers' cores. Those of numpy and scipy do so from their import.
    environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    environment.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    for switch in REMOVED_SWITCHES:
        environment.pop(switch, None)
    return environment


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # with whatever the target started


def _stop(process: subprocess.Popen[bytes], if_killed: IfKilled) -> None:
    _kill(process)
    if_killed.dismiss()
    process.wait()
    if process.stdout:
        process.stdout.close()


class Worker:
    def __init__(self, python: str, environment: dict[str, str], on_load: Callable[[Loaded], None]) -> None:
        self._on_load = on_load
        self._connection, far_end = Pipe()
        self._process = subprocess.Popen(
            [python, "-P", "-m", "normlab.worker.main", str(far_end.fileno()), str(os.getpid())],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[far_end.fileno()],
            start_new_session=True,
        )
        far_end.close()
        assert self._process.stdout is not None
        self._pipe = self._process.stdout.fileno()
        self._output = b""
        self._altered_by = ""
        self._role = ""  # whose code it is running, if not the target's
        self._seconds = self._deadline = 0.0
        self.job: Job[Any] | None = None  # what it is working on
        if_killed = IfKilled("kill", "-s", "KILL", "--", f"-{self._process.pid}")
        self.stop = weakref.finalize(self, _stop, self._process, if_killed)

    def kill(self) -> None:
        """Unlike `stop`, it does not wait."""
        if self.stop.alive:
            _kill(self._process)

    @property
    def alive(self) -> bool:
        return self.stop.alive and self._process.poll() is None

    @property
    def handles(self) -> list[Any]:
        """What to wait on for news of it."""
        return [self._connection, self._pipe]

    @property
    def printed(self) -> str:
        """The end of what it wrote during its last job."""
        before_stack = _STACK.split(self._output.decode(errors="replace"))[0]
        return "\n".join(scrub(line)[:200] for line in before_stack.strip().splitlines()[-PRINTED_LINES:])

    def suits(self, job: Job[Any]) -> bool:
        """One program's patches and settings must not reach another."""
        return not self._altered_by or job.about is None or self._altered_by in job.about.programs

    def send(self, job: Job[Any], liger_folders: dict[str, str | None], seconds: float) -> None:
        self.job, self._output, self._role = job, b"", ""
        self._seconds, self._deadline = seconds, time.monotonic() + seconds
        with suppress(ConnectionError):  # `poll` reports its death
            self._connection.send((job, liger_folders))

    def poll(self) -> Reply | None:
        """Its reply, once there is one. It reads the output too, since a full pipe would block it."""
        self._read_output()
        try:
            reply = self._received()
            if reply:
                self._read_output()
            elif self._process.poll() is not None:
                raise EOFError
            elif time.monotonic() > self._deadline:
                reply = self._lost(self._timed_out())
            else:
                return None
        except (EOFError, ConnectionError):
            reply = self._lost(WorkerLost(self._cause_of_death()))
        self.job, self._altered_by = None, reply.altered_by
        if reply.spoiled:
            self.stop()
        return reply

    def _received(self) -> Reply | None:
        while self._connection.poll():
            message = self._connection.recv()
            if isinstance(message, Reply):
                return message
            if isinstance(message, Loaded):
                self._on_load(message)
            else:
                self._role = message
        return None

    def _lost(self, error: WorkerLost) -> Reply:
        if not self._role:
            return Reply(error=error, spoiled=True)
        return Reply(error=NotApplicable(f"the {self._role} gave no result: {error}"), spoiled=True)

    def _read_output(self, timeout: float = 0) -> None:
        if wait([self._pipe], timeout):
            self._output = (self._output + os.read(self._pipe, 2**20))[-KEPT_OUTPUT_BYTES:]

    def _place(self) -> str:
        """The user's innermost line, in the stack that the worker dumped."""
        stack = "".join(_STACK.split(self._output.decode(errors="replace"), maxsplit=1)[-1:] or "")
        own = [(file, line) for file, line in _FRAME.findall(stack) if not _LIBRARY.search(file)]
        return f" (at {public_path(own[0][0])}:{own[0][1]})" if own else ""

    def _timed_out(self) -> WorkerLost:
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(0.3)
        self._read_output()
        for file, work in _SLOW_WORK.items():
            if file.encode() in self._output:
                return TooSlow(f"{work} had not finished after {self._seconds:.0f} s{self._place()}")
        return WorkerLost(f"it hung: no answer within {self._seconds:.0f} s{self._place()}")

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        self._read_output()
        self.stop()
        code = self._process.returncode
        if code < 0:
            return (
                f"it died of signal {signal.Signals(-code).name} ({signal.strsignal(-code)}){self._place()}"
            )
        last_words = self.printed.rpartition("\n")[2]
        return f"it exited with status {code}" + (f": {last_words}" if last_words else "")
