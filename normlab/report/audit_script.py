"""Writes a script that shows one module of a model going wrong."""

from normlab.core.cases import DTYPES, Case
from normlab.core.finding import Finding
from normlab.report.script_parts import PACKAGE, assembled
from normlab.session.session import Session
from normlab.subjects.source import rendered, source_in

SUBJECTS = PACKAGE / "subjects"
GROSS = 0.25  # of the size of a result


def capture_source(case: Case) -> str:
    """Defines `module` and its `arguments`, from the model in `target`."""
    helpers = [
        source_in(
            SUBJECTS / "model" / "stepping.py",
            "find_tensors",
            "copied",
            *["zero_dropout"] * bool(case.steadied),
        ),
        source_in(SUBJECTS / "model" / "whole.py", "reached_by", "modules_of"),
        source_in(SUBJECTS / "example" / "arguments.py", "listed_examples", "as_arguments"),
    ]
    template = PACKAGE / "report" / "templates" / "capture.py.j2"
    return rendered(template, case=case, helpers="\n\n\n".join(helpers), dtype=DTYPES[case.autocast_dtype])


def with_script(finding: Finding, session: Session) -> Finding:
    case = finding.case
    tolerance, limits = GROSS, {}
    if finding.kind == "weight-overwritten":  # it needs the layers around the module
        case = case.but(part=None)
    if finding.kind == "miscompiled":  # for the others, the module has not been measured alone
        measurement = session.measure(case)
        faulty = {name: measurement.tensors[name] for name in measurement.faulty}
        limits = {
            name: f"{each.limit_rms:.2e}"
            for name, each in faulty.items()
            if each.limit_rms and each.excess > 1
        }
        limits = dict([(name, limit) for name, limit in limits.items() if not name.startswith("input.")][:4])
        if not limits:  # the script has other names for the inputs, so they are held to a share of their size
            shares = [
                each.limit_rms / each.true_rms for each in faulty.values() if each.limit_rms and each.true_rms
            ]
            tolerance = min([GROSS, *shares])
    return assembled(
        finding,
        session,
        "audit.py.j2",
        case,
        ("target", "example"),
        {},
        capture=capture_source(case),
        steps=source_in(SUBJECTS / "model" / "stepping.py", "restoring", "run_backward", "as_activations"),
        donated=source_in(SUBJECTS / "neighbours.py", "donated_storages"),
        dtype=DTYPES.get(case.dtype, "float64"),
        limits=limits,
        tolerance=f"{tolerance:.2e}",
    )
