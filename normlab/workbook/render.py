"""Renders a batch into a results folder."""

import base64
import shlex
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import nbformat

from normlab.core.files import write_whole
from normlab.core.privacy import scrub
from normlab.params import paths
from normlab.report.progress import progress
from normlab.report.records import strict
from normlab.session.session import Session
from normlab.session.sources import is_unchanged
from normlab.workbook import data, pages, scheduling
from normlab.workbook.batch import Run
from normlab.workbook.execution import Executed
from normlab.workbook.folder import Folder, default_name, refuse_foreign
from normlab.workbook.provenance import commit
from normlab.workbook.staleness import loaded_files, run_fingerprint

SHARED_TABLES = ("releases", "other_drops")  # the indexes of other folders look for these


def _write_files(executed: Executed, record: dict[str, Any], staging: Path) -> dict[str, Any]:
    run, notebook, error, seconds = executed
    record = record | {
        "title": pages.title_of(notebook) or run.name,
        "status": "failed" if error else "ok",
        "error": error,
        "seconds": round(seconds, 1),
        "finished": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
    }
    content: dict[str, Any] = {}
    if error:
        (staging / f"{run.name}.json").unlink(missing_ok=True)
    else:
        content = data.read(staging / f"{run.name}.json")
        record["tables"] = [name for name in SHARED_TABLES if content.get(name)]
        if content["measurements"]:
            write_whole(staging / f"{run.name}.csv", data.as_csv(content["measurements"]))
        if figure := pages.key_figure(notebook):
            write_whole(staging / f"{run.name}.png", base64.b64decode(figure["png"]))
            record["figure"] = figure["alt"]
    write_whole(staging / f"{run.name}.html", pages.notebook_page(notebook, record, content))
    pages.put_findings_first(notebook, record, content)
    nbformat.write(notebook, staging / f"{run.name}.ipynb")
    return record


def _fingerprint(run: Run, environment: dict[str, Any]) -> str:
    with paths.searching(*run.folders):
        return run_fingerprint(run, environment)


def _shareable(command: str) -> str:
    """Word by word, and once the results folder exists, so that a path with a space is cut whole."""
    return shlex.join(map(scrub, shlex.split(command)))


def render(
    runs: list[Run], out: Path | None, resume: bool, command: str
) -> tuple[Path, list[dict[str, Any]]]:
    """The folder, and the record of each run."""
    if out:
        refuse_foreign(out)
    with closing(Session()) as session:
        environment = session.environment
    folder = Folder(out or Path("results") / default_name(environment))
    source = commit()
    records: dict[str, dict[str, Any]] = {
        run.name: {"name": run.name, "title": run.name, "status": "not run"}
        | {"parameters": strict(run.parameters), "environment": environment}
        | {"fingerprint": _fingerprint(run, environment), "commit": source}
        for run in runs
    }
    with folder.staging() as staging:
        for record in records.values():
            record["command"] = _shareable(command)
        due = [
            run
            for run in runs
            if not (resume and folder.is_current(run.name, records[run.name]["fingerprint"]))
            or not is_unchanged(loaded_files(folder.path, run.name))
        ]
        # Marked first, so that the index stays true wherever the render is stopped.
        for run in runs:
            folder.runs[run.name] = folder.runs.get(run.name, records[run.name]) | {"overdue": run in due}
        folder.save()
        pages.write_index(folder)
        with (
            progress(None, "notebooks", total=len(due), unit="notebook", delay=0) as bar,
            closing(scheduling.executed(due, staging, bar, environment)) as endings,
        ):
            for executed in endings:
                folder.accept(_write_files(executed, records[executed.run.name], staging), staging)
                listing = staging / f"{executed.run.name}.loaded"
                write_whole(loaded_files(folder.path, executed.run.name), listing.read_bytes())
                pages.write_index(folder)
                bar.update()
    return folder.path, [folder.runs[run.name] | {"reused": run not in due} for run in runs]
