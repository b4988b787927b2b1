"""Reads and writes the data files: one strict JSON object for each notebook or check."""

import json
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from normlab.core.errors import UsageError
from normlab.core.files import read_at_most, write_whole
from normlab.core.finding import Finding, listed
from normlab.core.privacy import public_path
from normlab.report.records import finding_record, measurement_records, strict
from normlab.report.results import Results
from normlab.report.wording import SPECIMEN_PREFIX
from normlab.workbook import migration, schema

FORMAT = 1
MANIFEST = "normlab.json"  # marks a folder as one that `render` made, and lists its runs
_OLD_EXAMPLE = "The example kernel, with its planted fault. Fault: padding-in-variance"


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
        seen = {_identity(finding): finding for finding in each.findings if finding.seen_in == "values"}
        findings = [seen.get(_identity(finding), finding) for finding in findings]  # better than evidence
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


def _whole_number(text: str) -> int:
    if abs(number := int(text)) > sys.float_info.max:  # pandas cannot hold it
        raise ValueError(f"the number {text[:20]}... is too large")
    return number


def _read(path: Path, fields: dict[str, schema.Field]) -> dict[str, Any]:
    name = public_path(path)
    try:
        content = json.loads(read_at_most(path, schema.MAX_MEBIBYTES), parse_int=_whole_number)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} cannot be read: {error}") from None
    if not isinstance(content, dict) or type(content.get("format")) is not int or content["format"] < 1:
        raise UsageError(f"{name} is not a normlab data file: it has no format number")
    if content["format"] > FORMAT:
        raise UsageError(
            f"{name} has format {content['format']}, and this normlab reads up to {FORMAT}; upgrade it"
        )
    try:
        schema.check(content, fields)
    except UsageError as error:
        raise UsageError(f"{name} is not a normlab data file: {error}") from None
    return migration.with_swallowed(content)


def read(path: Path) -> dict[str, Any]:
    return _read(path, schema.MANIFEST if path.name == MANIFEST else schema.DOCUMENT)


def documents(path: str | Path) -> dict[str, dict[str, Any]]:
    """The data of each finished run in a results folder, or that of one file."""
    path = Path(path)
    if not path.is_dir():
        return {"": _read(path, schema.DOCUMENT)}
    if not (path / MANIFEST).is_file():
        raise UsageError(f"{public_path(path)} is not a results folder: it has no {MANIFEST}")
    finished = [run["name"] for run in read(path / MANIFEST)["runs"] if run["status"] == "ok"]
    return {name: _read(path / f"{name}.json", schema.DOCUMENT) for name in finished}


def unplanted(content: dict[str, Any], part: str) -> list[dict[str, Any]]:
    """A data file's measurements or findings, without the demonstrations."""
    # Files from before the key `planted` mark the example kernel only in their conclusions.
    is_old_example = any(text.startswith(_OLD_EXAMPLE) for text in content.get("conclusions", []))
    planted = content.get("planted", ["notebook_cell.py:my_norm"] * is_old_example)
    records = (each for each in content.get(part, []) if each["target"] not in planted)
    return [each for each in records if not each["target"].startswith(SPECIMEN_PREFIX)]


def _listed_runs(path: Path) -> list[dict[str, Any]]:
    """Those of a results folder, or the one that a file in such a folder belongs to."""
    if path.is_dir():
        return read(path / MANIFEST)["runs"]
    try:
        return [run for run in read(path.parent / MANIFEST)["runs"] if path.name == f"{run['name']}.json"]
    except UsageError:  # the file stands alone
        return []


def _doubts(path: Path) -> list[str]:
    runs, doubts = _listed_runs(path), []
    if old := [run["name"] for run in runs if run["status"] == "ok" and run.get("overdue")]:
        doubts.append(
            f"The rows of {listed(old)} are from before the latest render, which was interrupted. "
            "Finish it with normlab render --resume."
        )
    if absent := [run["name"] for run in runs if run["status"] != "ok"]:
        doubts.append(f"There are no rows of {listed(absent)}, which failed or did not run.")
    return doubts


def load(path: str | Path, part: str = "measurements") -> pd.DataFrame:
    """Saved results as one table. `part` may also be "findings", "probes", "gaps", "releases" or "speed"."""
    path = Path(path).expanduser()
    saved = documents(path)
    for doubt in _doubts(path):
        warnings.warn(doubt, stacklevel=2)
    if not all(isinstance(content.get(part, []), list) for content in saved.values()):
        raise UsageError(f"{part} is not a table in {public_path(path)}")
    rows = [
        {"run": name} | (row if isinstance(row, dict) else {part: row})
        for name, content in saved.items()
        for row in content.get(part, [])
    ]
    frame = pd.DataFrame(rows)
    if "shape" in frame:
        frame["shape"] = frame["shape"].map(lambda shape: tuple(shape) if isinstance(shape, list) else shape)
    frame.attrs["environment"] = next((content.get("environment", {}) for content in saved.values()), {})
    return frame


def as_csv(records: list[dict[str, Any]]) -> str:
    def inert(value: Any) -> Any:
        value = " ".join(map(str, value)) if isinstance(value, list) else value
        # A spreadsheet would run it as a formula.
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value

    return pd.DataFrame(records).map(inert).to_csv(index=False)
