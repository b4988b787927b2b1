"""The reporter's own stack and other real releases, and replay held to them."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

import layernorm_specimens
import normlab
from helpers import ROOT, cli, environment, parameter_flags
from normlab import Case
from normlab.core.tested import NEWEST_TESTED_TORCH
from normlab.engine.compiled import pairs_of
from normlab.report.dropped import dropped_kernels
from normlab.report.notes import compiler_findings
from normlab.session.environments import python_with_torch
from normlab.session.process import worker_environment
from normlab.session.releases import provide_liger
from normlab.session.session import Session, shared_session

pytestmark = pytest.mark.old_torch
other_releases = pytest.mark.sweep  # CI has only the tests on torch 2.10


@pytest.fixture(scope="module")
def old():
    with closing(Session(python_with_torch("2.8.0"))) as session:
        assert (session.environment["torch"][:5], session.environment["triton"]) == ("2.8.0", "3.4.0")
        yield session


def pair(session, target, mode, dtype="bf16"):
    return pairs_of(session.measure, [session.measure(Case(target, mode, dtype, (4, 8, 768)))])[0]


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@other_releases
def test_compiling_drops_the_kernel_of_liger_0_6_2(old, dtype):
    (finding,) = compiler_findings([pair(old, "liger==0.6.2", "compiled", dtype)])
    assert (finding.kind, finding.location) == ("kernel-dropped", "liger_kernel/ops/layer_norm.py:66")


@pytest.mark.parametrize("target", ["liger==0.6.3", "triton", layernorm_specimens.target("sound")])
@other_releases
def test_sound_kernels_are_kept(old, target):
    compiled, eager = pair(old, target, "compiled")
    assert compiled.having("ok") == ("y", "dx", "dw", "db")
    assert compiled.evidence.launches == eager.evidence.launches != ()


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("width", [100, 4097, 12288, 20481, 65536, 140000])
@other_releases
def test_our_kernels_build_with_the_oldest_triton_at_any_width(old, width, op):
    measurement = old.measure(Case("triton", "eager", "bf16", (3, width), op=op))
    assert set(measurement.having("ok")) >= {"y", "dx", "dw"}, measurement.first.detail


@pytest.mark.parametrize("target", ["liger==0.6.2", layernorm_specimens.target("kernel-dropped")])
@other_releases
def test_replay_drops_the_same_launches(old, target):
    real, replayed = pair(old, target, "compiled"), pair(shared_session(), target, "replay")
    assert dropped_kernels(*real) == dropped_kernels(*replayed) != []
    assert real[0].evidence.launches == replayed[0].evidence.launches


@other_releases
def test_the_new_fallback_alone_mends_it(old):
    compiled, _ = pair(old, "liger==0.6.2", "mended")
    assert compiled.evidence.analysis_failures and not compiled.faulty


def own_packages(folder):
    return worker_environment(folder, inherit_path=False)["PYTHONPATH"]


def outcomes(python, mode):
    """What becomes of each launch in targets/dropping.py, in one process."""
    command = [python, ROOT / "tests" / "targets" / "dropping.py", mode]
    with tempfile.TemporaryDirectory() as folder:
        changes = environment(PYTHONPATH=own_packages(Path(folder)), PYTHONDONTWRITEBYTECODE="")
        done = subprocess.run(command, env=changes, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def on_2_10():
    return outcomes(python_with_torch("2.10.0"), "compiled")


def test_torch_2_10_drops_the_kernel_of_the_report():
    with closing(Session(python_with_torch("2.10.0"))) as session:
        compiled, eager = pair(session, "liger==0.6.2", "compiled")
    (finding,) = compiler_findings([(compiled, eager)])
    assert (finding.kind, finding.location) == ("kernel-dropped", "liger_kernel/ops/layer_norm.py:66")
    assert compiled.first.verdict == "unwritten"


@other_releases
def test_torch_2_11_puts_its_weight_at_risk_and_2_12_does_not(tmp_path):
    cells = normlab.scan_versions("0.6.2", "2.11.0,2.12.1")
    assert cells.outcome[0] in ("weight at risk", "weight overwritten") and cells.outcome[1] == "correct"
    (script,) = normlab.reproducers(cells).script
    assert run_emulated(script, "2.11.0", tmp_path, "0.6.2").endswith("may write over a weight")
    assert run_emulated(script, "2.12.1", tmp_path, "0.6.2") == "passed"


def test_the_evidence_shows_a_drop_exactly_where_torch_2_10_is_wrong(on_2_10):
    wrong = {name for name, outcome in on_2_10.items() if outcome["result"] == "wrong"}
    assert {name for name, outcome in on_2_10.items() if outcome["dropped"]} == wrong
    assert {"method", "default", "asm", "string", "threshold", "descriptor"} <= wrong


@pytest.mark.parametrize(
    "release",
    ["installed", *(pytest.param(each, marks=other_releases) for each in ("2.11.0", NEWEST_TESTED_TORCH))],
)
def test_replay_does_what_torch_2_10_does(on_2_10, release):
    python = sys.executable if release == "installed" else python_with_torch(release)
    assert outcomes(python, "replay") == on_2_10


@other_releases
def test_torch_2_11_does_what_the_remedies_say():
    on_2_11 = outcomes(python_with_torch("2.11.0"), "compiled")
    causes = {cause for outcome in on_2_11.values() for _, cause, _ in outcome["dropped"]}
    assert causes == {"symbolic", "operation", "address"}
    assert {on_2_11[name]["result"] for name in ("method", "division_by_a_constant", "default", "asm")} == {
        "right"
    }
    assert on_2_11["string"]["result"] == "raised"


@other_releases
def test_the_notebook_maps_a_real_environment(tmp_path):
    given = {"torch_versions": "2.8.0", "liger_versions": "0.6.2,0.6.3", "ops": "layer_norm"}
    assert cli("render", "--only", "04", *parameter_flags(given), "--out", tmp_path) == 0
    cells = normlab.load(tmp_path, "releases")
    assert set(cells.torch) == {"2.8.0"} and list(cells.outcome) == ["kernel dropped"] * 2 + ["correct"] * 2


@other_releases
def test_replay_gives_the_cells_of_torch_2_10():
    ops, keys = (
        "rms_norm,fused_add_rms_norm,swiglu",
        ["liger", "op", "entry", "setting", "outcome", "location"],
    )
    real = normlab.scan_versions("0.8.1,0.8.3", "2.10.0", ops=ops)
    replayed = normlab.scan_versions("0.8.1,0.8.3", ops=ops).query("mode == 'replay'")
    assert real[keys].values.tolist() == replayed[keys].values.tolist()
    assert set(real.outcome) == {"correct", "kernel dropped"}


def run_emulated(script, torch, tmp_path, liger="0.8.7"):
    (tmp_path / "script.py").write_text(script)
    program = (
        "import runpy, sys, torch; from normlab.emulation import driver; "
        "torch.cuda.is_available() or driver.enable(); runpy.run_path(sys.argv[1], run_name='__main__')"
    )
    path = os.pathsep.join([own_packages(tmp_path), provide_liger(f"liger=={liger}", use_installed=False)[1]])
    command = [python_with_torch(torch), "-c", program, tmp_path / "script.py"]
    changes = environment(PYTHONPATH=path, TORCHINDUCTOR_CACHE_DIR=tmp_path / torch)
    done = subprocess.run(command, env=changes, capture_output=True, text=True)
    return (done.stderr if done.returncode else done.stdout).splitlines()[-1]


@other_releases
def test_a_reproducer_fails_until_torch_is_upgraded_or_the_workaround_is_used(tmp_path):
    cells = normlab.scan_versions("0.8.7", "2.10.0", ops="swiglu")
    workarounds = {
        "function": "target = torch.compiler.disable(target)",
        "module": "target.forward = torch.compiler.disable(target.forward)",
    }
    for entry, workaround in workarounds.items():
        (script,) = normlab.reproducers(cells[cells.entry == entry]).script
        assert run_emulated(script, "2.10.0", tmp_path).startswith("AssertionError: result 0 is off")
        assert (
            run_emulated(script.replace("\ngot = ", f"\n{workaround}\ngot = "), "2.10.0", tmp_path)
            == "passed"
        )
    assert run_emulated(script, "2.11.0", tmp_path) == "passed"


@pytest.mark.parametrize("name", ["drop_by_descriptor", "drop_under_a_size", "drop_through_address"])
@other_releases
def test_the_scripts_of_silent_drops_fail_on_torch_2_11(name, tmp_path):
    last_line = run_emulated(layernorm_specimens.source(name), "2.11.0", tmp_path)
    assert last_line == "AssertionError: the launch was dropped"


@other_releases
def test_a_damaged_environment_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("NORMLAB_CACHE", str(tmp_path))
    environment_folder = Path(python_with_torch("2.8.0")).parents[1]
    next(environment_folder.glob("lib/*/site-packages/torch/version.py")).unlink()
    assert list(normlab.scan_versions("0.5.10", "2.8.0", ops="softmax").outcome) == ["absent"] * 2
    assert any(environment_folder.glob("lib/*/site-packages/torch/version.py"))
    shutil.rmtree(environment_folder)
