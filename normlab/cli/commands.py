"""What each command does, once its arguments are read. Each gives the exit code."""

import shlex
import sys
from argparse import Namespace
from contextlib import ExitStack, suppress
from typing import Any, TextIO

import pandas as pd

from normlab.cli import outputs
from normlab.core.errors import UsageError
from normlab.core.files import descriptor, write_whole
from normlab.report import display
from normlab.report.records import hardware
from normlab.report.results import Results
from normlab.report.terminal import say
from normlab.session import scripts
from normlab.studies import auditing, checking, diagnosing, judging, watching
from normlab.workbook import batch, data
from normlab.workbook.diff import changes

MAX_LISTED = 25


def _exit_code(results: Results, strict: bool) -> int:
    # A target that only ever raised or crashed has no result to be wrong about, unless it was caught
    # straying.
    kinds = {finding.kind for finding in results.faults} - {"target-error"}
    is_convicted = kinds & {"out-of-bounds", "index-overflow"} or (
        kinds and any(each.ran for each in results)
    )
    if results.unchecked and not is_convicted:
        raise UsageError(display.printable(results.unchecked))
    if results.faults:
        return 1
    if strict and results.unjudged:
        raise UsageError(display.printable(" ".join(results.unjudged)))
    return 0


def _given(arguments: Namespace, names: list[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _report_stream(arguments: Namespace) -> TextIO:
    """With the JSON on stdout, the report makes way, so that the JSON can be piped."""
    return sys.stderr if arguments.json and descriptor(arguments.json) == 1 else sys.stdout


def _save(results: Results, arguments: Namespace) -> None:
    if arguments.scripts:
        outputs.save_scripts(results.faults, arguments.scripts)
    if arguments.json:
        with suppress(BrokenPipeError):
            data.write(arguments.json, data.document(results.environment, [results]))


def _report(results: Results, arguments: Namespace, before: str = "") -> None:
    text = f"{before}{results!r}\n\n{hardware(results.environment)}"
    if not arguments.scripts and any(finding.script for finding in results.faults):
        text += "\nAdd --scripts DIR to save a script that reproduces each fault."
    try:
        say(text, _report_stream(arguments))
    finally:  # a log that cannot be written must not cost the files too
        _save(results, arguments)


def check(arguments: Namespace) -> int:
    names = ["op", "dtypes", "shape", "modes", "eps", "seed", "layer", "huge", "timeout", "backward"]
    names += ["reference", "example", "allow", "parameter_dtype", "autocast", "vary", "effort"]
    results = checking.check(arguments.target, input_file=arguments.input, **_given(arguments, names))
    _report(results, arguments)
    return _exit_code(results, arguments.strict)


def audit(arguments: Namespace) -> int:
    results = auditing.audit(
        arguments.model,
        **_given(arguments, ["modes", "reference", "vary", "backward", "allow", "seed", "timeout"]),
    )
    _report(results, arguments)
    return _exit_code(results, arguments.strict)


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
            say("\n".join([notebook.stem, *batch.parameter_cells(notebook), ""]), sys.stdout)
        return 0
    from normlab.workbook.render import render as render_runs  # papermill and nbconvert are slow to import

    path, records = render_runs(runs, arguments.out, arguments.resume, arguments.line)
    rows = [
        {"run": record["name"], "status": _status(record)}
        | {"seconds": record["seconds"], "": record["error"]}
        for record in records
    ]
    say(f"{display.table(pd.DataFrame(rows))!r}\n\nThe findings are in {path / 'index.html'}", sys.stdout)
    return 0 if all(record["status"] == "ok" for record in records) else 2


def diff(arguments: Namespace) -> int:
    found = changes(arguments.old, arguments.new)
    lines = []
    for topic in dict.fromkeys(change.topic for change in found):
        listed = sorted(
            (change for change in found if change.topic == topic), key=lambda c: not c.is_regression
        )
        lines.append(topic)
        for change in listed[:MAX_LISTED]:
            lines.append(f"  {'WORSE  ' * change.is_regression}{display.printable(change.text)}")
        lines.append(f"  and {len(listed) - MAX_LISTED} more\n" if len(listed) > MAX_LISTED else "")
    regressions = sum(change.is_regression for change in found)
    lines.append(f"Regressions: {regressions}." if found else "Nothing changed beyond noise.")
    say("\n".join(lines), sys.stdout)
    return 1 if regressions else 0


def notebooks(arguments: Namespace) -> int:
    files = sorted(path for path in batch.own_notebooks().iterdir() if path.suffix in (".ipynb", ".yaml"))
    if taken := [file.name for file in files if (arguments.folder / file.name).exists()]:
        raise UsageError(
            f"{arguments.folder} already has {taken[0]}; nothing was copied, so choose another folder"
        )
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as undo:  # some of the files would have the next try refused
        for file in files:
            write_whole(arguments.folder / file.name, file.read_bytes())
            undo.callback((arguments.folder / file.name).unlink)
        undo.pop_all()
    folder = shlex.quote(str(arguments.folder))
    say(f"Copied {len(files)} files. Open them with: jupyter lab {folder}", sys.stdout)
    return 0


def _without_dashes(words: list[str]) -> list[str]:
    return words[1:] if words[:1] == ["--"] else words


def emulate(arguments: Namespace) -> int:
    words = (
        _without_dashes(arguments.words) if arguments.module is None else arguments.module + arguments.words
    )
    if not words:
        raise UsageError("name a script to run, or a module with -m")
    run = scripts.run(words[0], words[1:], is_module=arguments.module is not None)
    if run.was_interrupted or run.status < 0:
        raise UsageError(run.failure)
    return run.status


def watch(arguments: Namespace) -> int:
    words = _without_dashes(arguments.words)
    if not words:
        raise UsageError("name a script to watch")
    results = watching.watch(words[0], words[1:], arguments.mode)
    _report(results, arguments, before="\n")
    if results.unchecked:
        raise UsageError(display.printable(results.unchecked))
    return 1 if results.faults else 0


def doctor(arguments: Namespace) -> int:
    diagnosis, environment = diagnosing.doctor(arguments.mode), judging.environment()
    if arguments.json:
        content = data.document(environment, [], releases=diagnosis.cells, conclusions=diagnosis.sentences)
        data.write(arguments.json, content | {"gaps": [diagnosis.unjudged] * bool(diagnosis.unjudged)})
    say(f"{hardware(environment)}\n\n{diagnosis!r}", _report_stream(arguments))
    if diagnosis.unjudged and not diagnosis.is_broken:
        raise UsageError(display.printable(diagnosis.unjudged))
    return 1 if diagnosis.is_broken else 0


COMMANDS = {
    command.__name__: command for command in (check, audit, render, diff, notebooks, emulate, watch, doctor)
}
