"""`doctor`: what compiling breaks with the torch and the Liger that are installed."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from normlab.core.cases import IN_A_MODEL, REFERENCE, Case
from normlab.core.errors import UsageError
from normlab.core.finding import listed
from normlab.core.outcomes import BROKEN_BY_COMPILING, SILENTLY_WRONG, Outcome
from normlab.core.tested import untested
from normlab.params.parameters import parse
from normlab.report import display
from normlab.report.outcome import outcome_of
from normlab.report.progress import progress
from normlab.report.release_sentences import broken_ops, workarounds
from normlab.report.wording import OLD_TORCH, torch_release
from normlab.session.releases import installed_liger
from normlab.session.session import shared_session
from normlab.studies import version_map

MODES = ("compiled", "replay")
_PROBE = "layernorm_specimens.weight_after_failure"
_SAYS = {
    Outcome.DROPPED: "Compiling drops a kernel of {}, so the result is whatever memory held.",
    Outcome.OVERWRITTEN: "A compiled backward wrote over the weight of {}. That was seen in its values.",
    Outcome.AT_RISK: "A compiled backward may write over the weight of {}. That is from the compiler's "
    "evidence: no value was seen to change.",
    Outcome.WRONG: "Compiling spoils the result of {}.",
    Outcome.RAISED: "Compiling raises for {}.",
    Outcome.WRONG_IN_EAGER: "Even eager is wrong for {}; normlab check can tell why.",
    Outcome.ANALYSIS_FAILED: "torch fails to analyse a kernel of {}, but keeps it, and the result is right.",
}


@dataclass(frozen=True)
class Diagnosis:
    sentences: list[str]
    cells: list[dict[str, Any]]  # as in the map of releases
    is_broken: bool  # compiling gives a wrong result with no error
    unjudged: str = ""

    def __repr__(self) -> str:
        columns = ["op", "setting", "entry", "outcome", "pass", "location"]
        table = [display.table(pd.DataFrame(self.cells)[columns])] if self.cells else []
        gaps = [f"Not judged: {self.unjudged}"] if self.unjudged and self.is_broken else []
        return repr(display.joined([*table, *map(display.paragraph, self.sentences + gaps)]))


def _without_liger(mode: str, torch: str) -> Diagnosis:
    session = shared_session()
    reference, example = f"{_PROBE}:reference", f"{_PROBE}:example"
    case = Case(f"{_PROBE}:gain", mode, "fp32", (1,), op=REFERENCE, reference=reference, example=example)
    case = case.but(sequence=IN_A_MODEL)
    with session.time_limit(version_map.TIME_LIMIT):
        found = outcome_of((session.measure(case), session.measure(case.in_eager())))
    opening = "Liger is not installed, so a small layer was tried, whose kernel torch cannot analyse."
    if found["outcome"] in (*SILENTLY_WRONG, Outcome.ANALYSIS_FAILED):
        told = _SAYS[Outcome(found["outcome"])].format(f"that layer on {torch}")
        return Diagnosis([opening, told], [], found["outcome"] in SILENTLY_WRONG)
    return Diagnosis(
        [opening], [], False, f"that settles nothing here: {found['outcome']}. {found['detail']}"
    )


def _remedies(cells: pd.DataFrame) -> list[str]:
    if not cells["outcome"].isin(BROKEN_BY_COMPILING).any():
        return []
    return [
        f"To stay on these releases, {workarounds(cells)}",
        "The notebook 04_versions shows which other releases are safe.",
    ]


def _with_liger(liger: str, mode: str, torch: str) -> Diagnosis:
    session = shared_session()
    wanted = [version_map.Cell(None, mode, None, call, "bf16") for call in version_map.chosen_calls(["all"])]
    measured = progress(version_map.measured(session, wanted), "ops", total=len(wanted), unit="call")
    rows = [row | {"liger": liger} for _, row in measured]
    cells = pd.DataFrame(rows)
    judged = (~cells["outcome"].isin((Outcome.ABSENT, Outcome.NOT_RUN))).sum()
    told = [
        says.format(listed(ops)) for outcome, says in _SAYS.items() if (ops := broken_ops(cells, (outcome,)))
    ]
    opening = f"Liger {liger} on {torch}: {judged} small bf16 calls were judged, each as in a model."
    sentences = [opening, *(told or ["Each of them is right when compiled."] * bool(judged))]
    sentences += _remedies(cells)
    unjudged = ""
    if ops := broken_ops(cells, (Outcome.NOT_RUN,)):
        why = next(row["detail"] for row in rows if row["outcome"] == Outcome.NOT_RUN)
        unjudged = f"{listed(ops)} could not run: {why}"
    elif not judged:
        unjudged = f"Liger {liger} has none of the ops that are known"
    return Diagnosis(sentences, rows, bool(cells["outcome"].isin(SILENTLY_WRONG).any()), unjudged)


def doctor(mode: str = "compiled") -> Diagnosis:
    mode = parse("mode", mode)
    if mode not in MODES:
        raise UsageError(f"mode: choose from {', '.join(MODES)}")
    torch = f"{OLD_TORCH} (in replay)" if mode == "replay" else torch_release(shared_session().environment)
    liger = installed_liger()
    diagnosis = _with_liger(liger.version, mode, torch) if liger else _without_liger(mode, torch)
    return replace(diagnosis, sentences=diagnosis.sentences + untested(shared_session().environment))
