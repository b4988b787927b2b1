"""What "No fault was found" and each exit code may be trusted to mean."""

import json
import resource
import signal

import pytest
import torch

import layernorm_specimens
import normlab
from helpers import SMALL, cli, environment, kinds, start, target
from normlab import Case, UsageError
from normlab.session.session import DEFAULT_TIMEOUT, shared_session

QUICK = {"shape": "8,64", "modes": "eager"}
FLAGS = ["--shape", "8,64", "--modes", "eager"]


def plain(x, weight, bias, eps):
    return torch.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), eps).to(x.dtype)


@pytest.mark.parametrize("field", [{"op": "layernorm"}, {"mode": "fast"}, {"dtype": "fp8"}, {"shape": "4,8"}])
def test_a_bad_case_is_refused_when_it_is_made(field):
    with pytest.raises(UsageError, match="|".join(field)):
        Case("torch", **field)


def test_a_time_limit_lasts_for_one_call():
    normlab.judge(normlab.cases("torch", shape="2,8"), timeout=77)
    assert shared_session()._timeout == DEFAULT_TIMEOUT


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x, g, weight, eps: x, "requires g,"),
        (lambda x, residual, weight, eps: x, "requires residual,"),
        (lambda x, weight, z, eps: x, "requires z,"),
        (torch.nn.GroupNorm, "constructor requires num_channels"),
    ],
)
def test_an_argument_is_never_guessed(kernel, words):
    with pytest.raises(UsageError, match=f"{words}.*--reference"):
        normlab.check(kernel, **QUICK)


@pytest.mark.long
def test_the_call_is_shown_and_its_defaults_are_gaps(tmp_path, capsys):
    assert cli("check", target("correct", "with_options"), *FLAGS, "--json", tmp_path / "out.json") == 0
    assert (
        "Called as with_options(x, weight, bias, eps=1e-05, scale=1.0, residual=None)"
        in capsys.readouterr().out
    )
    assert any(
        "scale=1.0, residual=None" in gap for gap in json.loads((tmp_path / "out.json").read_text())["gaps"]
    )


def test_an_extra_output_and_the_caches_are_gaps():
    def with_mean(x, weight, bias, eps):
        return plain(x, weight, bias, eps), x.mean(-1)

    headline = normlab.check(with_mean, dtypes="fp32", shape="8,64", modes="eager,dynamo").headline()
    assert headline.startswith("No fault") and "y[1]" in headline and "caches were off" in headline


def test_a_refusal_a_limit_and_a_bug_are_told_apart():
    def kernel(x, weight, bias, eps):
        if x.dtype == torch.float16:
            raise ValueError("no fp16")
        if x.dtype == torch.bfloat16:
            print("about to try the bf16 path")
            return x.flaot()
        return (
            plain(x.view(-1), weight.repeat(len(x)), bias, eps)
            if x.ndim == 5
            else plain(x, weight, bias, eps)
        )

    bug, *notes = normlab.check(kernel, **QUICK).findings
    assert (bug.kind, bug.severity) == ("target-error", "fault") and "test_verdicts.py:" in bug.location
    assert "`return x.flaot()`" in bug.summary and "about to try the bf16 path" in bug.summary
    assert {"no fp16" in note.summary: "None is needed" in note.remedy for note in notes} == {
        True: True,
        False: False,
    }


def test_strict_fails_where_a_dtype_went_unjudged(capsys):
    arguments = ["check", target("hostile", "raises"), *FLAGS]
    assert cli(*arguments, "--no-strict") == 0 and cli(*arguments) == 2
    assert "Nothing could be judged in mode eager, in fp16" in capsys.readouterr().err
    assert cli(*arguments, "--strict", "--dtypes", "bf16,fp32") == 0


def test_a_target_that_stays_out_of_the_compiler_counts_as_judged():
    flags = ["--shape", "8,64", "--dtypes", "fp32", "--modes", "compiled", "--strict"]
    assert cli("check", target("correct", "never_compiled"), *flags) == 0


def test_a_failed_import_is_exit_2(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("import no_such_package")
    assert cli("check", f"{tmp_path}/mine.py:norm", *FLAGS) == 2
    printed = capsys.readouterr()
    assert (
        "no_such_package" in printed.err
        and "mine.py:1" in printed.err
        and "None is needed" not in printed.out
    )


@pytest.mark.long
def test_a_full_disk_is_exit_2():
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**12, 2**12))

    command = ["check", layernorm_specimens.target("kernel-dropped"), "--shape", "8,64", "--dtypes", "fp32"]
    with start(*command, before=limit_files, env=environment(PYTHONDONTWRITEBYTECODE=1)) as process:
        output = process.communicate(timeout=200)[0]
    assert process.returncode == 2 and "this machine broke the run" in output and "No fault" not in output


def test_a_result_that_is_wrong_where_eager_refuses_is_a_fault():
    def kernel(x, weight, bias, eps):
        assert torch.compiler.is_compiling()
        return x + weight + bias

    assert kinds(normlab.check(kernel, dtypes="fp32", shape="8,64", modes="eager,dynamo")) == ["unexplained"]


@pytest.mark.long
def test_a_second_shape_is_tried_when_compiled(run_script):
    results = normlab.check(
        target("scenarios", "static_shapes_only"), dtypes="bf16", shape=SMALL, modes="aot_eager"
    )
    (finding,) = results.faults
    assert (finding.kind, finding.stage) == ("special-case", "dynamo") and "second shape" in finding.condition
    with pytest.raises(AssertionError):
        run_script(finding.script)


@pytest.mark.long
@pytest.mark.parametrize(
    ("flag", "name"), [("--autocast", "autocast"), ("--parameter-dtype=fp32", "master_weights")]
)
def test_a_flag_makes_a_condition_the_main_case(flag, name, tmp_path):
    saved = tmp_path / "out.json"
    assert (
        cli(
            "check",
            target("faulty", f"special_case_{name}"),
            *FLAGS,
            "--dtypes",
            "bf16",
            flag,
            "--json",
            saved,
        )
        == 1
    )
    assert normlab.load(saved).verdict[0] == "wrong" and list(normlab.load(saved, "findings").kind) == [
        "special-case"
    ]
    assert cli("check", target("correct", "by_hand"), *FLAGS, flag, "--strict") == 0


@pytest.mark.long
def test_a_captured_file_keeps_its_dtypes_and_op(tmp_path):
    class CalledALayerNorm(torch.nn.RMSNorm):
        def forward(self, x):
            return super().forward(x.float()).to(x.dtype)

    layer = CalledALayerNorm(32, eps=1e-6)
    with normlab.capture(layer, tmp_path / "mine.safetensors"):
        layer(torch.randn(2, 5, 32).bfloat16())
    results = normlab.check(
        target("correct", "rms_in_fp32"), modes="eager", input_file=tmp_path / "mine.safetensors"
    )
    case = results.one().case
    assert (case.op, case.dtype, case.usage.parameter_dtype) == (
        "rms_norm",
        "bf16",
        "fp32",
    ) and not results.faults


def test_a_list_of_shapes_is_several_cases():
    results = normlab.check(plain, dtypes="fp32", shape=[(4, 8), (2, 3, 16)], modes="eager")
    assert [each.case.shape for each in results] == [(4, 8), (2, 3, 16)]


@pytest.mark.long
def test_gemmas_gain_can_be_allowed_and_then_hides_nothing():
    def check(name, modes="eager"):
        return normlab.check(name, dtypes="fp32", shape="8,64", modes=modes, allow="other-convention")

    results = check(layernorm_specimens.target("other-convention"))
    results.assert_ok()
    assert results.findings[0].severity == "note" and "besides other-convention" in results.headline()
    assert kinds(check(target("scenarios", "gemma_with_plain_gradient"))) == ["gradient-formula"]
    assert kinds(check(target("scenarios", "gemma_wrong_when_compiled"), "eager,dynamo")) == ["miscompiled"]


@pytest.mark.long
def test_two_faults_of_one_kind_are_both_saved(tmp_path):
    saved, scripts = tmp_path / "out.json", tmp_path / "scripts"
    assert (
        cli("check", target("scenarios", "two_special_cases"), *FLAGS, "--json", saved, "--scripts", scripts)
        == 1
    )
    findings = normlab.load(saved, "findings")
    assert list(findings.kind) == ["special-case"] * 2 and findings.condition.nunique() == 2
    assert len({file.read_text() for file in scripts.glob("*.py")}) == 2


def test_diff_fails_on_rows_that_vanish_and_refuses_where_none_match(tmp_path, capsys):
    for name, dtypes in (("both", "bf16,fp32"), ("one", "fp32"), ("other", "bf16")):
        cli("check", target("correct", "by_hand"), *FLAGS, "--dtypes", dtypes, "--json", tmp_path / name)
    codes = [
        cli("diff", tmp_path / old, tmp_path / new)
        for old, new in (("one", "both"), ("both", "one"), ("one", "other"))
    ]
    assert codes == [0, 1, 2] and "nothing could be compared" in capsys.readouterr().err


@pytest.mark.long
def test_several_workers_find_the_same(monkeypatch):
    monkeypatch.setenv("NORMLAB_WORKERS", "2")
    monkeypatch.setattr("normlab.session.pool.PATIENCE_SECONDS", 0)
    pool, counts = shared_session()._pool, []
    start = pool.start

    def counting(count):  # not at the end, where a worker whose job was never needed has been stopped
        start(count)
        counts.append(len(pool._workers))

    monkeypatch.setattr(pool, "start", counting)
    results = normlab.check(target("faulty", "shared_state_one_output"), shape=SMALL, modes="eager", seed=7)
    assert kinds(results) == ["shared-state"] and max(counts) == 2
    shared_session().close()
