"""Writes a script that shows one module of a model going wrong."""

from normlab.core.cases import DTYPES
from normlab.core.finding import Finding
from normlab.core.modes import MODES
from normlab.diagnose.script import (
    IMPORTS_GO_HERE,
    PACKAGE,
    capture_source,
    header,
    replay_source,
    with_imports,
)
from normlab.ops.source import rendered, source_in
from normlab.session.session import Session

GROSS = 0.25  # of the size of a result


def reproducer(finding: Finding, session: Session) -> str:
    case, ops = finding.case, PACKAGE / "ops"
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
    script = rendered(
        PACKAGE / "diagnose" / "templates" / "audit.py.j2",
        header=header(finding, session),
        case=case,
        kind=finding.kind,
        imports=IMPORTS_GO_HERE,
        capture=capture_source(case),
        steps=source_in(ops / "model" / "stepping.py", "restoring", "run_backward", "as_activations"),
        donated=source_in(ops / "neighbours.py", "donated_storages"),
        options=MODES[case.mode].options,
        fallback=MODES[case.mode].fallback,
        replay=replay_source(case),
        dtype=DTYPES.get(case.dtype, "float64"),
        limits=limits,
        tolerance=f"{tolerance:.2e}",
    )
    return with_imports(script, case)
