"""What each command does, once its arguments are read. Each gives the exit code."""

import os
import shlex
import shutil
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd

from normlab.core.errors import UsageError
from normlab.core.files import write_whole
from normlab.core.finding import Finding
from normlab.publish import batch, data
from normlab.publish.diff import changes
from normlab.session import scripts
from normlab.show import display
from normlab.show.records import hardware
from normlab.show.results import Results
from normlab.studies import auditing, checking, watching

MAX_LISTED = 25


def _refuse_unwritable(path: Path | None) -> None:
    if path and (path.is_dir() or not os.access(path.resolve().parent, os.W_OK)):
        raise UsageError(f"--json: {path} cannot be written; name a file in a folder that exists")


def _save_scripts(faults: list[Finding], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    counts: Counter[str] = Counter()
    for finding in faults:
        if finding.script:
            counts[finding.kind] += 1
            number = f"_{counts[finding.kind]}" if counts[finding.kind] > 1 else ""
            write_whole(folder / f"reproduce_{finding.kind.replace('-', '_')}{number}.py", finding.script)


def _exit_code(results: Results, strict: bool) -> int:
    # A target that only ever raised or crashed has no result to be wrong about, unless it was caught
    # straying.
    kinds = {finding.kind for finding in results.faults} - {"target-error"}
    is_convicted = "out-of-bounds" in kinds or (kinds and any(each.ran for each in results))
    if results.unchecked and not is_convicted:
        raise UsageError(display.printable(results.unchecked))
    if results.faults:
        return 1
    if strict and results.unjudged:
        raise UsageError(display.printable(" ".join(results.unjudged)))
    return 0


def _given(arguments: Namespace, names: list[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _report(results: Results, arguments: Namespace) -> None:
    print(f"{hardware(results.environment)}\n\n{results!r}")
    if arguments.json:
        data.write(arguments.json, data.document(results.environment, [results]))
    if arguments.scripts:
        _save_scripts(results.faults, arguments.scripts)
    elif any(finding.script for finding in results.faults):
        print("Add --scripts DIR to save a script that reproduces each fault.")


def check(arguments: Namespace) -> int:
    _refuse_unwritable(arguments.json)
    names = ["op", "dtypes", "shape", "modes", "eps", "seed", "layer", "huge", "timeout", "backward"]
    names += ["reference", "example", "allow", "parameter_dtype", "autocast"]
    results = checking.check(arguments.target, input_file=arguments.input, **_given(arguments, names))
    _report(results, arguments)
    return _exit_code(results, strict=arguments.strict or bool(arguments.reference))


def audit(arguments: Namespace) -> int:
    _refuse_unwritable(arguments.json)
    results = auditing.audit(
        arguments.model, **_given(arguments, ["modes", "backward", "allow", "seed", "timeout"])
    )
    _report(results, arguments)
    return _exit_code(results, strict=True)


def _status(record: dict[str, Any]) -> str:
    """Not "ok", which would read as a verdict on the target."""
    return "up to date" if record["reused"] else "rendered" if record["status"] == "ok" else record["status"]


def render(arguments: Namespace) -> int:
    runs = batch.selected(
        batch.read_batch(arguments.batch or batch.own_notebooks() / "batch.yaml"), arguments.only
    )
    runs = batch.overridden(runs, dict(arguments.p))
    if arguments.help_notebook:
        for notebook in dict.fromkeys(run.notebook for run in runs):
            print(notebook.stem, *batch.parameter_cells(notebook), "", sep="\n")
        return 0
    from normlab.publish.render import render as render_runs  # papermill and nbconvert are slow to import

    path, records = render_runs(runs, arguments.out, arguments.resume, arguments.line)
    rows = [
        {"run": record["name"], "status": _status(record)}
        | {"seconds": record["seconds"], "": record["error"]}
        for record in records
    ]
    print(f"{display.table(pd.DataFrame(rows))!r}\n\nThe findings are in {path / 'index.html'}")
    return 0 if all(record["status"] == "ok" for record in records) else 2


def diff(arguments: Namespace) -> int:
    found = changes(arguments.old, arguments.new)
    for topic in dict.fromkeys(change.topic for change in found):
        listed = sorted(
            (change for change in found if change.topic == topic), key=lambda c: not c.is_regression
        )
        print(topic)
        for change in listed[:MAX_LISTED]:
            print(f"  {'WORSE  ' * change.is_regression}{display.printable(change.text)}")
        print(f"  and {len(listed) - MAX_LISTED} more\n" if len(listed) > MAX_LISTED else "")
    regressions = sum(change.is_regression for change in found)
    print(f"Regressions: {regressions}." if found else "Nothing changed beyond noise.")
    return 1 if regressions else 0


def notebooks(arguments: Namespace) -> int:
    files = sorted(path for path in batch.own_notebooks().iterdir() if path.suffix in (".ipynb", ".yaml"))
    if taken := [file.name for file in files if (arguments.folder / file.name).exists()]:
        raise UsageError(
            f"{arguments.folder} already has {taken[0]}; nothing was copied, so choose another folder"
        )
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copyfile(file, arguments.folder / file.name)
    print(f"Copied {len(files)} files. Open them with: jupyter lab {shlex.quote(str(arguments.folder))}")
    return 0


def emulate(arguments: Namespace) -> int:
    run = scripts.run(arguments.script)
    if run.was_interrupted or run.status < 0:
        raise UsageError(run.failure)
    return run.status


def watch(arguments: Namespace) -> int:
    _refuse_unwritable(arguments.json)
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words:
        raise UsageError("name a script to watch")
    results = watching.watch(words[0], words[1:], arguments.mode)
    if arguments.json:  # first, since whatever read the script's output may have closed the pipe
        data.write(arguments.json, data.document(results.environment, [results]))
    print(f"\n{hardware(results.environment)}\n\n{results!r}", flush=True)
    if results.unchecked:
        raise UsageError(display.printable(results.unchecked))
    return 1 if results.faults else 0


COMMANDS = {command.__name__: command for command in (check, audit, render, diff, notebooks, emulate, watch)}
