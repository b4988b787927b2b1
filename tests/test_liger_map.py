"""The map of Liger's ops, its advice and reproducers, and `normlab doctor`."""

import json
import os
import random
import re
from operator import itemgetter

import pandas as pd
import pytest

import normlab
from helpers import ROOT, environment, start
from normlab import plots, sentences
from normlab.core.outcomes import Outcome
from normlab.report.release_map import spans
from normlab.session.releases import provide_liger
from normlab.session.session import shared_session
from normlab.studies import version_map
from normlab.workbook import data
from normlab.workbook.diff import changes

LIGERS = ["0.6.0", "0.6.1", "0.6.2", "0.7.0", "0.8.0"]


def cells_with(faults, torches=("2.10.0", "2.11.0"), ops=("layer_norm", "swiglu", "rope")):
    """`faults` gives the outcome on the first torch, by (liger, op) or by (liger, op, entry)."""
    rows = [
        {"device": "cpu", "torch": torch, "mode": "compiled", "liger": liger, "op": op, "entry": entry}
        | {"steps": 2}
        | {
            "outcome": (torch == torches[0] and faults.get((liger, op, entry), faults.get((liger, op))))
            or "correct"
        }
        for torch in torches
        for liger in LIGERS
        for op in ops
        for entry in ("module", "function")
    ]
    return pd.DataFrame(rows)


def test_the_sentences_tell_a_function_from_its_module():
    cells = cells_with(
        {("0.6.1", "layer_norm"): "kernel dropped", ("0.8.0", "layer_norm", "function"): "kernel dropped"}
    )
    old, new = normlab.affected_releases(cells)
    assert old.endswith("drops a kernel of layer_norm in Liger 0.6.1, and in 0.8.0 (function only).")
    assert new.startswith("On torch 2.11.0") and new.endswith("every result is right.")
    upgrade, on_old, on_new, workaround = sentences.map_advice(cells)
    assert "Move to torch 2.11.0 or" in upgrade and "use Liger 0.6.0, 0.6.2 and 0.7.0 for" in on_old
    assert "every Liger release" in on_new and "torch.compiler.disable" in workaround


@pytest.mark.parametrize("seed", range(8))
def test_no_release_with_a_fault_or_a_gap_is_called_safe(seed):
    rng = random.Random(seed)
    faults = {(liger, "swiglu", "function"): rng.choice(list(Outcome)).value for liger in LIGERS}
    harmless = ("correct", "correct, not compiled", "analysis failed", "absent")
    safe = [liger for liger in LIGERS if faults[liger, "swiglu", "function"] in harmless]
    (choice,) = (
        text for text in sentences.map_advice(cells_with(faults, ["2.10.0"])) if text.startswith("On ")
    )
    expected = {0: "no Liger release", len(LIGERS): "every Liger"}.get(
        len(safe), f"Liger {spans(safe, LIGERS)} for"
    )
    assert expected in choice


@pytest.mark.parametrize(
    ("outcome", "words"),
    [
        (
            "kernel dropped",
            "Compiling gives wrong results, with no error, on torch 2.10.0 (rope, across 1 of",
        ),
        ("compile raised", "Compiling raises for rope on torch 2.10.0"),
        ("wrong in eager too", "Even eager is wrong for rope on torch 2.10.0"),
        ("could not run", "2 of the 60 cells could not run"),
    ],
)
def test_the_answer_is_one_sentence_that_leaves_out_no_failure(outcome, words):
    answer = sentences.map_answer(cells_with({("0.6.1", "rope"): outcome}))
    assert answer.startswith(words) and ". " not in answer
    assert answer.endswith("; on torch 2.11.0, everything that was tried is right.")


def test_an_upgrade_is_advised_only_to_a_torch_on_which_the_broken_op_was_tried():
    broken = cells_with({(liger, "swiglu"): "kernel dropped" for liger in LIGERS}, ["2.10.0"])
    cells = pd.concat([broken, cells_with({}, ["2.11.0"], ["layer_norm"]), cells_with({}, ["2.12.0"])])
    advice = " ".join(sentences.map_advice(cells))
    assert (
        "Move to torch 2.12.0" in advice and "0.6.0 to 0.8.0, which you can use for all but swiglu" in advice
    )
    assert re.search(r"On torch 2.11.0, [^.]+ layer_norm. The other ops were not tried", advice)
    assert len(plots.version_map(cells).axes) == 3


@pytest.mark.parametrize("outcome", ["weight overwritten", "weight at risk"])
def test_no_upgrade_is_advised_to_or_across_a_torch_that_loses_a_weight(outcome):
    def on(torch, outcome="correct"):
        return cells_with({("0.6.2", "layer_norm"): outcome}, [torch])

    dropped, lost = on("2.10.0", "kernel dropped"), on("2.11.0", outcome)
    cells = pd.concat([dropped, on("2.10.1"), lost, on("2.12.0")])
    first, *_, last = sentences.map_advice(cells)
    assert first.startswith("Move to torch 2.12.0 or later") and "Do not stop at torch 2.11.0" in first
    assert "donated_buffer = False" in last
    assert "can write over a layer's weight on torch 2.11.0" in sentences.map_answer(cells)
    assert "Move to" not in " ".join(sentences.map_advice(pd.concat([dropped, lost])))


def test_a_release_is_not_nearer_to_safe_for_lacking_an_op():
    faults = {(liger, "swiglu"): "kernel dropped" for liger in LIGERS}
    faults |= {(liger, "rope", "function"): "kernel dropped" for liger in LIGERS[1:]} | {
        ("0.6.0", "rope"): "absent"
    }
    advice = " ".join(sentences.map_advice(cells_with(faults, ["2.10.0"])))
    assert (
        "Nearest are 0.6.1 to 0.8.0, which you can use for all but swiglu and rope (function only)." in advice
    )


def test_a_map_without_ops_is_one_of_the_layer_norm_module(tmp_path):
    old = [{"torch": "2.10.0", "mode": "compiled", "liger": "0.6.2", "outcome": "correct"}]
    new = [
        old[0] | {"op": op, "entry": "module", "setting": "", "outcome": "kernel dropped"}
        for op in ("swiglu", "layer_norm")
    ]
    for name, cells in {"old": old, "new": new}.items():
        data.write(tmp_path / name, data.document({}, [], releases=cells))
    (worse,) = (change.text for change in changes(tmp_path / "old", tmp_path / "new") if change.is_regression)
    assert worse == "2.10.0, compiled, 0.6.2, layer_norm, module: correct -> kernel dropped"
    assert "layer_norm's module" in normlab.affected_releases(pd.DataFrame(old))[0]
    assert plots.version_map(pd.DataFrame(old)).png()


def test_an_unknown_op_is_refused_with_the_choices():
    with pytest.raises(normlab.UsageError, match="did you mean swiglu"):
        normlab.scan_versions("0.6.2", ops="swigul")


def test_an_op_that_a_release_lacks_is_absent():
    assert set(normlab.scan_versions("0.5.10", ops="softmax").outcome) == {"absent"}


@pytest.mark.sweep
@pytest.mark.gpu
@pytest.mark.parametrize("liger", ["0.6.2", "0.8.3", "0.8.7"])
def test_replay_on_a_gpu_gives_the_maps_cells_of_torch_2_10(liger):
    cells = [
        version_map.Cell(None, "replay", liger, call, "bf16") for call in version_map.chosen_calls(["all"])
    ]
    replayed = [row for _, row in version_map.measured(shared_session(), cells)]
    mapped = json.loads((ROOT / "results/cpu-versions/04_versions.json").read_text())["releases"]
    real = [cell for cell in mapped if (cell["torch"], cell["liger"]) == ("2.10.0", liger)]
    essentials = itemgetter("op", "entry", "setting", "outcome", "pass", "location")
    assert set(map(essentials, replayed)) == set(map(essentials, real)) and len(real) == 26


def doctor(*arguments, **changes):
    with start("doctor", *arguments, env=environment(**changes)) as command:
        return " ".join(command.communicate()[0].split()), command.returncode


@pytest.mark.sweep
def test_a_compile_that_raises_only_at_the_edge_of_a_graph_is_judged_as_in_a_model():
    cells = normlab.scan_versions("0.8.2", ops="fused_add_rms_norm").query("mode == 'replay'")
    assert set(cells.outcome) == {"kernel dropped"} and set(cells["pass"]) == {"forward"}
    assert cells.detail.str.contains("forward_kernel, _fused_add_rms_norm_backward_kernel").all()
    assert set(normlab.scan_versions("0.8.1", ops="geglu,cross_entropy").outcome) == {"correct"}


@pytest.mark.long
def test_doctor_names_the_op_that_the_installed_liger_loses(tmp_path):
    path = os.pathsep.join(
        [provide_liger("liger==0.8.7", use_installed=False)[1], str(ROOT), str(ROOT / "kernels")]
    )
    told, status = doctor("--mode", "replay", "--json", tmp_path / "cells.json", PYTHONPATH=path)
    assert status == 1 and "drops a kernel of swiglu, so" in told and "Upgrade to torch" not in told
    cells = json.loads((tmp_path / "cells.json").read_text())["releases"]
    dropped = {(cell["op"], cell["location"]) for cell in cells if not cell["outcome"].startswith("correct")}
    assert len(cells) == 26 and dropped == {("swiglu", "liger_kernel/ops/swiglu.py:79")}


@pytest.mark.long
def test_doctor_without_liger_tries_a_kernel_of_its_own():
    told, status = doctor("--mode", "replay")
    assert status == 1 and "Liger is not installed" in told and "drops a kernel of that layer" in told
    told, status = doctor()
    assert status == 1 and ("over the weight" in told) == (normlab.environment()["fallback"] == "new")


@pytest.mark.long
def test_doctor_does_not_pass_what_it_could_not_compile(device):
    if device != "cpu":
        pytest.skip("a GPU needs no C++ compiler")
    told, status = doctor(CXX="no-such-compiler")
    assert status == 2 and "install g++" in told
