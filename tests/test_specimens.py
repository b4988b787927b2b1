import logging
import runpy
import subprocess
import sys

import pytest
import torch
from torch._higher_order_ops import triton_kernel_wrap

import layernorm_specimens
import normlab
from helpers import SMALL, kinds
from layernorm_specimens import SPECIMENS
from normlab.diagnose.detectors import DETECTORS

NOTES = ("rounding", "scalar-widened", "refused")
FAULTS = [
    pytest.param(kind, marks=[pytest.mark.gpu] * (kind == "index-overflow"))
    for kind in SPECIMENS
    if kind not in ("sound", *NOTES)
]


def check(kind):
    return normlab.check(layernorm_specimens.target(kind), shape=SMALL, modes=SPECIMENS[kind])


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    """In this process, to save importing torch for each. What a script switches on is put back."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(logging.getLogger("torch._dynamo"), "filters", [])
    monkeypatch.setattr(triton_kernel_wrap, "generate_ttir", triton_kernel_wrap.generate_ttir)

    def run(source):
        torch.compiler.reset()
        (tmp_path / "script.py").write_text(source)
        runpy.run_path(str(tmp_path / "script.py"))

    caches_were_off = (
        torch.compiler.config.force_disable_caches
        if hasattr(torch.compiler.config, "force_disable_caches")
        else False
    )
    yield run
    torch.use_deterministic_algorithms(False)
    torch._inductor.config.force_disable_caches = caches_were_off


def test_every_detector_has_a_specimen():
    assert {detector.KIND.name for detector in DETECTORS} < set(SPECIMENS)


@pytest.mark.parametrize("kind", FAULTS)
def test_a_specimen_gets_its_kind_and_a_script_that_tells_it_from_the_sound_one(kind, run_script):
    results = check(kind)
    assert kinds(results) == [kind]
    (finding,) = results.faults
    assert finding.case.elements <= 3 * 1025 or kind == "index-overflow"
    assert "import normlab" not in finding.script
    with pytest.raises(RuntimeError if kind == "index-overflow" else AssertionError):
        run_script(finding.script)
    run_script(
        finding.script.replace(
            f"from layernorm_specimens.{kind.replace('-', '_')} ", "from layernorm_specimens.sound "
        )
    )


def test_a_script_needs_no_help_from_normlab(tmp_path):
    (tmp_path / "script.py").write_text(check("padding-in-variance").faults[0].script)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.returncode == 1 and "y: the RMS error is" in done.stderr


@pytest.mark.parametrize("kind", NOTES)
def test_a_note_is_no_fault(kind):
    results = check(kind)
    expected = True
    if kind == "scalar-widened":  # only some releases pass a float as fp64
        expected = results.measurements[-1].evidence.scalar_types["forward_kernel"]["eps"] == "fp64"
    assert not results.faults and (kind in [finding.kind for finding in results.findings]) == expected


def test_the_sound_one_is_quiet():
    assert {finding.kind for finding in check("sound").findings} <= {"rounding"}


def test_the_location_is_the_line_of_the_cast():
    file, line = check("kernel-dropped").faults[0].location.split(":")
    assert file == "layernorm_specimens/kernel_dropped.py"
    assert "n_cols.to(" in layernorm_specimens.source("kernel-dropped").splitlines()[int(line) - 1]


def test_what_a_cpu_cannot_judge_is_skipped(device):
    verdicts = {seen.tensors["y"].verdict for seen in check("sound").probes if seen.case.rows >= 2**16}
    assert verdicts == ({"ok"} if device == "cuda" else {"skipped"})
