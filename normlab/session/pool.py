"""The workers of one session. The first takes every single job, and others join for a batch that is slow."""

import os
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from normlab.core.cleanup import ScratchFolder
from normlab.core.errors import HostError
from normlab.session.process import Worker, worker_environment
from normlab.session.sources import LoadedFiles
from normlab.worker.jobs import Environment, Job, Reply

START_SECONDS = 300.0
PATIENCE_SECONDS = 2.0  # a worker takes longer than this to start, so a quicker batch gains nothing from one
MOST_WORKERS = 8
WORKERS_VARIABLE = "NORMLAB_WORKERS"


def cores() -> int:
    return len(os.sched_getaffinity(0))


def worker_limit(most: int) -> int:
    return int(os.environ.get(WORKERS_VARIABLE) or min(most, cores()))


def _abandon(workers: Iterable[Worker]) -> None:
    for worker in workers:
        worker.stop()
        worker.job = None


class Pool:
    def __init__(self, python: str, inherit_path: bool) -> None:
        self._python, self._inherit_path = python, inherit_path
        self._folder: ScratchFolder | None = None
        self._workers: list[Worker] = []
        self._errands: dict[Worker, tuple[Job[Any], float]] = {}
        self._expected: dict[Job[Any], float] = {}  # and not yet started
        self._early: set[Worker] = set()  # at work on an expected job
        self._done_early: dict[Job[Any], tuple[Reply, str]] = {}
        self.files = LoadedFiles()
        self.liger_folders: dict[str, str | None] = {}
        self.most_workers = MOST_WORKERS

    def close(self) -> None:
        for worker in self._workers:  # a GPU takes a while to release each one
            worker.kill()
        for worker in self._workers:
            worker.stop()
        if self._folder:
            self._folder.cleanup()
        self._workers, self._errands, self._folder = [], {}, None
        self._expected, self._early, self._done_early = {}, set(), {}

    def _start_worker(self) -> None:
        self._folder = self._folder or ScratchFolder()
        environment = worker_environment(Path(self._folder.name), self._inherit_path)
        if not self._inherit_path:  # uv builds no bytecode, and torch imports four times slower without it
            environment.pop("PYTHONDONTWRITEBYTECODE", None)
        worker = Worker(self._python, environment, self.files.note)
        worker.send(Environment(), {}, START_SECONDS)  # it is ready once it has answered
        self._workers.append(worker)

    def start(self, count: int) -> None:
        """Up to that many in all. It does not wait for them."""
        self._workers = [worker for worker in self._workers if worker.alive or worker.job]
        while len(self._workers) < min(worker_limit(self.most_workers), count):
            self._start_worker()

    def give_to_the_others(self, job: Job[Any], seconds: float) -> None:
        """Each worker but the first does it once it is free. What comes of it is ignored."""
        self._errands = dict.fromkeys(self._workers[1:], (job, seconds))

    def expect(self, job: Job[Any], seconds: float) -> None:
        """Any worker but the first does it when it would be idle, so that `run` finds it done."""
        if job not in self._done_early and all(worker.job != job for worker in self._early):
            self._expected[job] = seconds

    def expect_no_more(self) -> None:
        """A job that was never asked for may hang, and nothing would then end it."""
        early, deadline = self._early, time.monotonic() + PATIENCE_SECONDS
        self._expected, self._early, self._done_early = {}, set(), {}
        try:
            for worker in early:
                while not worker.poll() and time.monotonic() < deadline:
                    wait(worker.handles, timeout=0.1)
        finally:
            _abandon(worker for worker in early if worker.job)

    def _start_expected(self) -> None:
        for worker in self._workers[1 : self.most_workers]:
            job = next(iter(self._expected), None)
            if job and worker.job is None and worker.suits(job):
                worker.send(job, self.liger_folders, self._expected.pop(job))
                self._early.add(worker)

    def _has_room_on_disk(self) -> None:
        """A full disk breaks a compile in many ways, and not all of them say so."""
        assert self._folder is not None
        try:
            with tempfile.TemporaryFile(dir=self._folder.name, buffering=0) as file:
                file.write(bytes(2**19))
                file.write(bytes(2**19))
        except OSError as error:
            raise HostError(
                f"this machine broke the run: its temporary folder gives “{error.strerror}”"
            ) from None

    def run(self, jobs: dict[Job[Any], float], together: bool) -> Iterator[tuple[Job[Any], Reply, str]]:
        """Each job, as it ends, with its reply and what it printed. The values are time limits in seconds."""
        running = {worker for worker in self._early if worker.job in jobs}
        self._early -= running
        self._expected = {job: seconds for job, seconds in self._expected.items() if job not in jobs}
        started = {*self._done_early, *(worker.job for worker in running)}
        waiting, busy_since = deque(job for job in jobs if job not in started), None
        try:
            yield from ((job, *self._done_early.pop(job)) for job in jobs if job in self._done_early)
            while waiting or running:
                is_slow = (
                    together and busy_since is not None and time.monotonic() > busy_since + PATIENCE_SECONDS
                )
                for worker in self._workers if waiting else ():
                    if worker.job is None and not worker.suits(waiting[0]):
                        worker.stop()
                self.start(len(waiting) + len(running) if is_slow else 1)
                for worker in (each for each in self._workers if each.job is None and each in self._errands):
                    errand, seconds = self._errands.pop(worker)
                    worker.send(errand, self.liger_folders, seconds)
                for worker in self._workers[: self.most_workers if together else 1]:
                    if waiting and worker.job is None and worker.suits(waiting[0]):
                        job = waiting.popleft()
                        worker.send(job, self.liger_folders, jobs[job])
                        running.add(worker)
                        busy_since = busy_since or time.monotonic()
                self._start_expected()
                busy = [worker for worker in self._workers if worker.job]
                wait([handle for worker in busy for handle in worker.handles], timeout=0.5)
                for worker in busy:
                    asked, reply = worker.job, worker.poll()
                    if asked is None or reply is None:
                        continue
                    if worker in running:
                        running.remove(worker)
                        self._has_room_on_disk()
                        yield asked, reply, worker.printed
                    elif worker in self._early:
                        self._early.remove(worker)
                        self._has_room_on_disk()
                        self._done_early[asked] = reply, worker.printed
                    elif reply.error and isinstance(asked, Environment):
                        raise HostError(f"the worker cannot start: {reply.error}")
        except BaseException:  # after Ctrl-C or an error, these are still busy
            _abandon(running | self._early)
            self._expected, self._early = {}, set()
            raise
