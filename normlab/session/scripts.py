"""Runs a user's script as `python SCRIPT ARGS` would, with normlab's hooks in each Python process."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from normlab.core.cleanup import IfKilled, ScratchFolder
from normlab.core.errors import UsageError
from normlab.core.evidence import ProcessEvidence
from normlab.session.process import worker_environment

_SITECUSTOMIZE = "from normlab.worker import startup\n\nstartup.begin(__file__, {folder!r}, {mode!r})\n"


@dataclass(frozen=True)
class ScriptRun:
    status: int  # negative for a signal
    was_interrupted: bool
    processes: list[ProcessEvidence]

    @property
    def failure(self) -> str:
        if self.was_interrupted:
            return "The script was interrupted."
        if self.status < 0:
            return f"The script died of signal {-self.status} ({signal.strsignal(-self.status)})."
        return f"The script exited with status {self.status}." if self.status else ""


def _is_in_the_foreground() -> bool:
    """Of a terminal, which sends Ctrl-C to the script as well."""
    terminal_group = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[5]
    return int(terminal_group) == os.getpgrp()


def _wait(process: subprocess.Popen[bytes]) -> bool:
    """Says whether it was told to stop. How is up to the script, which may save a checkpoint first."""
    received = set()

    def pass_on(number: int, _frame: Any) -> None:
        received.add(number)
        if number != signal.SIGINT or not _is_in_the_foreground():
            process.send_signal(number)

    with ExitStack() as stack:
        stack.callback(IfKilled("kill", "-s", "KILL", str(process.pid)).dismiss)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                stack.callback(signal.signal, number, signal.signal(number, pass_on))
        process.wait()
    return bool(received)


def require(script: str | Path) -> None:
    if not os.path.isfile(script):
        raise UsageError(f"script {script} {'is not a file' if os.path.exists(script) else 'does not exist'}")


def run(
    script: str | Path,
    arguments: Sequence[str] = (),
    mode: str | None = None,
    python: str = sys.executable,
    is_module: bool = False,
) -> ScriptRun:
    """Without a GPU its kernels are emulated. With a mode, the compiler is watched too."""
    if not is_module:
        require(script)
    with ScratchFolder() as name:
        folder = Path(name)
        environment = os.environ | worker_environment(folder, inherit_path=True) | {"TRITON_INTERPRET": "0"}
        (folder / "packages" / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(folder=name, mode=mode))
        process = subprocess.Popen(
            [python, "-m" if is_module else "--", script, *arguments], env=environment, close_fds=False
        )
        was_interrupted = _wait(process)
        files = sorted(folder.glob("*.evidence"), key=os.path.getmtime)
        return ScriptRun(process.returncode, was_interrupted, [pickle.loads(f.read_bytes()) for f in files])
