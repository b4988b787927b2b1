"""What a command leaves behind when it ends, is interrupted, is killed or finds the disk full."""

import os
import pty
import resource
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress

import psutil
import pytest
from jupyter_client import run_kernel

from helpers import (
    WRITE_DATA,
    cli,
    environment,
    one_line,
    pid_written_to,
    start,
    wait_until,
    write_notebook,
)
from normlab.report.progress import progress, steps
from normlab.workbook.folder import Folder

HANGING = """\
import os, subprocess, time

def hang(*_):
    subprocess.Popen(["sleep", "600"])
    with open(os.environ["PID_FILE"], "w") as file:
        file.write(str(os.getpid()))
    time.sleep(600)

def norm(x, weight, bias, eps):
    hang()
"""
WAITING = "import os, time; open(os.environ['PID_FILE'], 'w').write(str(os.getpid())); time.sleep(600)"
COMMANDS = {
    "check": ["check", "hanging.py:norm"],
    "audit": ["audit", "hanging.py:hang"],
    "render": ["render", "hanging.ipynb", "--out", "out"],
    "emulate": ["emulate", "waiting.py"],
}


def processes_with(marker):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("PID_FILE") == str(marker):
                found.append(process.cmdline())
    return found


@pytest.mark.parametrize(
    ("command", "number"),
    [
        ("emulate", signal.SIGINT),
        *(
            pytest.param(*ending, marks=pytest.mark.long)
            for ending in [
                ("check", signal.SIGINT),
                ("check", signal.SIGKILL),
                ("audit", signal.SIGHUP),
                ("render", signal.SIGINT),
                ("render", signal.SIGTERM),
                ("render", signal.SIGKILL),
                ("emulate", signal.SIGKILL),
            ]
        ),
    ],
)
def test_a_stopped_command_prints_one_line_and_leaves_nothing(tmp_path, tmp_path_factory, command, number):
    (tmp_path / "hanging.py").write_text(HANGING)
    (tmp_path / "waiting.py").write_text(WAITING)
    write_notebook(tmp_path / "hanging.ipynb", "import hanging, normlab; normlab.check(hanging.norm)")
    scratch, marker = tmp_path_factory.mktemp("t"), tmp_path / "pid"
    variables = environment(TMPDIR=scratch, XDG_RUNTIME_DIR=scratch, PID_FILE=marker)
    with start(*COMMANDS[command], cwd=tmp_path, env=variables, start_new_session=True) as process:
        pid_written_to(marker)
        assert processes_with(marker) and any(scratch.glob("normlab-*"))
        process.send_signal(number)
        printed = process.communicate(timeout=60)[0]
    if number != signal.SIGKILL:
        assert process.returncode == 2 and len(printed.splitlines()) == 1 and "interrupted" in printed
        assert not list(scratch.glob("normlab-*")) and not (tmp_path / "out" / ".staging").exists()
    wait_until(lambda: not processes_with(marker), 15)
    assert [path.name for path in scratch.iterdir() if "torchinductor" not in path.name] == []


@contextmanager
def files_limited_to(size):
    """A write past the limit fails as it would on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_does_not_lock_a_new_results_folder(tmp_path):
    with files_limited_to(4), pytest.raises(OSError, match="normlab.json"), Folder(tmp_path).staging():
        pass
    assert not list(tmp_path.iterdir())
    (tmp_path / ".normlab.json.part").write_text("{")  # as when the process is killed instead
    with Folder(tmp_path).staging():
        pass
    assert os.listdir(tmp_path) == ["normlab.json"]


@pytest.mark.long
def test_a_full_disk_stops_a_render_and_keeps_the_last_result(tmp_path, capsys):
    notebook = write_notebook(tmp_path / "a.ipynb", "print('word ' * size)", WRITE_DATA)
    arguments = ["render", notebook, "--out", tmp_path / "out", "-p", "size"]
    assert cli(*arguments, 1) == 0
    page = (tmp_path / "out" / "a.html").read_text()
    with files_limited_to(2**21):
        assert cli(*arguments, 2**19) == 2
    assert "File too large" in capsys.readouterr().err.splitlines()[-1]
    assert (tmp_path / "out" / "a.html").read_text() == page
    assert cli(*arguments, 2, "--resume") == 0


@pytest.mark.long
def test_render_reaps_its_kernel(tmp_path):
    telling = f"import os; open({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid()))"
    assert (
        cli("render", write_notebook(tmp_path / "a.ipynb", telling, WRITE_DATA), "--out", tmp_path / "out")
        == 0
    )
    assert not psutil.pid_exists(pid_written_to(tmp_path / "pid"))


def test_a_full_disk_does_not_lock_the_folder_of_copied_notebooks(tmp_path, capsys):
    assert cli("notebooks", tmp_path / "whole") == 0
    with files_limited_to(max(file.stat().st_size for file in (tmp_path / "whole").iterdir()) - 1):
        assert cli("notebooks", tmp_path / "mine") == 2
    assert "File too large" in one_line(capsys)
    assert cli("notebooks", tmp_path / "mine") == 0


def test_a_bar_shows_on_a_terminal_and_not_in_a_log(tmp_path, monkeypatch):
    def work(stream):
        monkeypatch.setattr(sys, "stderr", stream)
        with steps("audit") as announce:
            announce("compiling")
        assert list(progress(range(2), "cases", delay=0)) == [0, 1]

    with (tmp_path / "log").open("w") as log:
        work(log)
    assert (tmp_path / "log").read_text() == ""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with open(screen, "rb", buffering=0) as shown, open(terminal, "w") as stream:
        work(stream)
        assert b"audit" in shown.read(10_000)


@pytest.mark.long
def test_no_bar_reaches_the_log_of_render_or_a_notebook_run_by_papermill(tmp_path):
    work = "from normlab.report.progress import progress\nlist(progress(range(3), 'cells', delay=0))"
    notebook = write_notebook(tmp_path / "a.ipynb", work, WRITE_DATA)
    with start("render", notebook, "--out", tmp_path / "out") as render:
        log = render.stdout.buffer.read()
    assert render.returncode == 0 and b"\r" not in log and b"cells" not in log
    command = [sys.executable, "-m", "papermill", notebook, tmp_path / "b.ipynb"]
    subprocess.run(command, env=environment(NORMLAB_DATA_FILE=tmp_path / "b.json"), check=True)
    assert "stderr" not in (tmp_path / "b.ipynb").read_text()


@pytest.mark.long
def test_a_bar_shows_in_a_notebook_that_a_person_runs():
    work = "from normlab.report.progress import progress\nlist(progress(range(3), 'cells', delay=0))"
    messages = []
    with run_kernel() as client:
        client.execute_interactive(work, allow_stdin=True, output_hook=messages.append, timeout=60)
    shown = [message["content"].get("data", {}).get("text/plain", "") for message in messages]
    assert any("cells" in text for text in shown) and all(each["msg_type"] != "stream" for each in messages)
