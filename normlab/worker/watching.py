"""Inside a process of a user's script: follows the compiler, and keeps a file of what it has done.

The file is saved at each step of a compile, so it outlasts a crash. Nothing here runs between compiles.
"""

import functools
import os
import pickle
import threading
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest.mock import patch

from normlab.core.evidence import ProcessEvidence
from normlab.core.modes import MODES

_patches = ExitStack()  # never closed: a script may compile in a thread, or at exit


class _Record:
    """The file of this process. A forked process starts its own."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._start()
        os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._path = Path(self._folder, uuid.uuid4().hex)
        self.lock = threading.Lock()
        self.graphs = 0

    def save(self, evidence: ProcessEvidence) -> None:
        with suppress(FileNotFoundError):  # this process has outlived the script, and the folder is gone
            self._path.write_bytes(pickle.dumps(evidence))
            self._path.replace(self._path.with_suffix(".evidence"))


def emulate_without_a_gpu() -> bool:
    import torch

    from normlab.emulation import driver
    from normlab.hooks import compiler

    compiler.miss_earlier_caches()
    # Not is_available, which starts the driver. The script may yet fork, or set CUDA_VISIBLE_DEVICES.
    if torch.cuda.device_count():
        return False
    driver.enable()
    compiler.economise()
    return True


def _watch(record: _Record, mode: str) -> None:
    from normlab.hooks import analysis, compiler

    emulated = emulate_without_a_gpu()
    analyses = _patches.enter_context(analysis.watching(MODES[mode].fallback))

    def save() -> None:
        with record.lock:
            launches = tuple(dict.fromkeys(analyses.launches()))
            failed, donations = tuple(analyses.failed), tuple(analyses.donations)
            record.save(ProcessEvidence(launches, failed, donations, record.graphs, emulated))

    def count_graph() -> None:
        record.graphs += 1
        save()

    analyses.on_change = save
    _patches.enter_context(compiler.noting_graphs(count_graph))


@functools.cache
def prepare(folder: str, mode: str | None) -> None:
    """Call once torch is imported."""
    # The compiler's modules ask for a GPU as they are imported. With this, asking does not start the driver.
    without_the_driver = patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1")
    if mode is None:
        with without_the_driver:
            emulate_without_a_gpu()
        return
    record = _Record(folder)
    try:
        with without_the_driver:
            _watch(record, mode)
    except Exception as error:  # it would come out of the script's `import torch`, which may swallow it
        record.save(ProcessEvidence(problem=f"{type(error).__name__}: {error}"))
