"""`audit`: did compiling, or a change of kernels, change a model, and where?"""

import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd

from normlab.core.cases import MODEL, Case
from normlab.core.errors import JobFailed, NotApplicable, UsageError
from normlab.core.finding import Finding, listed
from normlab.core.measurement import FAULTY, Role
from normlab.core.modes import MODES
from normlab.core.profile import Outline
from normlab.core.variety import AXES
from normlab.engine.model import ModelSearch
from normlab.params.parameters import parse
from normlab.report import audit as words
from normlab.report.audit_script import with_script
from normlab.report.findings import with_allowed
from normlab.report.progress import steps
from normlab.report.results import Results
from normlab.session.session import Session, shared_session
from normlab.studies.checking import check
from normlab.studies.fidelity import refuse_another_program
from normlab.studies.judging import environment
from normlab.worker.jobs import DescribeModel, ImportTarget, MeasureParts

AUDIT_MODES = ("compiled", "replay")
AUDIT_TIMEOUT = 1800.0
MOST_WORKERS = 4  # for training, a second shape, the modules alone, and inference
ROOM = 0.9  # of the device's memory, for all of them


def _as_in_the_caller(case: Case) -> Case:
    """With the grad mode and the autocast that are around the call."""
    torch = sys.modules.get("torch")
    if not torch:
        return case
    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device):
            case = case.but(autocast=True, dtype=parse("dtype", torch.get_autocast_dtype(device)))
    return case.but(no_grad=not torch.is_grad_enabled(), inference_mode=torch.is_inference_mode_enabled())


def _outline(session: Session, case: Case) -> Outline:
    try:
        outline = session.remembered(DescribeModel(case))
    except JobFailed as error:
        raise UsageError(f"the model does not run in eager: {error}") from None
    if outline.other_weights:
        raise UsageError(
            f"the model and its reference have other weights, as in {listed(outline.other_weights[:2])}; "
            "give them the same with load_state_dict"
        )
    return outline


def _handed_to_check(finding: Finding) -> Finding:
    """The module against the reference's in float64, which can trace a Triton kernel to its line."""
    with suppress(UsageError, NotApplicable):
        checked = check(finding, modes="eager", vary="none")
        for own in checked.faults:
            if own.kind != "unexplained" and shared_session().measure(own.case).faulty:
                summary = f"{finding.summary} A check of that module finds {own.kind}."
                return replace(
                    finding, summary=summary, lines=own.lines, location=own.location or finding.location
                )
    return finding


def audit(
    model: Any,
    example: Any = None,
    modes: Any = None,
    *,
    reference: Any = None,
    backward: bool = True,
    vary: Any = AXES,
    allow: Any = (),
    strict: bool = True,
    seed: int = 42,
    timeout: float = AUDIT_TIMEOUT,
) -> Results:
    """Judges a model, compiled, against its own eager run, and names the module at fault.

    `model` is a module or any callable, such as a training step. Without `example`, it is a function of the
    device that returns both. With a `reference`, it is judged against that model, and by default in eager.
    """
    session, allowed, axes = shared_session(), parse("allow", allow), parse("vary", vary)
    modes = parse("modes", modes) if modes is not None else AUDIT_MODES * (reference is None)
    modes = tuple(mode for mode in modes if MODES[mode].options is not None)
    case = _as_in_the_caller(Case(parse("model", model) or "", dtype="other", shape=(1,), op=MODEL))
    case = case.but(example=parse("example", example), baseline=parse("reference", reference))
    case = case.but(seed=parse("seed", seed), backward=parse("backward", backward))
    if not case.target:
        raise UsageError("name a model to audit")
    with session.time_limit(parse("timeout", timeout)), steps("audit") as announce:
        session.notice_changes([case])
        with session.workers(MOST_WORKERS):
            session.expect_many_cases()
            session.warm_up(ImportTarget(case))
        announce("running the model in eager")
        outline, gaps = _outline(session, case), []
        for role, live in {"model": model, "reference": reference}.items():
            gaps += refuse_another_program(session, case, live, example, role)
        case = case.but(dtype=case.dtype if case.usage.autocast else outline.dtype, shape=outline.shape)
        search = ModelSearch(session, case, outline, announce)
        room = int(ROOM * session.environment["memory_bytes"] / (outline.bytes_needed or 1))
        with session.workers(max(1, min(MOST_WORKERS, room))):
            search.run(modes, axes)
        if search.asked[0].first.verdict != "skipped" and not search.asked[0].ran:
            raise UsageError(f"the model does not run in eager: {search.asked[0].first.detail}")
        found = [
            _handed_to_check(each) if each.kind == "differs" and each.module else each
            for each in words.findings(search)
        ]
        found = [with_script(each, session) if each.severity == "fault" else each for each in found]
    return Results(
        [words.with_verdicts_of_parts(each, search) for each in search.asked],
        with_allowed(found, allowed),
        environment(),
        search.probes,
        call=outline.call,
        allowed=allowed,
        strict=parse("strict", strict),
        tried=words.tried(search),
        scope=words.scope(search),
        further_gaps=words.gaps(search, session.has_gpu) + gaps,
    )


def _layers(outline: Outline) -> tuple[str, ...]:
    """The children of the module that calls the most numbered ones."""

    def numbered(path: str) -> int:
        return sum(child.rpartition(".")[2].isdigit() for child in outline.children(path))

    return tuple(outline.children(max(outline.modules, key=lambda path: (numbered(path), -len(path)))))


def layer_errors(results: Results, timeout: float = AUDIT_TIMEOUT) -> pd.DataFrame:
    """For an audit: each layer's own error, in each mode and pass, from the inputs that it has in eager."""
    session = shared_session()
    cases = [each.case for each in results if each.case.op == MODEL and each.ran]
    if not cases:
        raise UsageError("layer_errors takes the results of an audit")
    rows = []
    with session.time_limit(parse("timeout", timeout)), steps("layers") as announce:
        layers = _layers(_outline(session, cases[0]))
        for case in cases:
            announce(f"each layer in mode {case.mode}")
            for part in session.remembered(MeasureParts(case, layers, with_figures=True)):
                for direction, is_backward in (("forward", False), ("backward", True)):
                    own = [
                        each for each in part.tensors.values() if (each.role == Role.GRADIENT) == is_backward
                    ]
                    sized = [each for each in own if each.true_rms and not each.is_zero]
                    if errors := [(each.error_rms or 0) / (each.true_rms or 1) for each in sized]:
                        depth, is_faulty = (
                            layers.index(part.case.part or ""),
                            any(each.verdict in FAULTY for each in own),
                        )
                        rows.append((part.case.part, depth, case.mode, direction, max(errors), is_faulty))
    errors_by_layer = pd.DataFrame(
        rows, columns=["layer", "depth", "mode", "pass", "relative_error", "faulty"]
    )
    errors_by_layer.attrs["environment"] = results.environment
    return errors_by_layer
