import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
import triton
from packaging.version import Version

import normlab
from normlab.cli.main import main

ROOT = Path(__file__).parents[1]
SMALL = "4,8,96"
AS_GIVEN = {"vary": "layouts,calls"}  # for a test kernel that is only meant for its example
with_block_pointers = pytest.mark.skipif(
    Version(triton.__version__) >= Version("3.9"), reason="Triton 3.9 has no block pointers"
)


def target(file, name):
    return f"{ROOT / 'tests' / 'targets' / file}.py:{name}"


def kinds(results):
    return [finding.kind for finding in results.faults]


def parameter_flags(parameters):
    return [word for name, value in parameters.items() for word in ("-p", name, value)]


def cli(*arguments):
    """The command, in this process, so that it shares the tests' worker."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        return main([str(argument) for argument in arguments])
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def start(*arguments, before=lambda: None, **options):
    command = [sys.executable, "-m", "normlab", *map(str, arguments)]
    # Tests that run as a shell's background job would pass on their deafness to Ctrl-C and hang-ups.
    options["preexec_fn"] = lambda: (
        [signal.signal(each, signal.SIG_DFL) for each in (signal.SIGINT, signal.SIGHUP)],
        before(),
    )
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def pid_written_to(path):
    wait_until(lambda: path.exists() and path.read_text())
    return int(path.read_text())


def write_notebook(path, *sources, parameters="size = 1"):
    cells = [nbformat.v4.new_markdown_cell(f"# About {path.stem}")]
    cells.append(nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]}))
    cells += [nbformat.v4.new_code_cell(source) for source in sources]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
    return path


# What report.finish() leaves, without the seconds that a worker takes to start.
WRITE_DATA = """
import json, os
with open(os.environ["NORMLAB_DATA_FILE"], "w") as file:
    json.dump({"format": 1, "measurements": [], "findings": []}, file)
"""


def one_line(capsys):
    """What a refused command said."""
    (line,) = capsys.readouterr().err.splitlines()
    return line


def environment(**changes):
    return os.environ | {name: str(value) for name, value in changes.items()}


def check_op(file, name, op=None, **options):
    """With the reference and the example that stand beside it as OP_reference and OP_example."""
    code = {role: target(file, f"{op or name}_{role}") for role in ("reference", "example")}
    return normlab.check(target(file, name), **code | AS_GIVEN | options)
