"""What an earlier release shipped and saved still runs and loads."""

import json
import shutil

import pytest

import normlab
from helpers import ROOT, SMALL, cli, parameter_flags
from normlab.publish.batch import read_batch

RELEASED = ROOT / "tests" / "released"
CHECKS = json.loads((RELEASED / "checks.json").read_text())
QUICK = {"shape": "8,96", "steps": 5, "dtypes": "bf16", "widths": 768, "elements": 2**22, "layer": "ln_f"}


@pytest.mark.parametrize("batch", sorted((RELEASED / "notebooks").glob("*.yaml")), ids=lambda path: path.stem)
def test_its_batch_files_are_read(batch):
    assert {run.notebook.parent for run in read_batch(batch)} == {RELEASED / "notebooks"}


def test_its_results_load_and_compare():
    assert "unwritten" in set(normlab.load(RELEASED / "results").verdict)
    assert "padding-in-variance" in set(normlab.load(RELEASED / "06_your_kernel.json", "findings").kind)
    assert cli("diff", RELEASED / "results", RELEASED / "results") == 0


@pytest.mark.long
def test_its_notebooks_render_into_its_results_folder(tmp_path):
    shutil.copytree(RELEASED / "results", tmp_path / "out")
    quick = parameter_flags(QUICK)
    assert cli("render", RELEASED / "notebooks" / "batch.yaml", "--out", tmp_path / "out", *quick) == 0
    findings = normlab.load(tmp_path / "out", "findings")
    assert {"kernel-dropped", "padding-in-variance", "cancellation"} <= set(findings.kind)


@pytest.mark.long
@pytest.mark.parametrize("name", CHECKS)
def test_a_check_gives_what_it_gave(name, device):
    if device != "cpu" or not normlab.environment()["torch"].startswith("2.14"):
        pytest.skip("the saved figures are those of torch 2.14 on a CPU")
    saved = CHECKS[name]
    modes = list(dict.fromkeys(row[0] for row in saved["rows"]))
    results = normlab.check(saved["target"], saved["op"], shape=SMALL, modes=modes)
    rows = (
        results.table[["mode", "dtype", "tensor", "verdict", "error_ratio", "limit_ratio"]]
        .to_numpy()
        .tolist()
    )
    assert [row[:4] for row in rows] == [row[:4] for row in saved["rows"]]
    for row, was in zip(rows, saved["rows"], strict=True):
        if was[3] == "ok":  # fp32 sums depend a little on the processor
            assert row[4] == pytest.approx(was[4], rel=0.3) and row[5] == pytest.approx(was[5], rel=0.3)
    faults = [[finding.kind, finding.location] for finding in results.faults]
    assert faults == saved["faults"]
