"""Writes a script that shows a fault with nothing but torch and the user's own code."""

import textwrap
from pathlib import Path

from normlab.core.cases import (
    AFTER_INFERENCE,
    AFTER_OTHER_SIZES,
    DTYPES,
    IN_A_MODEL,
    OTHER_NUMBERS,
    OVERLAPPING,
    SECOND_BACKWARD,
    SECOND_SHAPE,
    UPDATED,
    Case,
)
from normlab.core.errors import JobFailed
from normlab.core.finding import Finding
from normlab.core.measurement import Measurement, Reason, Role
from normlab.core.modes import MODES
from normlab.core.profile import ScriptParts
from normlab.diagnose.script_imports import import_lines
from normlab.ops.source import rendered, source_in
from normlab.session.session import Session
from normlab.worker.jobs import WriteScript

IMPORTS_GO_HERE = "pass  # imports"
PACKAGE = Path(__file__).parents[1]
_TEMPLATE = Path(__file__).with_name("templates") / "script.py.j2"
# These show in what the call does, whatever it returns, so a second fault must not keep their script failing.
_BEHAVIOURS = ("input-overwritten", "weight-overwritten", "out-of-bounds")
_SEQUENCES = {
    OVERLAPPING: "overlapping",
    UPDATED: "updated",
    SECOND_BACKWARD: "retained",
    AFTER_INFERENCE: "after inference",
    AFTER_OTHER_SIZES: "after other sizes",
    SECOND_SHAPE: "dynamic",
    IN_A_MODEL: "second step",
    OTHER_NUMBERS: "other numbers",
}


def comment_lines(paragraphs: list[str]) -> list[str]:
    return [line for paragraph in paragraphs for line in textwrap.wrap(" ".join(paragraph.split()), 100)]


def header(finding: Finding, session: Session) -> list[str]:
    case, environment = finding.case, session.environment
    release = (
        f", Liger {session.liger_versions[case.target]}" if case.target in session.liger_versions else ""
    )
    paragraphs = [
        f"{finding.kind} in {case.name}. {finding.summary}",
        f"Seen on {environment['device']} ({environment['kernels']} kernels), torch {environment['torch']}, "
        f"Triton {environment['triton']}, Python {environment['python']}{release}.",
    ]
    return comment_lines(paragraphs)


def replay_source(case: Case) -> str:
    return (PACKAGE / "worker" / "internals" / "replay.py").read_text() if MODES[case.mode].fallback else ""


def capture_source(case: Case) -> str:
    """Defines `module` and its `arguments`, from the model in `target`."""
    helpers = [
        source_in(
            PACKAGE / "ops" / "model" / "stepping.py",
            "find_tensors",
            "copied",
            *["zero_dropout"] * bool(case.steadied),
        ),
        source_in(PACKAGE / "ops" / "model" / "whole.py", "reached_by", "modules_of"),
        source_in(PACKAGE / "ops" / "example" / "arguments.py", "listed_examples", "as_arguments"),
    ]
    template = _TEMPLATE.with_name("capture.py.j2")
    return rendered(template, case=case, helpers="\n\n\n".join(helpers), dtype=DTYPES[case.autocast_dtype])


def with_imports(script: str, case: Case) -> str:
    return script.replace(IMPORTS_GO_HERE, import_lines(case.sources, case.op, script), 1)


def _checked_tensors(finding: Finding, measurement: Measurement) -> tuple[str, ...]:
    missing = measurement.because(Reason.MISSING)
    if finding.kind in _BEHAVIOURS:
        return ()
    if finding.kind == "gradient-missing":
        return missing
    if finding.kind == "other-convention":
        return tuple(measurement.tensors)[:1]
    return tuple(name for name in measurement.faulty if name not in missing) or missing


def _limits(names: tuple[str, ...], measurement: Measurement, parts: ScriptParts) -> dict[str, str]:
    """The RMS error that each tensor may have. It depends on the input, not on the target."""
    if not measurement.ran and names:  # its one row stands for every output
        names = tuple(name for name in parts.limits if name not in parts.gradients.values())
    own = {name: each.limit_rms for name, each in measurement.tensors.items() if not each.nan + each.inf}
    return {name: f"{own.get(name) or parts.limits[name]:.2e}" for name in names if name in parts.limits}


def _helpers(measurement: Measurement) -> str:
    case = measurement.case
    names = ["distinct", "is_mostly_unused", "span_of", "copies", "Activation", "as_in_a_model"]
    names += ["laid_out"] * bool(case.input.layout) + ["other_values"] * (
        case.usage.sequence in (OVERLAPPING, UPDATED)
    )
    parts = [source_in(PACKAGE / "ops" / "operands.py", *names)]
    parts += [source_in(PACKAGE / "judging" / "precision.py", "autocasting")] * case.usage.autocast
    names = ["between_layers", "with_layers"] * measurement.evidence.embedded
    names += ["donated_storages"] * bool(measurement.evidence.donations)
    parts += [source_in(PACKAGE / "ops" / "neighbours.py", *names)] * bool(names)
    return "\n\n\n".join(parts)


def reproducer(finding: Finding, session: Session) -> str | None:
    """None for a target that cannot even be set up."""
    case = finding.case
    measurement, mode = session.measure(case), MODES[case.mode]
    try:
        parts = session.remembered(WriteScript(case))
    except JobFailed:
        return None
    names = _checked_tensors(finding, measurement)
    hiding = [name for name in names if case.usage.infinite_gradient and name in measurement.gradients]
    names = tuple(name for name in names if name not in hiding)
    lacks_backward = bool(measurement.because(Reason.NO_BACKWARD))
    operand, _, layout = (case.input.layout or "").rpartition(" ")
    script = rendered(
        _TEMPLATE,
        header=header(finding, session),
        kind=finding.kind,
        case=case,
        usage=case.usage,
        options=mode.options,
        fallback=mode.fallback,
        replay=replay_source(case),
        capture=capture_source(case) if case.part is not None else "",
        imports=IMPORTS_GO_HERE,
        helpers=_helpers(measurement),
        parts=parts,
        autocast_dtype=DTYPES[case.autocast_dtype],
        operand=operand,
        layout=layout,
        sequence=_SEQUENCES.get(case.usage.sequence or ""),
        trainable=[name for name in parts.gradients if case.backward and name not in case.usage.frozen],
        sources=[name for name in parts.upstream if case.usage.through in (None, name)],
        grad_mode=case.with_gradients and not (lacks_backward and mode.options is not None),
        backward=case.with_gradients and not lacks_backward,
        evidence=measurement.evidence,
        writes_inputs=any(each.role == Role.WRITTEN for each in measurement.tensors.values()),
        unchanged=[
            name
            for name in measurement.evidence.overwritten
            if finding.kind == "input-overwritten"
            or name not in session.measure(case.in_eager()).evidence.overwritten
        ],
        hiding=hiding,
        limits=_limits(names, measurement, parts),
        worst={name: measurement.tensors[name].worst for name in names if measurement.tensors[name].worst},
        unwritten=[name for name in names if name not in parts.limits and measurement.ran],
    )
    return with_imports(script, case)
