"""What each command does, once its arguments are read. Each gives the exit code."""

import os
import runpy
import shlex
import shutil
import traceback
from argparse import Namespace
from pathlib import Path
from typing import Any

import pandas as pd

from normlab.core.errors import UsageError
from normlab.core.files import write_whole
from normlab.publish import batch, data
from normlab.publish.diff import changes
from normlab.show import display
from normlab.show.records import hardware
from normlab.studies import checking

MAX_LISTED = 25


def check(arguments: Namespace) -> int:
    if arguments.json and (
        arguments.json.is_dir() or not os.access(arguments.json.resolve().parent, os.W_OK)
    ):
        raise UsageError(f"--json: {arguments.json} cannot be written; name a file in a folder that exists")
    options = {name: getattr(arguments, name) for name in ("op", "dtypes", "shape", "modes", "eps", "seed")}
    options |= {name: getattr(arguments, name) for name in ("layer", "huge", "timeout", "backward")}
    results = checking.check(arguments.target, input_file=arguments.input, **options)
    print(f"{hardware(results.environment)}\n\n{results!r}")
    if arguments.json:
        data.write(arguments.json, data.document(results.environment, [results]))
    if arguments.scripts:
        arguments.scripts.mkdir(parents=True, exist_ok=True)
        for finding in results.faults:
            if finding.script:
                write_whole(
                    arguments.scripts / f"reproduce_{finding.kind.replace('-', '_')}.py", finding.script
                )
    elif any(finding.script for finding in results.faults):
        print("Add --scripts DIR to save a script that reproduces each fault.")
    if results.unchecked and not (results.faults and any(seen.ran for seen in results)):
        raise UsageError(display.printable(results.unchecked))
    return 1 if results.faults else 0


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
    script: Path = arguments.script
    if not script.is_file():
        raise UsageError(f"script {script} does not exist")
    os.environ["TRITON_INTERPRET"] = "0"
    import torch

    from normlab.worker.internals import compiler, emulation

    if not torch.cuda.is_available():
        emulation.enable()
        compiler.configure()
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception:
        traceback.print_exc()
        return 1
    return 0
