"""Executes one notebook with papermill, in this Python, within a time limit."""

import errno
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from papermill.exceptions import PapermillExecutionError
from tqdm import tqdm

from normlab.core.cleanup import SCRATCH_VARIABLE, ScratchFolder
from normlab.core.privacy import scrub
from normlab.params import paths
from normlab.report.progress import RELAY_VARIABLE
from normlab.session.pool import WORKERS_VARIABLE
from normlab.session.sources import LIST_VARIABLE
from normlab.workbook.batch import Run
from normlab.workbook.relay import InnerProgress, Printed
from normlab.workbook.report import DATA_FILE_VARIABLE

_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Executed(NamedTuple):
    run: Run
    notebook: Any
    error: str | None
    seconds: float


def _kernel_variables(
    run: Run, staging: Path, scratch: str, bar: tqdm, workers: int | None
) -> dict[str, str]:
    own = {DATA_FILE_VARIABLE: str(staging / f"{run.name}.json"), SCRATCH_VARIABLE: scratch}
    own[LIST_VARIABLE] = str(staging / f"{run.name}.loaded")
    relay = {} if bar.disable else {RELAY_VARIABLE: "1"}
    limit = {WORKERS_VARIABLE: str(workers)} if workers else {}
    return os.environ | paths.search_variable(*run.folders) | own | relay | limit


def _importing_from(folder: Path) -> str:
    """A kernel's argument. As in JupyterLab, the folder comes after Python's own modules."""
    code = f"import sys; sys.path.insert(sys.path.index(''), {str(folder)!r}); del sys"
    return f"--IPKernelApp.exec_lines={[code]!r}"


@contextmanager
def _own_kernel(variables: dict[str, str], must_end: Callable[[], bool]) -> Iterator[AsyncKernelManager]:
    # With no kernel folders, python3 is this Python and not whichever one a kernelspec names.
    manager = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    manager.start_kernel = partial(manager.start_kernel, env=variables)  # type: ignore[method-assign]
    manager.transport = "ipc"
    sockets = ScratchFolder(os.environ.get("XDG_RUNTIME_DIR", "/tmp"))  # their paths must be short
    manager.ip = f"{sockets.name}/kernel"
    manager.connection_file = f"{sockets.name}/kernel.json"

    ended = threading.Event()

    def kill() -> None:
        if process := getattr(manager.provisioner, "process", None):
            process.kill()
            process.wait()

    def watch() -> None:
        while not ended.wait(0.1):
            if must_end():
                kill()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield manager
    finally:
        ended.set()
        kill()
        sockets.cleanup()


def _shareable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item if key == "image/png" else _shareable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shareable(item) for item in value]
    return scrub(value) if isinstance(value, str) else value


def _as_last_shown(text: str) -> str:
    """A shell command's lines end in \\r\\n, and a progress bar returns to the start of its line."""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))


def tidied(notebook: Any) -> Any:
    """Without paths, progress bars and papermill's bookkeeping."""
    notebook.metadata.pop("papermill", None)
    notebook.cells = [
        cell for cell in notebook.cells if "papermill-error-cell-tag" not in cell.metadata.get("tags", [])
    ]
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            for output in cell.outputs:
                if output.get("name") == "stdout":
                    output.text = _as_last_shown(output.text)
            cell.outputs = [
                output
                for output in cell.outputs
                if "\r" not in output.get("text", "") and output.get("data", True)
            ]
    return nbformat.from_dict(_shareable(notebook))


def _without_fields(path: Path) -> str:
    """papermill takes braces in a path for the name of a parameter."""
    return str(path).replace("{", "{{").replace("}", "}}")


def execute(run: Run, staging: Path, bar: tqdm, stop: threading.Event, workers: int | None) -> Executed:
    """Its data file is left in `staging`. Setting `stop`, from another thread, kills its kernel."""
    output, started, error = staging / f"{run.name}.ipynb", time.monotonic(), None
    bar.set_postfix_str(run.name)
    output.with_suffix(".loaded").write_text("")

    def must_end() -> bool:
        return stop.is_set() or time.monotonic() > started + run.timeout

    parameters = {
        name: list(value) if isinstance(value, tuple) else value for name, value in run.parameters.items()
    }
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    try:
        with (
            ScratchFolder() as scratch,
            _own_kernel(_kernel_variables(run, staging, scratch, bar, workers), must_end) as manager,
        ):
            options = {"kernel_name": "python3", "progress_bar": False, "request_save_on_cell_execute": False}
            options |= {"stdout_file": Printed(run.name), "stderr_file": InnerProgress(run.name, bar)}
            options |= {"extra_arguments": [_importing_from(run.notebook.parent)]}
            source, target = (_without_fields(each) for each in (run.notebook, output))
            papermill.execute_notebook(source, target, parameters, km=manager, start_timeout=120, **options)
    except PapermillExecutionError as raised:
        error = f"it raised {raised.ename}: {raised.evalue}"
    except DeadKernelError:
        error = "its kernel died"
    except Exception as other:
        if isinstance(other, OSError) and other.errno in _DISK_IS_FULL:
            raise  # no fault of the notebook's, whose last result must stay
        error = f"it could not be run: {type(other).__name__}: {other}"
    if error and must_end():
        error = f"it did not finish within {run.timeout:g} s"
    # sys.exit(0) skips the remaining cells and looks like success.
    if not error and not (staging / f"{run.name}.json").exists():
        error = "it ended without calling report.finish()"
    notebook = nbformat.read(output, as_version=4) if output.exists() else nbformat.v4.new_notebook()
    error = error and scrub(" ".join(error.split()))[:500]
    return Executed(run, tidied(notebook), error, time.monotonic() - started)
