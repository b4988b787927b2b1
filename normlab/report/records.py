"""Measurements and findings as the flat records that tables, plots and files are made from."""

import math
from collections.abc import Iterable
from dataclasses import asdict, fields
from typing import Any

from normlab.core.cases import Case
from normlab.core.finding import Finding
from normlab.core.measurement import Comparison, Measurement, Role
from normlab.core.privacy import scrub
from normlab.core.targets import public_name
from normlab.core.tested import untested

CASE_KEYS = ("target", "op", "mode", "dtype", "shape", "input", "eps", "seed", "backward", "memory")
_SAVED = [item.name for item in fields(Comparison) if item.repr]


def case_record(case: Case) -> dict[str, Any]:
    record = {key: getattr(case, key) for key in CASE_KEYS}
    reference = public_name(source) if (source := case.baseline or case.reference) else None
    return record | {"target": case.name, "input": case.input_text, "reference": reference}


def measurement_records(measurements: Iterable[Measurement]) -> list[dict[str, Any]]:
    """One for each tensor of each case."""
    return [
        case_record(measurement.case)
        | {"tensor": name}
        | {key: getattr(tensor, key) for key in _SAVED}
        | {"role": str(tensor.role), "reason": tensor.reason and str(tensor.reason)}
        | {
            "launches": measurement.evidence.backward_launches
            if tensor.role == Role.GRADIENT
            else measurement.evidence.forward_launches,
            "graphs": measurement.evidence.graphs,
            "graph_breaks": measurement.evidence.graph_breaks,
        }
        for measurement in measurements
        for name, tensor in measurement.tensors.items()
    ]


def finding_record(finding: Finding) -> dict[str, Any]:
    return {name: value for name, value in vars(finding).items() if name != "script_data"} | {
        "target": finding.case.name,
        "case": case_record(finding.case),
        "passing": finding.passing and case_record(finding.passing),
        "lines": [asdict(line) for line in finding.lines],
        "swallowed": finding.swallowed and finding.swallowed.record,
    }


def strict(value: Any) -> Any:
    """Fit for strict JSON and for sharing: NaN and infinity become null, and paths are cut."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    if isinstance(value, str):
        return scrub(value) if len(value) > 3 else value
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def hardware(environment: dict[str, Any]) -> str:
    """One line that names where figures come from."""
    device = environment["device"]
    where = f"CPU run ({environment['processor']}; Triton kernels interpreted)" if device == "cpu" else device
    liger = f", liger is Liger {environment['liger']}" if "liger" in environment else ""
    torch = environment["torch"] + " (newer than any tested)" * bool(untested(environment))
    return f"{where}, torch {torch}, Triton {environment['triton']}{liger}"
