"""Jobs that idle workers start before they are asked for, and what a worker is spared."""

import time
from contextlib import closing

import pytest

import normlab
from helpers import SMALL, is_running, target
from normlab.core.measurement import Measurement
from normlab.session.session import Session
from normlab.worker.jobs import Environment

pytestmark = pytest.mark.long
NO_HABITS = Measurement.without_result(normlab.Case("other"), "skipped", "")


@pytest.fixture
def pid_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PID_FILE", str(tmp_path / "pid"))
    (tmp_path / "pid").touch()
    return tmp_path / "pid"


@pytest.fixture
def session(monkeypatch, pid_file):
    monkeypatch.setenv("NORMLAB_WORKERS", "2")
    with closing(Session()) as session:
        session.expect_many_cases()
        yield session


def keep_the_first_busy(session, until):
    deadline = time.monotonic() + 120
    while not until():
        assert time.monotonic() < deadline, "timed out"
        session.ask(Environment())


@pytest.mark.parametrize("is_finished", [False, True])
def test_an_expected_case_runs_once_and_in_another_worker(session, pid_file, tmp_path, is_finished):
    (tmp_path / "noting.py").write_text(
        "import os, time, torch\n"
        "def norm(x, weight, bias, eps):\n"
        "    print(os.getpid(), file=open(os.environ['PID_FILE'], 'a'), flush=True)\n"
        "    time.sleep(0.5)\n"
        "    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, eps)\n"
    )
    (case,) = normlab.cases(f"{tmp_path}/noting.py:norm", "eager", "fp32", SMALL)
    case = case.but(repeat=False)
    session.expect(case, NO_HABITS)
    keep_the_first_busy(session, lambda: session._pool._done_early if is_finished else pid_file.read_text())
    assert session.measure(case).is_right
    assert pid_file.read_text().split() == [str(session._pool._workers[1]._process.pid)]


def test_a_crash_in_an_expected_case_is_its_verdict_and_no_others(session):
    sound, bad = normlab.cases(target("hostile", "segfaults"), "eager", "fp32,fp16", SMALL)
    session.expect(bad, NO_HABITS)
    session.expect(sound, NO_HABITS)
    keep_the_first_busy(session, lambda: session._pool._done_early)
    assert session.measure(sound).is_right and "SIGSEGV" in session.measure(bad).first.detail


def test_an_interrupt_stops_an_expected_case_too(session, pid_file):
    sound, bad = normlab.cases(target("hostile", "hangs"), "eager", "fp32,fp16", SMALL)
    session.expect(bad, NO_HABITS)
    keep_the_first_busy(session, pid_file.read_text)

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        session.measure_all([sound], on_measured=interrupt)
    assert not is_running(int(pid_file.read_text()))


def test_an_expected_case_that_hangs_and_is_never_asked_for_is_stopped(session, pid_file):
    sound, bad = normlab.cases(target("hostile", "hangs"), "eager", "fp32,fp16", SMALL)
    with session.looking_ahead():
        session.expect(bad, NO_HABITS)
        keep_the_first_busy(session, pid_file.read_text)
    assert not is_running(int(pid_file.read_text()))
    assert session.measure(sound).is_right


@pytest.mark.parametrize("is_guessed_right", [True, False])
def test_a_case_is_judged_by_its_own_twin_whatever_was_expected(session, is_guessed_right):
    plain, other = normlab.cases("triton", "eager", "fp32,fp16", SMALL)
    case, usual = plain.but(layout="x transposed"), session.measure(other)
    session.expect(case, usual if is_guessed_right else NO_HABITS)
    keep_the_first_busy(session, lambda: len(session._pool._done_early) == 2)
    assert session.measure(case).is_right
    assert bool(session._pool._done_early) != is_guessed_right


def test_an_eager_case_does_not_wait_for_inductors_import(session, tmp_path):
    (tmp_path / "telling.py").write_text(
        "import sys, torch\n"
        "def norm(x, weight, bias, eps):\n"
        "    print('torch._inductor.lowering' in sys.modules)\n"
        "    return torch.nn.functional.layer_norm(x, weight.shape, weight, bias, eps)\n"
    )
    (case,) = normlab.cases(f"{tmp_path}/telling.py:norm", "eager", "fp32", SMALL)
    assert set(session.measure(case).evidence.printed.split()) == {"False"}
