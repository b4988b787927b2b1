"""Executes one notebook with papermill, in this Python, within a time limit."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from papermill.exceptions import PapermillExecutionError
from tqdm import tqdm

from normlab.core.privacy import scrub
from normlab.publish.batch import Run
from normlab.publish.relay import InnerProgress, Printed
from normlab.publish.report import DATA_FILE_VARIABLE


@contextmanager
def _own_kernel(run: Run, staging: Path, expired: threading.Event) -> Iterator[AsyncKernelManager]:
    # With no kernel folders, python3 is this Python and not whichever one a kernelspec names.
    manager = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    manager.transport = "ipc"
    sockets = Path(os.environ.get("XDG_RUNTIME_DIR", "/tmp")) / f"normlab-kernel-{os.getpid()}"
    manager.ip = str(sockets)  # a socket's path must be short, and the staging folder's may not be

    def kill() -> None:
        with suppress(ProcessLookupError):
            if pid := getattr(manager.provisioner, "pid", None):
                os.kill(pid, signal.SIGKILL)

    def expire() -> None:
        expired.set()
        kill()

    timer = threading.Timer(run.timeout, expire)
    timer.daemon = True
    timer.start()
    os.environ[DATA_FILE_VARIABLE] = str(staging / f"{run.name}.json")
    try:
        yield manager
    finally:
        timer.cancel()
        del os.environ[DATA_FILE_VARIABLE]
        if getattr(manager.provisioner, "process", None):
            kill()
        manager.cleanup_ipc_files()
        manager.cleanup_connection_file()


def _shareable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item if key == "image/png" else _shareable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shareable(item) for item in value]
    return scrub(value) if isinstance(value, str) else value


def tidied(notebook: Any) -> Any:
    """Without paths, progress bars and papermill's bookkeeping."""
    notebook.metadata.pop("papermill", None)
    notebook.cells = [
        cell for cell in notebook.cells if "papermill-error-cell-tag" not in cell.metadata.get("tags", [])
    ]
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if "\r" not in output.get("text", "")]
    return nbformat.from_dict(_shareable(notebook))


def execute(run: Run, staging: Path, bar: tqdm) -> tuple[Any, str | None]:
    """The executed notebook, and why it failed if it did. Its data file is left in `staging`."""
    output, expired, error = staging / f"{run.name}.ipynb", threading.Event(), None
    parameters = {
        name: list(value) if isinstance(value, tuple) else value for name, value in run.parameters.items()
    }
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    try:
        with _own_kernel(run, staging, expired) as manager:
            options = {"kernel_name": "python3", "progress_bar": False, "request_save_on_cell_execute": False}
            options |= {"stdout_file": Printed(run.name), "stderr_file": InnerProgress(run.name, bar)}
            papermill.execute_notebook(
                run.notebook, output, parameters, km=manager, start_timeout=120, **options
            )
    except PapermillExecutionError as raised:
        error = f"it raised {raised.ename}: {raised.evalue}"
    except DeadKernelError:
        error = "its kernel died"
    except Exception as other:
        error = f"it could not be run: {type(other).__name__}: {other}"
    if error and expired.is_set():
        error = f"it did not finish within {run.timeout:g} s"
    # sys.exit(0) skips the remaining cells and looks like success.
    if not error and not (staging / f"{run.name}.json").exists():
        error = "it ended without calling report.finish()"
    notebook = nbformat.read(output, as_version=4) if output.exists() else nbformat.v4.new_notebook()
    return tidied(notebook), error and scrub(" ".join(error.split()))[:500]
