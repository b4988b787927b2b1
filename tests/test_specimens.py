import subprocess
import sys

import pytest

import layernorm_specimens
import normlab
from helpers import SMALL, kinds
from layernorm_specimens import SPECIMENS
from normlab.core.finding import FAULT_KINDS
from normlab.report.kinds import KINDS

NOTES = ("rounding", "scalar-widened", "refused")
ON_A_GPU = ("index-overflow", "stream-ignored")
FAULTS = [
    pytest.param(kind, marks=[pytest.mark.gpu] * (kind in ON_A_GPU))
    for kind in SPECIMENS
    if kind not in ("sound", "out-of-bounds", *NOTES)
]


def check(kind, dtypes=None):
    return normlab.check(layernorm_specimens.target(kind), shape=SMALL, dtypes=dtypes, modes=SPECIMENS[kind])


def test_every_kind_has_a_specimen():
    assert set(KINDS) < set(FAULT_KINDS)
    assert set(FAULT_KINDS) - set(SPECIMENS) == {"differs"}  # that takes two models


@pytest.mark.sweep
@pytest.mark.parametrize("kind", FAULTS)
def test_a_specimen_gets_its_kind_and_a_script_that_tells_it_from_the_sound_one(kind, run_script):
    results = check(kind)
    assert kinds(results) == [kind]
    (finding,) = results.faults
    assert finding.case.elements <= 3 * 1025 or kind == "index-overflow"
    assert "from normlab" not in finding.script and len(finding.script.splitlines()) < 170
    with pytest.raises(
        {"index-overflow": RuntimeError, "target-error": AttributeError}.get(kind, AssertionError)
    ):
        run_script(finding.script)
    run_script(
        finding.script.replace(
            f"from layernorm_specimens.{kind.replace('-', '_')} ", "from layernorm_specimens.sound "
        )
    )


@pytest.mark.long
def test_a_script_needs_no_help_from_normlab(tmp_path):
    (tmp_path / "script.py").write_text(check("padding-in-variance", "fp32").faults[0].script)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.returncode == 1 and "y: the RMS error is" in done.stderr


@pytest.mark.sweep
@pytest.mark.parametrize("kind", NOTES)
def test_a_note_is_no_fault(kind):
    results = check(kind)
    expected = True
    if kind == "scalar-widened":  # only some releases pass a float as fp64
        expected = results.measurements[-1].evidence.scalar_types["forward_kernel"]["eps"] == "fp64"
    assert not results.faults and (kind in [finding.kind for finding in results.findings]) == expected


@pytest.mark.sweep
def test_the_sound_one_is_quiet():
    assert {finding.kind for finding in check("sound").findings} <= {"rounding"}


@pytest.mark.sweep
def test_the_location_is_the_line_of_the_cast():
    file, line = check("kernel-dropped", "fp32").faults[0].location.split(":")
    assert file == "layernorm_specimens/kernel_dropped.py"
    assert "n_cols.to(" in layernorm_specimens.source("kernel-dropped").splitlines()[int(line) - 1]


@pytest.mark.long
def test_a_stray_load_is_found_at_its_line_and_by_its_script(tmp_path, device):
    (finding,) = check("out-of-bounds", "fp32").faults
    line = int(finding.location.split(":")[1])
    assert finding.kind == "out-of-bounds"
    assert "tl.load(W + cols)" in layernorm_specimens.source("out-of-bounds").splitlines()[line - 1]
    for specimen, code in (("out_of_bounds", 1), ("sound", 0)):
        (tmp_path / "script.py").write_text(finding.script.replace(".out_of_bounds ", f".{specimen} "))
        command = [sys.executable, *["-m", "normlab", "emulate"] * (device == "cpu"), tmp_path / "script.py"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == code and ("out-of-bounds load" in done.stderr) == bool(code), done.stderr


@pytest.mark.long
def test_what_a_cpu_cannot_judge_is_a_gap(device):
    results = check("sound")
    verdicts = {each.first.verdict for each in results.probes if each.case.rows >= 2**16}
    assert verdicts == ({"ok"} if device == "cuda" else set())
    assert ("index limits" in results.headline()) == (device == "cpu")
