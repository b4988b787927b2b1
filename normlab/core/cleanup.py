"""Removes temporary folders and stops child processes, even if this process is killed.

That is how a notebook's kernel often ends, and Python's own exit handlers do not run then.
"""

import os
import shutil
import subprocess
import tempfile
import weakref

SCRATCH_VARIABLE = "NORMLAB_SCRATCH"  # how `render` has a notebook's folders made inside its own
# `read` fails when the pipe closes with nothing in it, which only this process's death brings about.
_WAITING = 'trap "" INT TERM HUP; read dismissed || "$@"'


class IfKilled:
    """Runs a shell command if this process ends without having dismissed it."""

    def __init__(self, *command: str) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _WAITING, "normlab-cleanup", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def dismiss(self) -> None:
        self._shell.communicate(b"\n")


def _remove(folder: str, if_killed: IfKilled) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if_killed.dismiss()


class ScratchFolder:
    """A temporary folder that lasts until `cleanup`, or at most as long as this process."""

    def __init__(self, parent: str | None = None) -> None:
        self.name = tempfile.mkdtemp(prefix="normlab-", dir=parent or os.environ.get(SCRATCH_VARIABLE))
        self.cleanup = weakref.finalize(self, _remove, self.name, IfKilled("rm", "-rf", "--", self.name))

    def __enter__(self) -> str:
        return self.name

    def __exit__(self, *_: object) -> None:
        self.cleanup()
