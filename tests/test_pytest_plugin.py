"""`pytest --normlab` on a suite that was written for CUDA, and `normlab emulate` with arguments."""

import re
import subprocess
import sys

import pytest

from helpers import cli

pytestmark = pytest.mark.any_device
SUITE = """
import pytest, torch, triton
import triton.language as tl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

@triton.jit
def double(X, Y, Total, n, SLIP: tl.constexpr):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    if SLIP == "stray":
        x = tl.load(X + at)  # stray
    else:
        x = tl.load(X + at, at < n, 0.0)
    tl.store(Y + at, 2 * x, at < n)  # tail
    if SLIP == "race":
        tl.store(Total, tl.load(Total) + tl.sum(x))  # race
    elif SLIP == "unzeroed":
        tl.store(Total + at, tl.load(Total + at, at < 1) + x, at < 1)  # unzeroed
    else:
        tl.atomic_add(Total, tl.sum(x))

def run(x, slip):
    y, workspace = torch.empty_like(x), torch.empty(4, device="cuda")
    workspace[: slip != "unzeroed"] = 0
    double[(len(x) // 16 + (slip != "tail"),)](x, y, workspace, len(x), slip)
    return y

@pytest.mark.parametrize("slip", ["sound", "stray", "tail", "race", "unzeroed"])
def test_double(slip):
    x = torch.randn(40, device="cuda")
    y = run(x, slip)
    torch.testing.assert_close(y[:32], 2 * x[:32])

@pytest.mark.normlab_allow("out-of-bounds")
def test_known():
    run(torch.randn(40).cuda(), "stray")

def test_a_reference_in_bf16():
    x, norm = torch.randn(512, 64, device="cuda").bfloat16(), torch.nn.LayerNorm(64).cuda().bfloat16()
    norm(x).backward(x)
    true = (torch.nn.functional.layer_norm(x.double(), [64]) * x).sum(0)
    torch.testing.assert_close(norm.weight.grad.double(), true, rtol=2**-8, atol=0)

def test_its_own_failure():
    assert run(torch.ones(40, device="cuda"), "sound")[0] == 3

def test_a_weight():
    from layernorm_specimens import weight_after_failure as gain
    torch.compile(gain.gain)(*gain.example(torch.device("cuda"))).sum().backward()
"""


def run_suite(folder, *flags):
    (folder / "test_suite.py").write_text(SUITE)
    command = [sys.executable, "-m", "pytest", "-p", "normlab.pytest_plugin", "-q", "-rA", *flags]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    outcomes = re.findall(r"(?m)^(PASSED|FAILED) test_suite.py::test_(?:double\[)?(\w+)", done.stdout)
    return {name: outcome for outcome, name in outcomes}, done.stdout + done.stderr


@pytest.mark.long
@pytest.mark.parametrize("flags", [[], ["-n", "2"]])
def test_each_test_at_fault_fails_with_its_line(tmp_path, flags):
    outcomes, printed = run_suite(tmp_path, "--normlab", *flags)
    assert [name for name in sorted(outcomes) if outcomes[name] == "PASSED"] == [
        "a_reference_in_bf16",
        "known",
        "sound",
    ], printed
    kinds = {
        "stray": "out-of-bounds",
        "tail": "unwritten-memory",
        "race": "unrepeatable",
        "unzeroed": "unwritten-memory",
    }
    for slip, kind in kinds.items():
        line = next(number for number, text in enumerate(SUITE.splitlines(), 1) if text.endswith(f"# {slip}"))
        assert f"normlab: {kind} at test_suite.py:{line}\n" in printed
    assert "== 3" in printed and "normlab: analysis-failed" in printed
    assert "normlab: Allowed: out-of-bounds" in printed and "7 eager Triton launches" in printed


@pytest.mark.long
def test_kinds_can_be_allowed_for_a_whole_run(tmp_path):
    allowing = ["--normlab", "-k", "double", "--normlab-allow"]
    outcomes, printed = run_suite(tmp_path, *allowing, "unwritten-memory,unrepeatable")
    assert [name for name in outcomes if outcomes[name] == "FAILED"] == ["stray"], printed
    assert "did you mean out-of-bounds" in run_suite(tmp_path, *allowing, "out-of-bound")[1]


def test_without_the_flag_nothing_is_imported(tmp_path):
    test = "import sys\ndef test_it():\n    loaded = [name for name in sorted(sys.modules) if name[:5] in "
    test += "('torch', 'norml')]\n    assert loaded == ['normlab', 'normlab.pytest_plugin']"
    (tmp_path / "test_it.py").write_text(test)
    assert (
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-p", "normlab.pytest_plugin"], cwd=tmp_path
        ).returncode
        == 0
    )


@pytest.mark.parametrize("program", [["mine.py"], ["-m", "mine"]])
def test_emulate_passes_arguments_on(tmp_path, monkeypatch, program):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "import sys\nsys.exit(7 if sys.argv[1:] == ['-m', 'a b', '--json', '--', '-h'] else 1)"
    )
    assert cli("emulate", *program, "-m", "a b", "--json", "--", "-h") == 7
    assert cli("emulate") == 2 == cli("emulate", "-m")
