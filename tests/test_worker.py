"""Targets that misbehave."""

import signal
from pathlib import Path

import pytest

import normlab
from helpers import SMALL, cli, environment, is_running, kinds, pid_written_to, start, target, wait_until
from normlab.session.session import shared_session


@pytest.mark.parametrize(
    ("name", "verdict", "words"),
    [
        ("segfaults", "crashed", "SIGSEGV"),
        ("exits", "crashed", "exited with status 0"),
        ("hangs", "crashed", "it hung"),
        ("reads_out_of_bounds", "crashed", ""),
        ("writes_out_of_bounds", "crashed", "illegal memory access"),
        ("raises", "raised", "in* kernel.py (at "),
        ("prints", "ok", ""),
        ("wrong_shape", "wrong", "wrong shape"),
        ("wrong_dtype", "wrong", "wrong dtype: torch.bfloat16"),
        ("returns_nothing", "wrong", "returned a NoneType"),
        ("computes_nan", "wrong", "NaN"),
    ],
)
def test_misbehaviour_is_a_row_and_the_next_case_runs(name, verdict, words):
    before, bad, after = normlab.cases(target("hostile", name), dtypes="bf16,fp16,fp32", shape=SMALL)
    normlab.judge([before])
    y = normlab.judge([bad], timeout=3 if name == "hangs" else 120).one().tensors["y"]
    assert y.verdict == verdict and words in y.detail
    assert normlab.judge([after]).one().having("ok") == ("y", "dx", "dw", "db")


@pytest.mark.long
@pytest.mark.parametrize("name", ["wrong_shape", "wrong_dtype", "returns_nothing"])
def test_a_malformed_result_is_not_given_a_cause(name):
    assert kinds(normlab.check(target("hostile", name), shape=SMALL, modes="eager")) == ["unexplained"]


def test_a_target_that_runs_on_nothing_is_exit_2(capsys):
    assert cli("check", target("hostile", "raises"), "--dtypes", "fp16", "--modes", "eager") == 2
    assert "ran on no case: ValueError" in capsys.readouterr().err


def test_a_mistyped_module_is_no_fault_of_the_target_and_a_missing_import_is(tmp_path):
    with pytest.raises(normlab.UsageError, match="there is no module 'torch.nn.funktional'"):
        normlab.check("torch.nn.funktional.inner:layer_norm", shape=SMALL, modes="eager", vary="none")
    (tmp_path / "own.py").write_text("import torch.nn.funktional\n")
    results = normlab.check(f"{tmp_path}/own.py:layer_norm", shape=SMALL, modes="eager", vary="none")
    assert kinds(results) == ["target-error"]


def test_a_backward_that_runs_on_nothing_is_no_pass(capsys):
    arguments = ["check", target("hostile", "backward_raises"), "--dtypes", "fp16", "--modes", "eager"]
    assert cli(*arguments) == 2 and "No fault" not in capsys.readouterr().out
    assert cli(*arguments, "--forward-only") == 0


def test_the_usual_cuda_calls_work_anywhere_and_the_others_say_why_not(device):
    asking = normlab.judge(
        normlab.cases(target("correct", "asks_about_its_device"), "eager,compiled", shape=SMALL)
    )
    assert [seen.tensors["y"].verdict for seen in asking] == ["ok", "ok"]
    assert all("_welford" in seen.evidence.launches for seen in asking)
    y = normlab.judge(normlab.cases(target("hostile", "insists_on_cuda"), shape=SMALL)).one().tensors["y"]
    assert ("assert x.device.type" in y.detail and "needs a GPU" in y.detail) == (device == "cpu")


def test_a_backward_that_only_cuda_can_run_has_no_verdict_on_a_cpu(device):
    flags = "--shape", "8,96", "--dtypes", "fp32", "--modes", "eager", "--vary", "none"
    assert cli("check", target("hostile", "backward_for_cuda_only"), *flags) == 2 * (device == "cpu")


@pytest.mark.long
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_parent(tmp_path, how):
    with start(
        "check", target("hostile", "hangs"), "--dtypes", "fp16", env=environment(PID_FILE=tmp_path / "pid")
    ) as parent:
        worker = pid_written_to(tmp_path / "pid")
        parent.send_signal(how)
        assert parent.wait(20) == (2 if how == signal.SIGINT else -how)
    wait_until(lambda: not is_running(worker), 10)


def test_a_function_with_torchs_signature_is_a_target():
    assert (
        not normlab.judge(normlab.cases("torch.nn.functional:layer_norm", dtypes="fp32", shape=SMALL))
        .one()
        .faulty
    )


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_2_to_the_30_elements_leave_host_memory_flat():
    def peak_after(rows):
        assert normlab.judge(normlab.cases("triton", shape=(rows, 4096))).one().having("ok") == (
            "y",
            "dx",
            "dw",
            "db",
        )
        status = Path(f"/proc/{shared_session()._pool._workers[0]._process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    small = peak_after(2**12)
    assert peak_after(2**18) - small < 2**27
