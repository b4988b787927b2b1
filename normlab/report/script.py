"""Writes a short script that fails for as long as a kernel's fault is there."""

from normlab.core.cases import DTYPES
from normlab.core.errors import JobFailed, NotApplicable
from normlab.core.finding import Finding
from normlab.core.measurement import Measurement, Reason, Role
from normlab.core.tracing import What
from normlab.report.audit_script import capture_source
from normlab.report.script_parts import assembled
from normlab.session.session import Session
from normlab.worker.jobs import WriteScript

# These show in what the call does, whatever it returns, so a second fault must not keep their script failing.
_BEHAVIOURS = ("input-overwritten", "weight-overwritten", "out-of-bounds")
_GUARDS = {"out-of-bounds": What.STRAY, "unrepeatable": What.RACE}
REMADE = 4  # times the limit, where an example's script has only the reference as it is written to go by


def _checked_tensors(finding: Finding, measurement: Measurement) -> tuple[str, ...]:
    missing = measurement.because(Reason.MISSING)
    if finding.kind in _BEHAVIOURS:
        return ()
    if finding.kind == "gradient-missing":
        return missing
    if finding.kind == "other-convention":
        return tuple(measurement.tensors)[:1]
    return tuple(name for name in measurement.faulty if name not in missing) or missing


def with_script(finding: Finding, session: Session) -> Finding:
    """A target that cannot even be set up gets none."""
    case = finding.case
    measurement, in_eager = session.measure(case), session.measure(case.in_eager())
    evidence, names = measurement.evidence, _checked_tensors(finding, measurement)
    hiding = [name for name in names if case.usage.infinite_gradient and name in measurement.gradients]
    names = tuple(name for name in names if name not in hiding)
    guard = _GUARDS.get(finding.kind)
    guard = guard if guard and evidence.noted(guard) else None
    seeds = 2 if finding.kind == "unrepeatable" and not guard else 1
    checked = names if measurement.ran or not names else None
    try:
        parts = session.ask(WriteScript(case, checked, seeds, evidence.embedded, bool(evidence.donations)))
    except (JobFailed, NotApplicable):
        return finding
    own = {name: each.limit_rms for name, each in measurement.tensors.items() if not each.nan + each.inf}
    slack = REMADE if parts.remaking and case.reference else 1
    is_repeated = case.usage.side_stream or case.mode != "eager" or (case.repeat and not guard)
    lacks_backward = bool(measurement.because(Reason.NO_BACKWARD))
    return assembled(
        finding,
        session,
        "script.py.j2",
        case,
        ("target", *parts.needs, *["example", "baseline"] * (case.part is not None)),
        parts.files,
        parts=parts,
        evidence=evidence,
        capture=capture_source(case, parts.files) if case.part is not None else "",
        guard=guard and guard.value,
        turns=[0, 0, 1, 0] if seeds > 1 else [0] * (3 if is_repeated else 1),
        autocast_dtype=DTYPES[case.autocast_dtype],
        grad_mode=case.with_gradients and not (lacks_backward and case.mode != "eager"),
        writes_inputs=any(each.role == Role.WRITTEN for each in measurement.tensors.values()),
        unchanged=[
            name
            for name in evidence.overwritten
            if finding.kind == "input-overwritten" or name not in in_eager.evidence.overwritten
        ],
        hiding=hiding,
        limits={
            name: float(f"{slack * (own.get(name) or limit):.2e}") for name, limit in parts.limits.items()
        },
        worst={name: worst for name in names if (worst := measurement.tensors[name].worst) and slack == 1},
        unwritten=[name for name in names if name not in parts.limits and measurement.ran],
    )
