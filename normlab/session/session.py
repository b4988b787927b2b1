"""Has jobs done by workers, and remembers their answers until the user's code changes."""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from normlab.core.cases import AFTER_OTHER_SIZES, MODEL, Case, Usage, shape_text
from normlab.core.errors import NotApplicable, UsageError
from normlab.core.measurement import Measurement, Reason
from normlab.core.profile import Habits
from normlab.core.targets import is_liger
from normlab.session import limits
from normlab.session.pool import Pool
from normlab.session.process import REMOVED_SWITCHES, TooSlow, WorkerLost
from normlab.session.releases import provide_liger
from normlab.worker.jobs import Answer, Array, CaseJob, Environment, FetchTensors, Job, Measure

DEFAULT_TIMEOUT = 120.0


def _plain_twin(case: Case) -> Case | None:
    """The call that is one step nearer to a plain eager one, if the case is not that already."""
    if case.op == MODEL:  # it is held to its own eager run by the worker
        return None
    twin = case.in_eager() if case.mode != "eager" else case.but(usage=Usage(), layout=None)
    if case.mode == "eager" and case.usage.sequence == AFTER_OTHER_SIZES and not case.reference:
        twin = twin.but(shape=(case.rows, case.width))  # it runs first, and must leave no entry in a cache
    return twin if twin != case else None


def _habits(plain: Measurement) -> Habits | None:
    if not plain.ran:
        return None
    has_backward = None
    if any(plain.tensors[name].elements for name in plain.gradients):
        has_backward = True
    elif plain.lacks_backward:
        has_backward = False
    evidence = plain.evidence
    return Habits(
        has_backward, evidence.products, evidence.left_alone, evidence.overwritten, evidence.scratch
    )


def _is_broken(answer: Any) -> bool:
    return isinstance(answer, Measurement) and not answer.ran and bool(answer.because(Reason.BUG))


def _variables() -> dict[str, str]:
    """Without those that a worker does not inherit, and pytest's name for its current test."""
    ignored = ("PYTEST_CURRENT_TEST", "TORCHINDUCTOR_CACHE_DIR", *REMOVED_SWITCHES)
    return {name: value for name, value in os.environ.items() if name not in ignored}


class Session:
    def __init__(self, python: str = sys.executable) -> None:
        self.python = python
        self.liger_versions: dict[str, str] = {}
        self._pool = Pool(python, inherit_path=python == sys.executable)
        self._timeout = DEFAULT_TIMEOUT
        self._variables = _variables()
        self._input_files: dict[str, tuple[int, int]] = {}
        self._answers: dict[CaseJob[Any], Any] = {}
        self._lost_after: dict[CaseJob[Any], float] = {}  # the time limits of jobs whose worker was lost

    def close(self) -> None:
        self._pool.close()

    def expect_many_cases(self) -> None:
        """A worker takes seconds to import torch, so all of them do that at once."""
        self._pool.start(self._pool.most_workers)

    def warm_up(self, job: CaseJob[Any]) -> None:
        """While the first worker does the single jobs, the others pay for their imports and first calls."""
        self._pool.give_to_the_others(job, self._seconds_for(job))

    @contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        """For each case within the block."""
        before, self._timeout = self._timeout, seconds
        try:
            yield
        finally:
            self._timeout = before

    @contextmanager
    def workers(self, most: int) -> Iterator[None]:
        """How many may share a batch within the block."""
        before, self._pool.most_workers = self._pool.most_workers, most
        try:
            yield
        finally:
            self._pool.most_workers = before

    @functools.cached_property
    def environment(self) -> dict[str, Any]:
        return self.ask(Environment())

    @property
    def has_gpu(self) -> bool:
        return self.environment["device"] != "cpu"

    @property
    def loaded_files(self) -> dict[str, str]:
        """The files whose code the workers have run, and the state that each had."""
        return dict(self._pool.files.states)

    def notice_changes(self, cases: Iterable[Case]) -> None:
        """Forgets every answer if any code, input file or environment variable has been edited."""
        cases = list(cases)
        statuses = {case.input.file: os.stat(case.input.file) for case in cases if case.input.file}
        files = {file: (status.st_mtime_ns, status.st_size) for file, status in statuses.items()}
        is_edited = any(self._input_files.get(file, state) != state for file, state in files.items())
        self._input_files |= files
        variables = _variables()
        if self._pool.files.forget_if_edited() or is_edited or variables != self._variables:
            self._variables = variables
            self.close()
            self._answers = {}
        # A module that could not be imported may be there by now.
        self._answers = {job: each for job, each in self._answers.items() if not _is_broken(each)}
        self._fetch(cases)

    def _fetch(self, cases: list[Case]) -> None:
        for name in {case.target for case in cases} - self._pool.liger_folders.keys():
            if is_liger(name):
                found = provide_liger(name, use_installed=self.python == sys.executable)
                self.liger_versions[name], self._pool.liger_folders[name] = found

    def prepare(self, cases: Iterable[Case]) -> None:
        """Before any work: notices changes, and refuses what cannot fit."""
        cases = list(cases)
        self.notice_changes(cases)
        for case in cases:
            if reason := limits.too_large(case, self.environment):
                raise UsageError(f"shape {shape_text(case.shape)} does not fit: {reason}")

    def _seconds_for(self, job: Job[Any]) -> float:
        case = job.about
        return (
            limits.seconds_for(case, self._timeout, self.has_gpu)
            if case
            else max(self._timeout, DEFAULT_TIMEOUT)
        )

    def ask(self, job: Job[Answer]) -> Answer:
        ((_, reply, _),) = self._pool.run({job: self._seconds_for(job)}, together=False)
        if reply.error:
            raise reply.error
        return reply.answer

    def remembered(self, job: CaseJob[Answer]) -> Answer:
        if job not in self._answers:
            self._answers[job] = self.ask(job)
        return self._answers[job]

    def ahead(self, jobs: list[CaseJob[Any]]) -> None:
        """Has several workers do them, in this order, so that they are remembered when they are asked for."""
        runnable = [job for job in jobs if not limits.cannot_run(job.case, self.environment)]
        due: dict[Job[Any], float] = {
            job: self._seconds_for(job) for job in runnable if job not in self._answers
        }
        with closing(self._pool.run(due, together=True)) as replies:  # type: ignore[type-var]
            for job, reply, printed in replies:
                if isinstance(job, Measure):
                    self._remember(job, reply.answer, reply.error, printed)
                elif isinstance(job, CaseJob) and not reply.error:
                    self._answers[job] = reply.answer

    def expect(self, case: Case, usual: Measurement) -> Measurement:
        """An idle worker starts on it, and this does not wait. Gives its result if known, or else `usual`.

        So a twin that has not run is taken to have the usual habits. If it has others, the case runs again.
        """
        twin = _plain_twin(case)
        job = Measure(case, _habits(self.expect(twin, usual)) if twin else None)
        can_start = limits.can_share_device(case) and not limits.cannot_run(case, self.environment)
        if can_start and job not in self._answers:
            self._pool.expect(job, self._seconds_for(job))
        return self._answers.get(job, usual)

    @contextmanager
    def looking_ahead(self) -> Iterator[None]:
        """What is expected within the block, and not asked for, is dropped at its end."""
        try:
            yield
        finally:
            self._pool.expect_no_more()

    def measure_job(self, case: Case) -> Measure:
        twin = _plain_twin(case)
        return Measure(case, _habits(self.measure(twin)) if twin else None)

    def measure(self, case: Case) -> Measurement:
        return self.measure_all([case])[0]

    def measure_all(
        self,
        cases: Iterable[Case],
        together: bool = False,
        on_measured: Callable[[], Any] = lambda: None,
        most_crashes: int | None = None,
    ) -> list[Measurement]:
        """With `together`, several workers may share the cases, each with its own state of the target."""
        cases = list(cases)
        self._fetch(cases)
        if twins := [twin for twin in map(_plain_twin, cases) if twin]:
            plain = dict(
                zip(twins, self.measure_all(twins, together, on_measured, most_crashes), strict=True)
            )
        jobs = [
            Measure(case, _habits(plain[twin]) if (twin := _plain_twin(case)) else None) for case in cases
        ]
        due: dict[Job[Any], float] = {}
        for job in jobs:
            if reason := limits.cannot_run(job.case, self.environment):
                self._answers[job] = Measurement.without_result(job.case, "skipped", reason)
            elif job not in self._answers or self._lost_after.get(job, self._timeout) < self._timeout:
                due[job] = self._seconds_for(job)
        together = together and all(limits.can_share_device(case) for case in cases)
        crashes = 0
        with closing(self._pool.run(due, together)) as replies:  # type: ignore[type-var]
            for done, reply, printed in replies:
                assert isinstance(done, Measure)
                self._remember(done, reply.answer, reply.error, printed)
                on_measured()
                crashes += bool(self._answers[done].having("crashed"))
                if crashes == most_crashes:
                    break
        given_up = f"{crashes} other cases had already crashed"
        return [
            self._answers.get(job) or Measurement.without_result(job.case, "skipped", given_up)
            for job in jobs
        ]

    def _remember(
        self, job: Measure, measurement: Measurement, error: Exception | None, printed: str
    ) -> None:
        self._lost_after.pop(job, None)
        if isinstance(error, WorkerLost):
            verdict = "skipped" if isinstance(error, TooSlow) else "crashed"
            measurement = Measurement.without_result(job.case, verdict, str(error))
            self._lost_after[job] = self._timeout
        elif isinstance(error, NotApplicable):
            measurement = Measurement.without_result(job.case, "skipped", str(error), Reason.NOT_APPLICABLE)
            self._lost_after[job] = self._timeout
        elif error:
            raise error
        self._answers[job] = replace(measurement, evidence=replace(measurement.evidence, printed=printed))

    def tensors(self, case: Case) -> dict[str, Array]:
        if case.elements > limits.MAX_ELEMENTS_BROUGHT_BACK:
            raise UsageError(f"tensors come back only up to {limits.MAX_ELEMENTS_BROUGHT_BACK:,} elements")
        return self.ask(FetchTensors(self.measure_job(case)))


@functools.cache
def shared_session() -> Session:
    """The one that notebooks use. It outlives a Run All, which is what makes the next one quick."""
    return Session()
