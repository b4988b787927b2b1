"""Where --json and --scripts write, and what an earlier run's files become."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import ROOT, cli, one_line

CHECK = ["check", "torch", "--shape", "4,8", "--dtypes", "fp32", "--modes", "eager", "--forward-only"]
OLD = ROOT / "tests" / "released" / "2e13ef5" / "06_your_kernel.json"


def targets_in(text):
    return {row["target"] for row in json.loads(text)["measurements"]}


@pytest.fixture
def earlier_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(OLD, "out.json")
    os.mkdir("scripts")
    for name in ("reproduce_kernel_dropped.py", "reproduce_cancellation_2.py", "reproduce_my_bug.py"):
        (tmp_path / "scripts" / name).write_text("old")
    return ["--json", "out.json", "--scripts", "scripts"]


@pytest.mark.parametrize("exists", [True, False])
def test_json_goes_through_a_symlink(tmp_path, exists):
    if exists:
        shutil.copyfile(OLD, tmp_path / "real.json")
    (tmp_path / "link.json").symlink_to("real.json")
    assert cli(*CHECK, "--json", tmp_path / "link.json") == 0
    assert (tmp_path / "link.json").is_symlink()
    assert targets_in((tmp_path / "real.json").read_text()) == {"torch"}
    assert len(list(tmp_path.iterdir())) == 2


def test_json_goes_into_a_fifo_which_stays_one(tmp_path):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    assert cli("check", "no_such_target", "--json", fifo) == 2 and fifo.is_fifo()
    with ThreadPoolExecutor() as threads, fifo.open("r+b", buffering=0) as kept_open:
        received = threads.submit(fifo.read_text)
        code = cli(*CHECK, "--json", fifo)
        kept_open.close()  # so that the reader ends even if nothing was written
    assert code == 0 and fifo.is_fifo() and targets_in(received.result()) == {"torch"}


def test_json_on_stdout_stands_alone(capfd):
    print("earlier", flush=True)
    assert cli(*CHECK, "--json", "/dev/stdout") == 0
    out, err = capfd.readouterr()
    assert out.startswith("earlier\n") and targets_in(out.removeprefix("earlier")) == {"torch"}
    assert "No fault" in err


def test_a_clean_run_leaves_no_old_reproducer(tmp_path, earlier_run):
    assert cli(*CHECK, *earlier_run) == 0
    assert targets_in((tmp_path / "out.json").read_text()) == {"torch"}
    assert os.listdir("scripts") == ["reproduce_my_bug.py"]


@pytest.mark.parametrize(
    "words",
    [["check", "absent.py:f"], ["check", "torch", "--shape", "0"], ["check", "--oops"], ["audit", "a.py:f"]],
)
def test_a_refused_run_leaves_no_old_json_or_reproducer(earlier_run, words):
    assert cli(*words, *earlier_run) == 2
    assert not os.path.exists("out.json") and os.listdir("scripts") == ["reproduce_my_bug.py"]


def test_watch_removes_only_its_own_old_json(tmp_path, earlier_run):
    (tmp_path / "train.py").write_text("mine")
    assert cli("watch", "--json", "train.py") == 2 and os.path.exists("train.py")
    assert cli("watch", "--oops", "train.py", "--json", "out.json") == 2 and os.path.exists("out.json")
    assert cli("watch", "--json", "out.json", "absent.py") == 2 and not os.path.exists("out.json")


@pytest.mark.parametrize("words", [["--json", "."], ["--json", "no/a.json"], ["--scripts", "out.json/a"]])
def test_an_unwritable_place_is_refused_before_any_work(earlier_run, capsys, words):
    assert cli("check", "absent.py:f", *words) == 2
    assert one_line(capsys).startswith(f"normlab: {words[0]}: ")


@pytest.mark.long
def test_a_closed_pipe_changes_no_exit_code():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        command = [sys.executable, "-m", "normlab", "diff", OLD, OLD]
        done = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")
