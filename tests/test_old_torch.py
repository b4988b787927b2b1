"""The reporter's own stack and other real releases, and replay held to them."""

import json
import subprocess
import sys
from contextlib import closing

import pytest

import layernorm_specimens
import normlab
from helpers import ROOT, cli, environment
from normlab import Case
from normlab.diagnose.compiling import compiler_findings
from normlab.diagnose.dropped import dropped_kernels
from normlab.diagnose.investigation import pairs_of
from normlab.session.environments import python_with_torch
from normlab.session.session import Session, shared_session

pytestmark = pytest.mark.old_torch


@pytest.fixture(scope="module")
def old():
    with closing(Session(python_with_torch("2.8.0"))) as session:
        assert (session.environment["torch"][:5], session.environment["triton"]) == ("2.8.0", "3.4.0")
        yield session


def pair(session, target, mode, dtype="bf16"):
    return pairs_of(session, [session.measure(Case(target, mode, dtype, (4, 8, 768)))])[0]


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_compiling_drops_the_kernel_of_liger_0_6_2(old, dtype):
    (finding,) = compiler_findings([pair(old, "liger==0.6.2", "compiled", dtype)])
    assert (finding.kind, finding.location) == ("kernel-dropped", "liger_kernel/ops/layer_norm.py:66")


@pytest.mark.parametrize("target", ["liger==0.6.3", "triton", layernorm_specimens.target("sound")])
def test_sound_kernels_are_kept(old, target):
    compiled, eager = pair(old, target, "compiled")
    assert compiled.having("ok") == ("y", "dx", "dw", "db")
    assert compiled.evidence.launches == eager.evidence.launches != ()


@pytest.mark.parametrize("target", ["liger==0.6.2", layernorm_specimens.target("kernel-dropped")])
def test_replay_drops_the_same_launches(old, target):
    real, replayed = pair(old, target, "compiled"), pair(shared_session(), target, "replay")
    assert dropped_kernels(*real) == dropped_kernels(*replayed) != []
    assert real[0].evidence.launches == replayed[0].evidence.launches


def test_the_new_fallback_alone_mends_it(old):
    compiled, _ = pair(old, "liger==0.6.2", "mended")
    assert compiled.evidence.analysis_failures and not compiled.faulty


def outcomes(python, mode):
    """What becomes of each launch in targets/dropping.py, in one process."""
    command = [python, ROOT / "tests" / "targets" / "dropping.py", mode]
    done = subprocess.run(command, env=environment(PYTHONPATH=ROOT), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def on_2_10():
    return outcomes(python_with_torch("2.10.0"), "compiled")


def test_the_evidence_shows_a_drop_exactly_where_torch_2_10_is_wrong(on_2_10):
    wrong = {name for name, outcome in on_2_10.items() if outcome["result"] == "wrong"}
    assert {name for name, outcome in on_2_10.items() if outcome["dropped"]} == wrong
    assert {"method", "default", "asm", "string", "threshold", "descriptor"} <= wrong


@pytest.mark.parametrize("release", ["2.11.0", "installed"])
def test_replay_does_what_torch_2_10_does(on_2_10, release):
    python = sys.executable if release == "installed" else python_with_torch(release)
    assert outcomes(python, "replay") == on_2_10


def test_torch_2_11_does_what_the_remedies_say():
    on_2_11 = outcomes(python_with_torch("2.11.0"), "compiled")
    causes = {cause for outcome in on_2_11.values() for _, cause, _ in outcome["dropped"]}
    assert causes == {"symbolic", "operation", "address"}
    assert {on_2_11[name]["result"] for name in ("method", "division_by_a_constant", "default", "asm")} == {
        "right"
    }
    assert on_2_11["string"]["result"] == "raised"


def test_the_notebook_maps_a_real_environment(tmp_path):
    releases = ["-p", "torch_versions", "2.8.0", "-p", "liger_versions", "0.6.2,0.6.3"]
    assert cli("render", "--only", "04", *releases, "--out", tmp_path) == 0
    cells = normlab.load(tmp_path, "releases")
    assert list(cells.torch) == ["2.8.0"] * 2 and list(cells.outcome) == ["kernel dropped", "correct"]
