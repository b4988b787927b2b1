"""Measures what compiling does to Liger's ops, for each Liger release under each torch release."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from packaging.version import Version

from normlab.core.cache import cache_folder
from normlab.core.cases import IN_A_MODEL, REFERENCE, Case, LigerCall
from normlab.core.errors import HostError, UsageError, unknown
from normlab.core.files import write_whole
from normlab.core.outcomes import SILENTLY_WRONG, Outcome
from normlab.report.outcome import Summary, outcome_of, summary
from normlab.session import environments
from normlab.session.pool import cores
from normlab.session.releases import liger_has, liger_releases
from normlab.session.session import Session, shared_session
from normlab.session.sources import own_fingerprint
from normlab.worker.jobs import ListLigerCalls

FIRST_LIGER = Version("0.5.10")
SECONDS_PER_CELL = 2.0  # on one core
SECONDS_PER_STACK = 45.0  # to start the workers and do their first compile
TIME_LIMIT = 600.0  # the first compile in a new environment is slow
CELLS_PER_CORE = 8  # measured between saves
Row = dict[str, Any]


@dataclass(frozen=True)
class Cell:
    torch: str | None  # None for the installed one
    mode: str
    liger: str | None  # likewise
    call: LigerCall
    dtype: str

    @property
    def target(self) -> str:
        return f"liger=={self.liger}" if self.liger else "liger"

    @property
    def case(self) -> Case:
        reference = f"normlab.subjects.liger:{self.call.op}"
        case = Case(self.target, self.mode, self.dtype, (1,), op=REFERENCE, reference=reference)
        return case.but(liger_call=self.call, sequence=IN_A_MODEL)


def chosen_releases(wanted: Sequence[str]) -> list[str]:
    named = set(wanted) - {"all", "newest"}
    if "all" in wanted:
        named |= {release for release in liger_releases() if Version(release) >= FIRST_LIGER}
    if "newest" in wanted:
        named.add(liger_releases()[-1])
    return sorted(named, key=Version)


def chosen_calls(ops: Sequence[str]) -> list[LigerCall]:
    calls = shared_session().ask(ListLigerCalls())
    choices = [*dict.fromkeys(call.op for call in calls), "all"]
    for op in ops:
        if op not in choices:
            raise UsageError(f"ops: {unknown('op', op, choices)}")
    return [call for call in calls if call.op in ops or "all" in ops]


def _summaries(session: Session, cases: list[Case]) -> list[Summary]:
    compiled = session.measure_all(cases, together=True)
    return [outcome_of((each, session.measure(each.case.in_eager()))) for each in compiled]


def _in_training_and_inference(session: Session, cases: list[Case]) -> dict[Case, Summary]:
    """A backward that Dynamo can't trace may keep a kernel from the compiler in training alone."""
    summaries = dict(zip(cases, _summaries(session, cases), strict=True))
    untried = [case for case in cases if summaries[case]["outcome"] in (Outcome.RAISED, Outcome.NOT_COMPILED)]
    inference = _summaries(session, [case.but(no_grad=True) for case in untried])
    for case, found in zip(untried, inference, strict=True):
        if found["outcome"] in SILENTLY_WRONG:
            summaries[case] = found | {"pass": "forward under no_grad"}
    return summaries


def _without_running(cell: Cell) -> Summary | None:
    try:
        return None if liger_has(cell.target, cell.call.op) else summary(Outcome.ABSENT)
    except UsageError as error:
        return summary(Outcome.NOT_RUN, str(error))


def _row(cell: Cell, environment: dict[str, Any], found: Summary) -> Row:
    stack = {name: environment[name] for name in ("device", "triton", "python") if name in environment}
    place = {"torch": environment["torch"].partition("+")[0], "mode": cell.mode, "liger": cell.liger}
    return stack | place | asdict(cell.call) | {"dtype": cell.dtype, "steps": 2} | found


def measured(session: Session, cells: Sequence[Cell]) -> Iterator[tuple[Cell, Row]]:
    """Live, on all cores, and a few at a time."""
    step = CELLS_PER_CORE * cores()
    with session.time_limit(TIME_LIMIT), session.workers(cores()):
        for start in range(0, len(cells), step):
            known = {cell: _without_running(cell) for cell in cells[start : start + step]}
            summaries = _in_training_and_inference(session, [cell.case for cell in known if not known[cell]])
            for cell, found in known.items():
                yield cell, _row(cell, session.environment, found or summaries[cell.case])


def _saved(cell: Cell) -> Path:
    installed = shared_session().environment
    names = ["device", "python"] if cell.torch else ["device", "python", "torch", "triton"]
    code = own_fingerprint(
        "core", "judging", "subjects", "hooks", "emulation", "worker", "engine", "report/outcome.py"
    )
    key = hashlib.sha256(repr((cell, [installed[name] for name in names], code)).encode())
    return cache_folder("version-map") / f"{key.hexdigest()[:24]}.json"


def _recalled(cell: Cell) -> Row | None:
    try:
        return json.loads(_saved(cell).read_text())
    except (OSError, ValueError):
        return None


def time_notice(cells: Sequence[Cell]) -> str:
    left = [cell for cell in cells if not _recalled(cell)]
    if not left:
        return f"All {len(cells)} cells were measured before, with this code."
    seconds = len(left) * SECONDS_PER_CELL / cores() + len({cell.torch for cell in left}) * SECONDS_PER_STACK
    return (
        f"{len(left)} of {len(cells)} cells are left to measure. "
        f"On {cores()} cores that takes about {max(1, round(seconds / 60))} min, besides any download."
    )


def _started(version: str) -> Session:
    was_cached = environments.is_built(version)
    session = Session(environments.python_with_torch(version))
    try:
        _ = session.environment
    except HostError:
        if not was_cached:
            raise
        session.close()
        environments.discard(version)  # it is damaged
        return _started(version)
    return session


def _measured_under(version: str | None, cells: list[Cell]) -> Iterator[tuple[Cell, Row]]:
    if version is None:
        yield from measured(shared_session(), cells)
        return
    shared_session().close()  # one torch in memory at a time
    try:
        session = _started(version)
    except UsageError as error:
        yield from (
            (cell, _row(cell, {"torch": version}, summary(Outcome.NOT_RUN, str(error)))) for cell in cells
        )
        return
    with closing(session):
        yield from measured(session, cells)


def scan(cells: Sequence[Cell]) -> Iterator[tuple[Cell, Row]]:
    """Each row is saved once it is measured, which is how a stopped scan resumes."""
    left: dict[str | None, list[Cell]] = {}
    for cell in cells:
        if row := _recalled(cell):
            yield cell, row
        else:
            left.setdefault(cell.torch, []).append(cell)
    for version, group in left.items():
        for cell, row in _measured_under(version, group):
            if row["outcome"] != Outcome.NOT_RUN:  # that may be the network, so it is tried again
                write_whole(_saved(cell), json.dumps(row))
            yield cell, row
