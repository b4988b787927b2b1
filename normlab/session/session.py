"""Runs cases in a worker, remembers what they gave, and replaces the worker when it is spoiled."""

import functools
import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from normlab.core.cases import Case, shape_text
from normlab.core.errors import UsageError
from normlab.core.measurement import Comparison, Measurement
from normlab.core.targets import is_liger
from normlab.session.process import JobFailed, Worker, WorkerLost
from normlab.session.releases import provide_liger
from normlab.session.sources import fingerprint

DEFAULT_TIMEOUT = 120.0
START_SECONDS = 300.0
LIVE_TENSORS = 15  # x and dy, a call's copies of them, and the results of three calls
INTERPRETED_ROWS_PER_SECOND = 50
INTERPRETED_LIMITS = {"rows": 2**17, "elements": 2**27}
MAX_ELEMENTS_BROUGHT_BACK = 2**24


class Session:
    def __init__(self, python: str = sys.executable, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.python, self.timeout = python, timeout
        self.liger_versions: dict[str, str] = {}
        self._liger_folders: dict[str, str | None] = {}
        self._worker: Worker | None = None
        self._environment: dict[str, Any] = {}
        self._sources: dict[str, str] = {}
        self._answers: dict[tuple[Any, ...], Any] = {}
        self._lost: set[tuple[Any, ...]] = set()  # the answers that say that the worker died or hung

    def close(self) -> None:
        if self._worker:
            self._worker.stop()

    def set_timeout(self, seconds: float) -> None:
        if seconds > self.timeout:  # what hung may now finish
            self._answers = {key: seen for key, seen in self._answers.items() if key not in self._lost}
        self.timeout = seconds

    def _running_worker(self) -> Worker:
        if self._worker is None or not self._worker.alive:
            self.close()
            self._worker = Worker(self.python, inherit_path=self.python == sys.executable)
            try:
                self._environment = self._worker.ask("environment", (), {}, START_SECONDS)
            except JobFailed as error:
                raise UsageError(f"the worker cannot start: {error}") from None
        return self._worker

    @property
    def environment(self) -> dict[str, Any]:
        if not self._environment:
            self._running_worker()
        return self._environment

    @property
    def has_gpu(self) -> bool:
        return self.environment["device"] != "cpu"

    def prepare(self, cases: Iterable[Case]) -> None:
        """Before any work: fetches targets, notices edits to them, and refuses what cannot fit."""
        cases = list(cases)
        sources = {case.target: fingerprint(case.target) for case in {c.target: c for c in cases}.values()}
        files = {case.input.file: os.stat(case.input.file) for case in cases if case.input.file}
        sources |= {file: f"{status.st_mtime_ns} {status.st_size}" for file, status in files.items()}
        for name, source in sources.items():
            if self._sources.setdefault(name, source) != source:
                self._sources[name] = source
                self._forget(name)
            if is_liger(name) and name not in self._liger_folders:
                found = provide_liger(name, use_installed=self.python == sys.executable)
                self.liger_versions[name], self._liger_folders[name] = found
        for case in cases:
            if reason := self.too_large(case):
                raise UsageError(f"shape {shape_text(case.shape)} does not fit: {reason}")

    def _forget(self, source: str) -> None:
        self.close()
        stale = [key for key in self._answers if source in (key[1].target, key[1].input.file)]
        for key in stale:
            del self._answers[key]

    def too_large(self, case: Case) -> str:
        size = 4 if case.dtype == "fp32" else 2
        limits = {"elements": self.environment["memory_bytes"] // (LIVE_TENSORS * size)}
        if not self.has_gpu:
            limits = {name: min(most, limits.get(name, most)) for name, most in INTERPRETED_LIMITS.items()}
        for name, most in limits.items():
            if getattr(case, name) > most:
                return (
                    f"the limit on this {'GPU' if self.has_gpu else 'CPU'} is {most:,} {name} in {case.dtype}"
                )
        return ""

    def _seconds_for(self, case: Case) -> float:
        if self.has_gpu:
            return self.timeout * (1 + case.elements // 2**29)
        return self.timeout + case.rows // 1024 * 1024 / INTERPRETED_ROWS_PER_SECOND + case.elements // 2**18

    def ask(self, job: str, *arguments: Any, seconds: float | None = None) -> Any:
        return self._running_worker().ask(job, arguments, self._liger_folders, seconds or self.timeout)

    def remembered(self, job: str, case: Case, *arguments: Any) -> Any:
        key = job, case, *arguments
        if key not in self._answers:
            self._answers[key] = self.ask(job, case, *arguments, seconds=self._seconds_for(case))
        return self._answers[key]

    def measure(self, case: Case) -> Measurement:
        if case.target not in self._sources:
            self.prepare([case])
        if case.mode == "eager":
            return self._measure(case)
        if not self.environment["can_compile"] and case.mode not in ("dynamo", "aot_eager"):
            reason = "Inductor needs a C++ compiler on a CPU, and there is none; install g++"
            return Measurement.without_result(case, "skipped", reason)
        eager = self._measure(case.but(mode="eager", memory="poison"))
        gradients = {name: figures for name, figures in eager.tensors.items() if name != "y"}
        if gradients and all(
            figures == Comparison("skipped", figures.detail) for figures in gradients.values()
        ):
            # Asking the compiler for a backward that does not exist would fail the forward too.
            forward = self._measure(case.but(backward=False))
            return replace(forward, case=case, tensors=forward.tensors | gradients)
        return self._measure(case)

    def _measure(self, case: Case) -> Measurement:
        try:
            measurement = self.remembered("measure", case)
        except WorkerLost as error:
            measurement = Measurement.without_result(case, "crashed", str(error))
            self._answers["measure", case] = measurement
            self._lost.add(("measure", case))
        return measurement

    def arrays(self, case: Case) -> dict[str, Any]:
        if case.elements > MAX_ELEMENTS_BROUGHT_BACK:
            raise UsageError(f"tensors come back only up to {MAX_ELEMENTS_BROUGHT_BACK:,} elements")
        return self.ask("arrays", case, seconds=self._seconds_for(case))


@functools.cache
def shared_session() -> Session:
    """The one that notebooks use. It outlives a Run All, which is what makes the next one quick."""
    return Session()
