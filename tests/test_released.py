"""What earlier releases shipped and saved still runs and loads."""

import shutil

import pytest

import normlab
from helpers import ROOT, cli, parameter_flags
from normlab import plots, sentences
from normlab.workbook.batch import read_batch

RELEASED = ROOT / "tests" / "released"
QUICK = {"shape": "8,96", "steps": 5, "dtypes": "bf16", "widths": 768, "elements": 2**22, "layer": "ln_f"}


@pytest.mark.parametrize(
    "batch", sorted(RELEASED.glob("*/*/*.yaml")), ids=lambda path: f"{path.parts[-3]}-{path.stem}"
)
def test_its_batch_files_are_read(batch):
    runs = read_batch(batch)
    assert runs and all(run.notebook.is_file() for run in runs)


@pytest.mark.parametrize("commit", ["2e13ef5", "79fc323"])
def test_its_results_load_and_compare(commit):
    results = RELEASED / commit / "results"
    assert "unwritten" in set(normlab.load(results).verdict)
    assert "kernel-dropped" in set(normlab.load(results, "findings").kind)
    assert cli("diff", results, results) == 0


def test_a_data_file_opens_alone():
    findings = normlab.load(RELEASED / "2e13ef5" / "06_your_kernel.json", "findings")
    assert "padding-in-variance" in set(findings.kind)


def test_a_map_of_ops_that_were_compiled_alone_does_not_call_torch_2_11_safe():
    cells = normlab.load(RELEASED / "79fc323" / "04_versions.json", "releases")
    told = " ".join([sentences.map_answer(cells), *sentences.map_advice(cells)])
    assert "weights were not examined" in told and "Move to torch" not in told
    assert "every Liger release" not in told and plots.version_map(cells).png()


@pytest.mark.sweep
@pytest.mark.parametrize("number", range(1, 8))
def test_its_notebooks_render_into_its_results_folder(tmp_path, number):
    notebook = next((RELEASED / "79fc323" / "notebooks").glob(f"0{number}_*.ipynb"))
    shutil.copytree(RELEASED / "79fc323" / "results", tmp_path / "out")
    quick = {name: value for name, value in QUICK.items() if f'"{name} = ' in notebook.read_text()}
    assert cli("render", notebook, "--out", tmp_path / "out", *parameter_flags(quick)) == 0
    assert len(normlab.load(tmp_path / "out" / f"{notebook.stem}.json", "conclusions"))
