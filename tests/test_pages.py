"""What an index says, from saved data alone."""

import json
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg

from helpers import ROOT
from normlab import Case, plots, sentences
from normlab.core.finding import Finding
from normlab.core.measurement import ABSOLUTE_OCTAVES, Measurement
from normlab.judging.tally import Tally
from normlab.report import display, tables, wording
from normlab.report.results import Results
from normlab.subjects.norm.bounds import expected_for
from normlab.workbook import data, pages, provenance
from normlab.workbook.folder import Folder

RELEASED = ROOT / "tests" / "released" / "2e13ef5"
RUN = data.read(RELEASED / "results" / data.MANIFEST)["runs"][0]


def folder_of(path, contents, **record):
    path.mkdir()
    empty = {"format": 1, "environment": RUN["environment"], "measurements": [], "findings": []}
    for name, content in contents.items():
        data.write(path / f"{name}.json", empty | content)
    data.write(
        path / data.MANIFEST, {"format": 1, "runs": [RUN | record | {"name": name} for name in contents]}
    )
    return path


def index_of(path):
    pages.write_index(Folder(path))
    return (path / "README.md").read_text()


def first_screen(path):
    return index_of(path).partition("Measured with")[0]


def test_an_old_folder_gets_an_answer_that_reaches_the_map_beside_it(tmp_path):
    shutil.copytree(RELEASED / "results", tmp_path / "old")
    cell = {"torch": "2.9.1", "mode": "compiled", "liger": "0.6.1", "outcome": "kernel dropped", "detail": ""}
    content = {"releases": [cell], "conclusions": ["Some are."]}
    assert "**What to do:**" in first_screen(folder_of(tmp_path / "alone", {"04": content}))
    folder_of(tmp_path / "map", {"04": content}, parameters={"torch_versions": ["2.9"]})
    folder_of(tmp_path / "damaged", {"04": {"releases": [3]}}, parameters={"torch_versions": ["2.9"]})
    told = first_screen(tmp_path / "old")
    assert "On torch 2.8.0, compiling removes Liger 0.6.2's LayerNorm kernel" in told
    assert "n_cols.to(tl.float32)" in told and "Upgrade to torch" not in told
    assert "0.6.1" in told and "(../map/README.md)" in told and "keeps the kernel" not in told


def test_an_index_tells_of_other_drops_and_links_to_the_results_beside_it(tmp_path):
    drop = {"kernel": "loads its address", "torch": "2.9.1", "device": "cpu"}
    newer = {"other_drops": [drop | {"torch": "2.14.1+cu130"}]}
    content = data.read(RELEASED / "results" / "01_reproduce.json")
    for parent in ("results", "scratch"):
        (tmp_path / parent).mkdir()
        folder_of(tmp_path / parent / "speed", {"05": {}})
        folder = folder_of(tmp_path / parent / "main", {"01": content, "02": {"other_drops": [drop]}})
        assert "torch 2.9.1 drops other kernels: one that loads its address (a CPU run)" in first_screen(
            folder
        )
        folder_of(tmp_path / parent / "newer", {"02": newer}, tables=["other_drops"])
        assert "torch 2.14.1 drops other kernels" in first_screen(folder)
        assert ("[speed](../speed/README.md)" in index_of(folder)) == (parent == "results")
        assert ('href="../speed/index.html"' in (folder / "index.html").read_text()) == (parent == "results")


def test_the_first_screen_has_a_row_for_each_op_that_is_affected(tmp_path):
    def cell(torch, op, liger, outcome="correct", mode="compiled"):
        return {"torch": torch, "mode": mode, "op": op, "liger": liger, "outcome": outcome, "steps": 2}

    cells = [
        cell("2.9.1", "layer_norm", "0.6.2", "kernel dropped"),
        cell("2.10.0", "layer_norm", "0.6.2", "kernel dropped"),
        cell("2.10.0", "swiglu", "0.6.2"),
        cell("2.11.0", "layer_norm", "0.6.2", "analysis failed"),
        cell("2.11.0", "swiglu", "0.6.2"),
        cell("2.11.0", "swiglu", "0.8.7", "kernel dropped", mode="replay"),
    ]
    told = first_screen(folder_of(tmp_path / "out", {"04": {"releases": cells, "conclusions": ["Some."]}}))
    assert [line.strip() for line in told.splitlines() if "kernel dropped" in line] == [
        "| layer_norm | 0.6.2 | torch 2.9.1 and 2.10.0 | **kernel dropped** |",
        "| swiglu | 0.8.7 | torch 2.10 and older (in replay); not tried on torch 2.9.1 "
        "| **kernel dropped** |",
    ]
    assert "On torch 2.11.0, everything that was tried is right" in told
    assert "On torch 2.9.1, it has only layer_norm" in told
    assert "[The map of releases](04.ipynb)" in told


def test_a_maps_index_says_why_for_the_cells_that_show_it(tmp_path):
    def told(name, *details):
        cell = {"torch": "2.10.0", "mode": "compiled", "liger": "0.6.2", "outcome": "kernel dropped"}
        content = {"releases": [cell | {"detail": detail} for detail in details], "conclusions": ["Some."]}
        return first_screen(folder_of(tmp_path / name, {"04": content}))

    swallowed = "forward; ops/norm.py:66: AttributeError('no attribute')"
    assert "raises AttributeError at lines such as ops/norm.py:66 in Liger 0.6.2" in told("all", swallowed)
    assert "That explains" not in told("both", swallowed, swallowed)
    assert "That explains 1 of the 2 cells" in told("some", swallowed, "forward")
    assert "Why" not in told("none", "forward")


def test_replay_does_not_blame_the_installed_torch(tmp_path):
    content = data.read(RELEASED / "results" / "01_reproduce.json")
    content["findings"][0]["case"]["mode"] = "replay"
    for row in (row for row in content["measurements"] if row["mode"] == "compiled"):
        row["verdict"] = "ok"
    newer = RUN["environment"] | {"torch": "2.11.0+cu130", "fallback": "new"}
    told = first_screen(folder_of(tmp_path / "out", {"01": content}, environment=newer))
    assert "On torch 2.10 and older, compiling removes" in told and "weight" not in told
    lost = {
        "kind": "weight-overwritten",
        "seen_in": "values",
        "case": content["findings"][0]["case"] | {"mode": "compiled"},
    }
    content["findings"].append(content["findings"][0] | lost)
    told = first_screen(folder_of(tmp_path / "both", {"01": content}, environment=newer))
    assert (
        "With torch 2.11.0, compiling keeps Liger 0.6.2's LayerNorm kernel, but its backward writes over"
        in told
    )


@pytest.mark.parametrize("planted", [None, ["notebook_cell.py:my_norm"], []])
def test_only_a_planted_fault_stays_out_of_the_findings(tmp_path, planted):
    content = json.loads((RELEASED / "06_your_kernel.json").read_text())
    content |= {} if planted is None else {"planted": planted}
    told = index_of(folder_of(tmp_path / "out", {"06": content}))
    assert ("my_norm has a fault: padding-in-variance" in told) == ("## Verdicts" in told) == (planted == [])
    assert "cancellation" not in told


def test_a_wrong_result_with_no_finding_heads_the_index(tmp_path):
    content = data.read(RELEASED / "results" / "01_reproduce.json") | {"findings": []}
    assert "**Liger 0.6.2 returns uninitialised memory" in first_screen(
        folder_of(tmp_path / "out", {"01": content})
    )


def test_a_failed_run_shows_on_the_first_screen(tmp_path):
    told = first_screen(folder_of(tmp_path / "out", {"a": {}}, status="failed", error="its kernel died"))
    assert "This is incomplete" in told and "no result from a" in told


def test_repeated_runs_have_distinct_headings(tmp_path):
    parameters = {"widths": [768, 4096], "shape": [4, 8], "input_file": ""}
    told = index_of(folder_of(tmp_path / "out", {"a": {}, "b": {}}, parameters=parameters))
    headings = [line for line in told.splitlines() if line.startswith("### ")]
    assert len(set(headings)) == 2 and all(
        "widths = 768, 4096; shape = 4x8; input_file = none" in heading for heading in headings
    )
    links = re.findall(r"<h3><a [^>]+>(.+?)</a>", (tmp_path / "out" / "index.html").read_text())
    assert len(set(links)) == 2


def test_a_clean_run_has_one_sentence_as_its_headline_and_then_what_was_left_out(tmp_path):
    content = data.read(RELEASED / "results" / "01_reproduce.json") | {"findings": [], "gaps": ["No GPU."]}
    content["measurements"] = [row for row in content["measurements"] if row["verdict"] == "ok"]
    told = first_screen(folder_of(tmp_path / "out", {"01": content}))
    assert "no wrong result.**\n\n- **Left out:** No GPU." in told
    assert "<dt>Left out</dt><dd>No GPU.</dd>" in (tmp_path / "out" / "index.html").read_text()


def test_an_implementation_keeps_its_colour_whichever_others_are_timed():
    def colours(*names):
        row = {"dtype": "bf16", "pass": "forward", "width": 8, "elements": 8, "share": 0.5}
        times = pd.DataFrame(row | {"implementation": name} for name in names)
        times.attrs["environment"] = RUN["environment"]
        return [line.get_color() for line in plots.share_of_ceiling(times).axes[0, 0].lines]

    assert colours("triton", "two-launch")[-1] == colours("triton", "torch", "liger", "two-launch")[-1]
    assert len(set(colours("a.py:norm", "b.py:norm", "c.py:norm", "triton", "torch", "two-launch"))) == 6


def test_a_width_that_was_not_timed_leaves_no_mean():
    shares = {"triton": [0.5, 0.98], "torch": [0.9, 0.1], "liger": [None, 0.4], "two-launch": [1, 1]}
    rows = [
        (name, "bf16", "forward", width, share) for name in shares for width, share in enumerate(shares[name])
    ]
    times = pd.DataFrame(rows, columns=["implementation", "dtype", "pass", "width", "share"])
    told = sentences.speed(times, ["triton"])
    assert "0.70 forward for our Triton kernel; 0.60 forward for the best peer" in told
    assert told.endswith("Timings are missing for Liger.")
    assert "missing" not in sentences.speed(times.dropna(), ["triton"])
    assert "an unmeasured share forward for Liger" in sentences.speed(times, ["liger"])
    two_dtypes = sentences.speed(
        pd.concat([times, times.assign(dtype="fp32", share=0.25)]).dropna(), ["triton"]
    )
    assert "in bf16 is 0.70 forward" in two_dtypes and "in fp32 is 0.25 forward" in two_dtypes
    assert ". " not in two_dtypes


def compared(y):
    inputs = {"x": torch.tensor([[1.0, 2, 4, 9]]), "weight": torch.ones(4), "bias": torch.zeros(4)}
    expected = expected_for(inputs | {"dy": torch.ones(1, 4)}, Case("torch", shape=(1, 4)))["y"]
    tally = Tally(torch.bfloat16, (1, 4), "cpu")
    tally.add(torch.tensor([y]), replace(expected, yardsticks=expected.yardsticks.bfloat16().double()))
    return tally.comparison()


@pytest.mark.parametrize("y", ["-0.9727, -0.6484, 0, 1.6172", "-0.8438, -0.5625, 0, 1.4062"])
def test_the_worked_example_is_what_the_code_gives(y):
    method, result = (ROOT / "docs" / "method.md").read_text(), compared(json.loads(f"[{y}]"))
    assert f"| {y} | {result.error_rms:.3g} | {result.error_ratio:.3g} | `{result.verdict}` |" in method
    assert f"= {result.limit_rms:.3g}. That is an error ratio of {result.limit_ratio:.3g}" in method


def test_a_histogram_shows_one_far_off_element_in_every_row():
    counts = [0] * (ABSOLUTE_OCTAVES[1] - ABSOLUTE_OCTAVES[0])
    counts[30], counts[55] = 10**6, 1
    y = compared([-0.9727, -0.6484, 0, 1.625])
    y = replace(y, distribution=replace(y.distribution, absolute=counts))
    measurements = [Measurement(Case("torch", seed=seed), {"y": y}) for seed in range(8)]
    picture = plots.histograms(Results(measurements, [], RUN["environment"]))
    screen = FigureCanvasAgg(picture.figure)
    screen.draw()
    x, _ = picture.axes[0, 0].transData.transform((2 ** (ABSOLUTE_OCTAVES[0] + 55.5), 0))
    red, _, blue, _ = np.array(screen.buffer_rgba())[:, int(x)].astype(int).T
    is_bar = blue - red > 100
    assert np.count_nonzero(is_bar[1:] & ~is_bar[:-1]) == len(measurements)


def test_a_worse_error_always_has_a_larger_figure_or_a_word():
    lasts = (1.625, 1.66, 1.9, 9.0, float("nan"))
    measured = [Measurement(Case("torch"), {"y": compared([-0.9727, -0.6484, 0, last])}) for last in lasts]
    cells = [tables.summed_up(Results([each], [], {}).table) for each in measured]
    shares = [float(re.search(r"([\d,.]+)x limit", cell)[1].replace(",", "")) for cell in cells[:-1]]
    assert shares == sorted(shares) and shares[0] < 1 < shares[1] and "wrong (NaN)" in cells[-1]


def test_tables_tell_a_small_loss_from_garbage():
    lasts = (1.625, 1.66, 1.9, 9.0, float("nan"))
    grades = [wording.grade(vars(compared([-0.9727, -0.6484, 0, last]))) for last in lasts]
    assert grades == ["", wording.SLIGHT, "", wording.GARBAGE, wording.GARBAGE]
    faults = ["wrong (9), near its limit", "wrong (92)", "y ok; dw wrong (garbage)"]
    assert len(set(map(display.shade, ["ok (1)", *faults]))) == 4
    assert not display.shade("garbage") and not display.shade("unwritten-memory")


def test_a_folder_names_the_commit_of_a_checkout_and_of_no_other_repository(tmp_path):
    def git(*words):
        options = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *options, *words], cwd=tmp_path, text=True).strip()

    for root in (tmp_path, tmp_path / "site-packages"):
        (root / "normlab").mkdir(parents=True)
        (root / "normlab" / "__init__.py").touch()
    assert provenance.commit(tmp_path) is None
    git("init"), git("add", "normlab"), git("commit", "-m", "First")
    assert provenance.commit(tmp_path) == git("rev-parse", "--short", "HEAD")
    assert provenance.commit(tmp_path / "site-packages") is None
    (tmp_path / "normlab" / "__init__.py").write_text("edited = True")
    assert provenance.commit(tmp_path).endswith(" with edits")
    (tmp_path / "results").mkdir()
    assert "at commit abc1234" in index_of(
        folder_of(tmp_path / "results" / "a", {"01": {}}, commit="abc1234")
    )
    assert "| abc1234 |" in (tmp_path / "results" / "README.md").read_text()


def test_a_weight_seen_to_change_takes_the_place_of_mere_evidence_in_the_data():
    def study(seen_in):
        return Results(
            [], [Finding("weight-overwritten", "fault", "", "", "", Case("f"), seen_in=seen_in)], {}
        )

    for order in (("evidence", "values"), ("values", "evidence")):
        assert [each["seen_in"] for each in data.document({}, map(study, order))["findings"]] == ["values"]


def test_a_stand_in_for_a_release_never_vouches_for_it():
    def told(mode):
        measured = Measurement(Case("liger==0.6.2", mode), {})
        return sentences.lost_weight(Results([measured], [], RUN["environment"]))

    assert "does not show" in told("mended") and "does not show" not in told("compiled")
