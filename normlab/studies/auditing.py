"""`audit`: did compiling change a model, and where?"""

import sys
from dataclasses import replace
from typing import Any

import pandas as pd

from normlab.core.cases import MODEL, NO_DROPOUT, PLAIN_ATTENTION, Case
from normlab.core.errors import JobFailed, UsageError
from normlab.core.measurement import Measurement, Role
from normlab.core.modes import MODES
from normlab.core.profile import Outline
from normlab.engine.compiled import pairs_of
from normlab.params.parameters import parse
from normlab.report import overwriting, raising
from normlab.report.audit_script import with_script
from normlab.report.findings import with_allowed
from normlab.report.progress import steps
from normlab.report.results import Results
from normlab.session.session import Session, shared_session
from normlab.studies.judging import environment
from normlab.studies.model.auditing import Audit, rounding_note
from normlab.worker.jobs import DescribeModel, MeasureParts

AUDIT_MODES = ("compiled", "replay")
AUDIT_TIMEOUT = 1800.0
SAME_PROGRAM = "Replay would build the same program here as mode compiled, so its rows are those of that run."


def _ambient_autocast() -> str | None:
    """The dtype of a `with torch.autocast(...)` around the call."""
    torch = sys.modules.get("torch")
    for device in ("cuda", "cpu") if torch else ():
        if torch and torch.is_autocast_enabled(device):
            return parse("dtype", torch.get_autocast_dtype(device))
    return None


def _outline(session: Session, case: Case) -> Outline:
    try:
        return session.remembered(DescribeModel(case))
    except JobFailed as error:
        raise UsageError(f"the model does not run in eager: {error}") from None


def _replay_would_repeat(compiled: Measurement | None, session: Session) -> bool:
    """Replay changes only how Triton kernels are analysed."""
    if compiled is None or not compiled.ran:
        return False
    return session.environment["fallback"] == "old" or not compiled.evidence.analysed


def _with_eagers_masks(case: Case, audit: Audit) -> Measurement:
    """A compiled model may draw other dropout masks than eager, which is no fault but looks like one."""
    session = audit.session
    untouched = session.measure(case)
    has_evidence = untouched.having("unwritten", "crashed") or any(
        each.dropped for each in untouched.evidence.analysed
    )
    if not audit.outline.is_random or not untouched.faulty or has_evidence:
        return untouched
    audit.announce("compiling again, to tell other dropout masks from a fault")
    plain = session.measure(case.but(steadied=PLAIN_ATTENTION))
    if plain.ran and not plain.faulty:
        audit.gaps.append(
            "Compiled, its fused attention draws other dropout masks, so the math backend stood in."
        )
        return plain
    steady = session.measure(case.but(steadied=NO_DROPOUT))
    if not steady.ran or steady.faulty:
        return steady if steady.ran else untouched
    why = (
        "it differs from eager with dropout and is right without, which other masks would "
        "explain, as would a fault"
    )
    return Measurement.without_result(case, "skipped", why)


def _measure_modes(case: Case, modes: tuple[str, ...], audit: Audit) -> list[Measurement]:
    measured: dict[str, Measurement] = {}
    for mode in sorted(modes, key=lambda mode: mode == "replay"):
        audit.announce(f"compiling the model in mode {mode}")
        if mode == "replay" and _replay_would_repeat(measured.get("compiled"), audit.session):
            measured[mode] = replace(measured["compiled"], case=measured["compiled"].case.but(mode=mode))
            audit.gaps.append(SAME_PROGRAM)
        else:
            measured[mode] = _with_eagers_masks(case.but(mode=mode), audit)
    return list(measured.values())


def _explain(compiled: list[Measurement], audit: Audit) -> None:
    session = audit.session
    own = [each for each in compiled if each.case.mode != "replay" or SAME_PROGRAM not in audit.gaps]
    for measurement in own:
        # A launch that one mode keeps, at the cost of a weight, is dropped in another. Both are told.
        drops = any(launch.dropped for launch in measurement.evidence.analysed)
        told = [each for each in audit.findings if not (drops and each.kind == overwriting.KIND.name)]
        known = tuple(dict.fromkeys(path for each in told if each.workaround for path in each.modules))
        if known and audit.is_spoiled(measurement):  # what another mode has shown may be all there is
            measurement = session.measure(measurement.case.but(excluded=known))
        if audit.is_spoiled(measurement) and not any(each.module == "" for each in told):
            audit.explain_compiled(measurement)
    audit.add_failed_analyses(pairs_of(session.measure, own))
    audit.findings += raising.compile_errors(own)
    audit.findings += [note for each in own if not audit.is_spoiled(each) for note in rounding_note(each)][:1]


def audit(
    model: Any,
    example: Any = None,
    modes: Any = AUDIT_MODES,
    *,
    backward: bool = True,
    allow: Any = (),
    strict: bool = True,
    seed: int = 42,
    timeout: float = AUDIT_TIMEOUT,
) -> Results:
    """Judges a model, compiled, against its own eager run and a wider copy, and names the module at fault.

    `model` is a module or any callable. Without `example`, it is a function of the device that returns both.
    """
    session, allowed, autocast = shared_session(), parse("allow", allow), _ambient_autocast()
    modes = tuple(mode for mode in parse("modes", modes) if MODES[mode].options is not None)
    case = Case(parse("model", model) or "", dtype=autocast or "other", shape=(1,), op=MODEL)
    case = case.but(example=parse("example", example), autocast=bool(autocast))
    case = case.but(seed=parse("seed", seed), backward=parse("backward", backward))
    if not case.target:
        raise UsageError("name a model to audit")
    with session.time_limit(parse("timeout", timeout)), steps("audit") as announce:
        session.notice_changes([case])
        announce("running the model in eager, and a wider copy")
        outline = _outline(session, case)
        case = case.but(dtype=autocast or outline.dtype, shape=outline.shape)
        found = Audit(session, outline, announce)
        measurements = [session.measure(case)]
        if not measurements[0].ran:
            raise UsageError(f"the model does not run in eager: {measurements[0].first.detail}")
        if measurements[0].faulty:
            found.explain_eager(measurements[0])
            why = "the model is wrong in eager already"
            measurements += [
                Measurement.without_result(case.but(mode=mode), "skipped", why) for mode in modes
            ]
        else:
            measurements += _measure_modes(case, modes, found)
            _explain(measurements[1:], found)
        findings = [
            with_script(each, session) if each.severity == "fault" else each for each in found.findings
        ]
    if outline.device == "cpu" and session.has_gpu:
        found.gaps.append("The model is on the CPU, so it ran there and not on the GPU.")
    if case.backward and not measurements[0].gradients:
        found.gaps.append("Nothing in the model requires a gradient, so none was judged.")
    if outline.is_random:
        found.gaps.append(
            "The model draws random numbers, so it was compiled with Inductor's fallback_random."
        )
    found.gaps.append("A fault that eager has as well shows only if it gives NaN or leaves memory unwritten.")
    return Results(
        measurements,
        with_allowed(findings, allowed),
        environment(),
        call=outline.call,
        allowed=allowed,
        strict=parse("strict", strict),
        further_gaps=found.gaps,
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
            for part in session.remembered(MeasureParts(case, layers)):
                for direction, is_backward in (("forward", False), ("backward", True)):
                    own = [
                        each for each in part.tensors.values() if (each.role == Role.GRADIENT) == is_backward
                    ]
                    errors = [
                        (each.error_rms or 0) / each.true_rms
                        for each in own
                        if each.true_rms and each.error_ratio is not None
                    ]
                    if errors:
                        row = {
                            "layer": part.case.part,
                            "depth": layers.index(part.case.part or ""),
                            "mode": case.mode,
                        }
                        is_faulty = any(each.verdict != "ok" for each in own)
                        rows.append(
                            row | {"pass": direction, "relative_error": max(errors), "faulty": is_faulty}
                        )
    errors_by_layer = pd.DataFrame(
        rows, columns=["layer", "depth", "mode", "pass", "relative_error", "faulty"]
    )
    errors_by_layer.attrs["environment"] = results.environment
    return errors_by_layer
