"""Reads and writes the data files: one strict JSON object for each notebook or check."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from normlab.core.errors import UsageError
from normlab.core.files import write_whole
from normlab.core.finding import Finding
from normlab.core.privacy import public_path
from normlab.show.records import finding_record, measurement_records, strict
from normlab.show.results import Results

FORMAT = 1
MANIFEST = "normlab.json"  # marks a folder as one that `render` made, and lists its runs
MAX_BYTES = 2**28


def _identity(finding: Finding) -> tuple[str | None, ...]:
    case = finding.case
    return (
        case.target,
        case.op,
        case.reference,
        finding.kind,
        finding.severity,
        finding.location,
        finding.condition,
        finding.module,
    )


def document(environment: dict[str, Any], results: Iterable[Results], **extra: Any) -> dict[str, Any]:
    results = list(results)
    measurements = {measurement.case: measurement for each in results for measurement in each.measurements}
    probes = {measurement.case: measurement for each in results for measurement in each.probes}
    # Several studies may find one fault again, in other cases. Within one study, every finding is its own.
    findings: list[Finding] = []
    for each in results:
        known = set(map(_identity, findings))
        findings += [finding for finding in each.findings if _identity(finding) not in known]
    content = {
        "format": FORMAT,
        "environment": environment,
        "measurements": measurement_records(measurements.values()),
        "probes": measurement_records(probes.values()),
        "findings": [finding_record(finding) for finding in findings],
        "gaps": list(dict.fromkeys(gap for each in results if each.call is not None for gap in each.gaps)),
        "calls_made": list(dict.fromkeys(each.call for each in results if each.call)),
    }
    return strict(content | extra)


def write(path: Path, content: dict[str, Any]) -> None:
    """A record to a line, which keeps the file small and its diffs readable."""

    def dumped(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n" + ",\n".join(f"  {json.dumps(item, allow_nan=False)}" for item in value) + "\n ]"
        return json.dumps(value, allow_nan=False)

    write_whole(
        path, "{\n" + ",\n".join(f' "{key}": {dumped(value)}' for key, value in content.items()) + "\n}\n"
    )


def read(path: Path) -> dict[str, Any]:
    name = public_path(path)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"{name} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if not isinstance(content, dict) or type(content.get("format")) is not int:
        raise UsageError(f"{name} is not a normlab data file: it has no format number")
    if content["format"] > FORMAT:
        raise UsageError(
            f"{name} has format {content['format']}, and this normlab reads up to {FORMAT}; upgrade it"
        )
    needed = ("runs",) if path.name == MANIFEST else ("measurements", "findings")
    for key in needed:
        if not isinstance(content.get(key), list) or not all(isinstance(item, dict) for item in content[key]):
            raise UsageError(f"{name} is not a normlab data file: {key} is not a list of records")
    return content


def documents(path: str | Path) -> dict[str, dict[str, Any]]:
    """The data of each finished run in a results folder, or that of one file."""
    path = Path(path)
    if not path.is_dir():
        return {"": read(path)}
    if not (path / MANIFEST).is_file():
        raise UsageError(f"{public_path(path)} is not a results folder: it has no {MANIFEST}")
    finished = [run["name"] for run in read(path / MANIFEST)["runs"] if run["status"] == "ok"]
    return {name: read(path / f"{name}.json") for name in finished}


def load(path: str | Path, part: str = "measurements") -> pd.DataFrame:
    """Saved results as one table. `part` may also be "findings", "probes", "gaps", "releases" or "speed"."""
    saved = documents(path)
    rows = [
        {"run": name} | (row if isinstance(row, dict) else {part: row})
        for name, content in saved.items()
        for row in content.get(part, [])
    ]
    frame = pd.DataFrame(rows)
    if "shape" in frame:
        frame["shape"] = frame["shape"].map(tuple)
    frame.attrs["environment"] = next((content.get("environment", {}) for content in saved.values()), {})
    return frame


def as_csv(records: list[dict[str, Any]]) -> str:
    def inert(value: Any) -> Any:
        value = " ".join(map(str, value)) if isinstance(value, list) else value
        # A spreadsheet would run it as a formula.
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value

    return pd.DataFrame(records).map(inert).to_csv(index=False)
