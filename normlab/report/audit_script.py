"""Writes a script that shows one module of a model going wrong."""

from normlab.core.cases import DTYPES, MODEL, NO_DROPOUT, Case
from normlab.core.finding import Finding
from normlab.core.measurement import Comparison
from normlab.report.script_parts import PACKAGE, assembled
from normlab.session.session import Session
from normlab.subjects.source import rendered, source_in

GROSS = 0.25  # of the size of a result
MOST_LIMITS = 4
# What a script carries of the worker's own code, by file. No name stands for the whole file.
_CARRIED = {
    "judging/tensors.py": ("as_real", "bits", "same_bits"),
    "judging/precision.py": ("autocasting",),
    "subjects/nested.py": (),
    "subjects/operands.py": (
        "distinct",
        "is_mostly_unused",
        "span",
        "span_of",
        "copies",
        "gradient_generator",
        "Activation",
        "as_in_a_model",
    ),
    "subjects/steps.py": ("Step",),
    "subjects/example/results.py": ("result_parts",),
    "subjects/example/arguments.py": ("listed_examples", "as_arguments"),
    "subjects/model/holdings.py": (),
    "subjects/model/program.py": (),
    "subjects/model/parts.py": (),
}


def capture_source(case: Case, files: dict[str, bytes]) -> str:
    """Defines `program`, for the module of the model in `target`. What it needs goes into `files`."""
    imports = "import copy, functools, gc, inspect, random, re, sys, types, numpy as np, torch"
    imports += "\nfrom collections import deque\nfrom contextlib import ExitStack, contextmanager"
    imports += "\nfrom unittest.mock import patch"
    sources = [source_in(PACKAGE / file, *names) for file, names in _CARRIED.items()]
    files["stepping.py"] = "\n\n\n".join([imports, *sources]).encode()
    sizes = [(int(name.split()[-1]), size) for name, size in case.input.sizes if case.op == MODEL]
    return rendered(
        PACKAGE / "report" / "templates" / "capture.py.j2",
        case=case,
        sizes=sizes,
        autocast=f"torch.{DTYPES[case.autocast_dtype]}" if case.usage.autocast else None,
        has_dropout=case.steadied != NO_DROPOUT,
    )


def _limit(wrong: Comparison) -> str:
    """Eager has an error of its own, so the distance from it may go half way to the error that was seen."""
    limit, error = wrong.limit_rms or 0, wrong.error_rms or 0
    if error > limit:
        return f"square().mean().sqrt() <= {(limit * error) ** 0.5:.2e}"
    return f"abs().max() <= {0.7 * (wrong.max_abs or 0):.2e}"


def with_script(finding: Finding, session: Session) -> Finding:
    case, limits, unsteady = finding.case, {}, {}
    if finding.kind == "weight-overwritten":  # it needs the layers around the module
        case = case.but(part=None)
    if finding.kind in ("miscompiled", "differs"):  # for the others, the module has not been measured alone
        measurement = session.measure(case)
        faulty = sorted(measurement.faulty, key=lambda name: -measurement.tensors[name].excess)
        rows = {name: measurement.tensors[name] for name in faulty[:MOST_LIMITS]}
        limits = {name: _limit(each) for name, each in rows.items() if each.limit_rms and each.error_rms}
        limits = limits if all(not each.nan + each.inf for each in rows.values()) else {}
        unsteady = measurement.evidence.unsteady
    files: dict[str, bytes] = {}
    return assembled(
        finding,
        session,
        "audit.py.j2",
        case,
        ("target", "example", "baseline"),
        files,
        capture=capture_source(case, files),
        donated=source_in(PACKAGE / "subjects" / "neighbours.py", "donated_storages"),
        limits=limits,
        unsteady=unsteady,
        tolerance=GROSS,
    )
