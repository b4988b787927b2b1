"""The public report, and the other real releases with known faults."""

import json
from contextlib import closing

import pytest
import torch

import layernorm_specimens
import normlab
from helpers import SMALL, cli, kinds, target
from normlab import Case, Recipe
from normlab.hooks.compiler import compiling
from normlab.session.session import Session
from normlab.subjects.norm.binding import bind
from normlab.subjects.norm.op import NormOp
from normlab.worker.measuring import measure


@pytest.mark.long
def test_check_names_the_dropped_kernel_in_liger(tmp_path, capsys):
    assert cli("check", "liger==0.6.2", "--shape", SMALL, "--json", tmp_path / "out.json") == 1
    saved = json.loads((tmp_path / "out.json").read_text(), parse_constant=pytest.fail)
    y = {(row["mode"], row["dtype"]): row["verdict"] for row in saved["measurements"] if row["tensor"] == "y"}
    for dtype in ("bf16", "fp16", "fp32"):
        assert (y["eager", dtype], y["replay", dtype]) == ("ok", "unwritten")
    first = saved["findings"][0]
    assert (first["kind"], first["location"]) == ("kernel-dropped", "liger_kernel/ops/layer_norm.py:66")
    assert "tl.cast(n, tl.float32)" in " ".join(capsys.readouterr().out.split())


def test_replay_leaves_the_fixed_release_alone():
    results = normlab.judge(normlab.cases("liger==0.6.3", "compiled,replay", shape=SMALL))
    compiled, replay = results
    assert not results.faults and replay.having("ok") == ("y", "dx", "dw", "db")
    assert replay.evidence.launches == compiled.evidence.launches != ()


def test_an_interpreted_launch_does_not_spoil_the_analysis():
    # In a new worker, so that the launch comes first. This release's backward calls Python's min.
    with closing(Session()) as session:
        seen = session.measure(Case("liger==0.6.5", "replay", shape=(8, 64)))
    assert not seen.evidence.analysis_failures and seen.having("ok") == ("y", "dx", "dw", "db")


@pytest.mark.long
def test_check_passes_our_kernel():
    assert cli("check", "triton", "--shape", SMALL) == 0


@pytest.mark.long
def test_check_passes_torch(device):
    assert (
        cli("check", "torch", "--shape", SMALL, "--dtypes", "bf16,fp16,fp32" if device == "cuda" else "fp32")
        == 0
    )


def test_zeroed_memory_gives_the_reports_picture():
    case = Case(
        "liger==0.6.2",
        "replay",
        shape=(32, 768),
        input=Recipe(unit_parameters=True),
        backward=False,
        memory="zeros",
    )
    y = normlab.judge([case]).one().tensors["y"]
    assert (y.verdict, y.mean, y.std) == ("unwritten", 0, 0) and y.mean_abs == pytest.approx(0.798, abs=0.01)


def test_a_freed_correct_result_does_not_hide_a_dropped_kernel(device):
    from layernorm_specimens.kernel_dropped import layer_norm

    with compiling(layer_norm, "replay") as (dropped, _):

        def after_freeing(x, weight, bias, eps):
            correct = [torch.nn.functional.layer_norm(x, weight.shape, weight, bias, eps) for _ in range(8)]
            del correct
            return dropped(x, weight, bias, eps)

        case = Case("torch", shape=(32, 768), backward=False)
        seen, _ = measure(NormOp(bind(after_freeing, case, device), case, device))
    assert seen.tensors["y"].verdict == "unwritten" and seen.tensors["y"].unwritten == 32 * 768


def test_an_output_that_looks_perfect_is_still_unwritten():
    case = Case(
        layernorm_specimens.target("kernel-dropped"),
        "replay",
        shape=(8, 96),
        backward=False,
        memory="freed result",
    )
    y = normlab.judge([case]).one().tensors["y"]
    assert y.verdict == "unwritten" and y.error_ratio < 1.05


def test_a_case_that_did_not_compile_does_not_count(device):
    results = normlab.judge(
        normlab.cases(target("correct", "never_compiled"), "eager,compiled", "fp32", SMALL)
    )
    y = results.one(mode="compiled").tensors["y"]
    assert y.verdict == "skipped" and "nothing was compiled" in y.detail
    assert results.headline().startswith("No fault was found. Nothing could be judged in mode compiled.")
    assert "Nothing could" not in results.where(mode="eager").headline()
    assert ("No Triton kernel was launched" in results.headline()) == (device == "cpu")


def test_liger_0_5_3_counts_its_padding(tmp_path):
    torch.save(
        {"x": torch.tensor([[1.0, 2, 3]]), "weight": torch.ones(3), "bias": torch.zeros(3)},
        tmp_path / "row.pt",
    )
    (case,) = normlab.captured(
        normlab.cases("liger==0.5.3", dtypes="fp32", backward=False), tmp_path / "row.pt"
    )
    tensors = normlab.tensors(case)
    assert tensors["y"][0].tolist() == pytest.approx([-0.7071, 0, 0.7071], abs=1e-4)
    assert tensors["y_reference"][0].tolist() == pytest.approx([-1.2247, 0, 1.2247], abs=1e-4)
    assert "padding-in-variance" in kinds(
        normlab.check("liger==0.5.3", dtypes="fp32", shape=SMALL, modes="eager", backward=False)
    )


@pytest.mark.sweep
def test_liger_0_6_5_keeps_its_statistics_in_16_bits():
    old, new = normlab.judge(
        normlab.cases("liger==0.6.5,liger==0.8.7", "eager", "fp16", "32,768", [Recipe(mean=100)])
    )
    assert old.tensors["dw"].error_ratio > 50 and old.tensors["dx"].error_ratio > 3
    assert [figures.error_ratio for figures in new.tensors.values()] == pytest.approx([1] * 4, abs=0.02)
    assert kinds(normlab.check("liger==0.6.5", dtypes="fp16", shape=SMALL, modes="eager")) == [
        "narrow-intermediate"
    ]


def test_liger_0_5_4_without_a_gpu_gives_a_row_that_says_so(device):
    seen = normlab.judge(normlab.cases("liger==0.5.4", shape=(8, 64))).one()
    assert bool(seen.having("raised")) == (device == "cpu")


@pytest.mark.long
def test_ligers_rms_norm_writes_over_dy():
    results = normlab.check("liger==0.8.7", "rms_norm", "bf16", SMALL, "eager")
    assert kinds(results) == ["input-overwritten"] and "changed dy" in results.faults[0].summary


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["triton", "--dtypes", "fp8"], "unknown dtype 'fp8'"),
        (["tritn"], "did you mean triton"),
        (["triton", "--modes", "fast"], "choose from eager, compiled, replay"),
        (["triton", "--shape", "0,8"], "impossible shape"),
        (["triton", "--shape", "65536,65536"], "does not fit: the limit"),
        (["triton", "--op", "group_norm"], "group_norm"),
        (["triton", "--json", "/no/such/folder/out.json"], "cannot be written"),
        (["triton", "--dtipes", "bf16"], "unrecognized arguments"),
        (["liger==9.9.9"], "choose from"),
        (["torch.nn:LayerNrom"], "unknown name 'LayerNrom'"),
    ],
)
def test_bad_usage_is_one_line_and_exit_2(arguments, words, capsys):
    assert cli("check", *arguments) == 2
    printed = capsys.readouterr()
    assert printed.out == "" and printed.err.count("\n") == 1 and words in printed.err
