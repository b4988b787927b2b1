"""Which launches the compiler drops, and why. test_old_torch.py holds replay to the real releases."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import normlab
from helpers import target
from normlab import Case
from normlab.engine.compiled import pairs_of
from normlab.hooks import compiler, replay
from normlab.report.notes import compiler_findings
from normlab.session.session import shared_session
from targets import dropping

pytestmark = pytest.mark.any_device
# A copy, its kernel, the cause, and the stage that removes it.
DROPPED = [
    ("method", "method_kernel", "scalar", "inductor"),
    ("attribute_in_a_helper", "attribute_kernel", "scalar", "inductor"),
    ("in_a_triton_op", "method_kernel", "scalar", "inductor"),
    ("division_by_a_constant", "dividing_kernel", "constant", "inductor"),
    ("default", "default_kernel", "default", "inductor"),
    ("one_of_two", "default_kernel", "default", "inductor"),
    ("asm", "asm_kernel", "asm", "inductor"),
    ("string", "bare_string_kernel", "string", "inductor"),
    ("threshold", "threshold_kernel", "symbolic", "aot_eager"),
    ("descriptor", "accumulating_kernel", "operation", "aot_eager"),
    ("descriptor_beside_a_store", "two_outputs_kernel", "operation", "aot_eager"),
    ("loaded_address", "indirect_kernel", "address", "aot_eager"),
]
NOT_TO_BLAME = [
    "plain",
    "asm_turned_off",
    "constexpr_string",
    "unread_results",
    "store_turned_off",
    "in_a_custom_op",
    "never_traced",
]


@pytest.fixture(autouse=True)
def cold_compiles():
    with (
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def findings_for(name, mode, **options):
    session = shared_session()
    case = Case(target("dropping", name), mode, "fp32", (8, 16), **{"backward": False} | options)
    measurement = session.measure(case)
    findings = compiler_findings(pairs_of(session.measure, [measurement]))
    return [finding for finding in findings if finding.kind in ("kernel-dropped", "analysis-failed")]


def line_at(location):
    return Path(dropping.__file__).read_text().splitlines()[int(location.rpartition(":")[2]) - 1]


@pytest.mark.parametrize(("name", "kernel", "cause", "stage"), DROPPED)
def test_one_compiled_run_shows_the_drop_and_its_cause(device, name, kernel, cause, stage):
    outcome = dropping.outcome(dropping.COPIES[name], "replay", device)
    assert outcome["result"] == "wrong"
    assert set(map(tuple, outcome["dropped"])) == {(kernel, cause, stage)}


@pytest.mark.parametrize("name", NOT_TO_BLAME)
def test_a_launch_that_is_not_lost_is_not_blamed(device, name):
    outcome = dropping.outcome(dropping.COPIES[name], "replay", device)
    assert (outcome["result"], outcome["dropped"]) == ("right", [])


@pytest.mark.parametrize("name", ["descriptor", "loaded_address"])
@pytest.mark.parametrize("mode", ["compiled", "aot_eager"])
def test_a_missed_write_is_dropped_by_the_installed_torch(device, name, mode):
    outcome = dropping.outcome(dropping.COPIES[name], mode, device)
    is_mended = name == "descriptor" and torch.__version__ >= (2, 16)
    assert (outcome["result"], len(outcome["dropped"])) == (("right", 0) if is_mended else ("wrong", 1))


@pytest.mark.skipif(torch.__version__ < (2, 14), reason="the remedies speak of torch 2.14")
@pytest.mark.parametrize("name", ["threshold", "default", "asm", "division_by_a_constant"])
def test_upgrading_helps_where_the_remedy_says_so(device, name):
    outcome = dropping.outcome(dropping.COPIES[name], "compiled", device)
    assert (outcome["result"], outcome["dropped"]) == ("right", [])


@triton.jit
def _mended_kernel(X, Y, rows, spare):
    spare = tl.cast(spare, tl.int32)
    if tl.program_id(0) >= rows:
        tl.store(Y, rows // spare)
    offsets = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(Y + offsets, tl.load(X + offsets), mask=rows > 2)


def test_the_remedies_for_a_constant_and_a_symbolic_size_work(device):
    x, y = torch.randn(8, 16, device=device), torch.zeros(8, 16, device=device)
    torch._dynamo.mark_dynamic(x, 0)
    with compiler.compiling(lambda x, y: _mended_kernel[(len(x),)](x, y, len(x), 0), "replay") as (copy, _):
        copy(x, y)
    assert torch.equal(x, y)


def test_a_graph_that_dynamo_abandons_is_not_blamed(device):
    # A float that changes is traced as a symbol first, and then again with its value.
    def copy_if_small(x, y, least):
        dropping.threshold_kernel[(8,)](x, y, 1, least)

    with compiler.compiling(copy_if_small, "replay") as (copy, compilation):
        for least in (0.5, 0.25):
            x, y = torch.randn(8, 16, device=device), torch.zeros(8, 16, device=device)
            copy(x, y, least)
            assert torch.equal(x, y)
    assert [each.dropped for each in compilation.analyses.launches()] == [False, False]


def test_only_the_lost_launch_of_a_kernel_is_marked(device):
    with compiler.compiling(dropping.one_of_two, "replay") as (copy, compilation):
        copy(torch.randn(8, 16, device=device), torch.zeros(8, 16, device=device))
    first, lost, last = compilation.analyses.launches()
    assert [each.generated for each in (first, lost, last)] == [True, False, True]
    assert (lost.writes, lost.taken_to_write, lost.cause.culprits) == (("Y",), (), ("NEGATE",))


def test_each_cause_is_one_finding_with_its_own_remedy():
    scalar, default = findings_for("three_faulty_kernels", "replay")
    assert {(each.kind, each.stage) for each in (scalar, default)} == {("kernel-dropped", "inductor")}
    assert "method_kernel and attribute_kernel" in scalar.summary and "one.to(" in line_at(scalar.location)
    assert "tl.cast(n, tl.float32)" in scalar.remedy
    assert "Pass NEGATE" in default.remedy and "tl.cast" not in default.remedy
    assert line_at(default.location).startswith("def default_kernel")


def test_a_failure_without_a_drop_has_the_same_remedy():
    scalar, default = findings_for("three_faulty_kernels", "mended")
    assert {(each.kind, each.severity) for each in (scalar, default)} == {("analysis-failed", "fault")}
    assert "tl.cast(n, tl.float32)" in scalar.remedy and "Pass NEGATE" in default.remedy


@pytest.mark.skipif(torch.__version__ < (2, 14), reason="older releases do not fail on it")
def test_a_failure_that_torch_2_10_does_not_share_is_no_fault():
    (finding,) = findings_for("with_asm_turned_off", "compiled")
    assert (finding.kind, finding.severity) == ("analysis-failed", "note")


def test_a_launch_lost_in_backward_is_found_though_forward_keeps_the_kernel():
    (finding,) = findings_for("lost_in_backward", "replay", backward=True)
    assert finding.kind == "kernel-dropped" and "keeps another launch of default_kernel" in finding.summary


def test_a_silent_drop_is_a_finding_at_the_kernels_definition():
    (finding,) = findings_for("through_an_address", "compiled")
    assert (finding.kind, finding.stage) == ("kernel-dropped", "aot_eager")
    assert line_at(finding.location).startswith("def indirect_kernel")
    assert "Upgrading does not help" in finding.remedy


def test_replay_works_with_a_second_shape_and_backward(device):
    from layernorm_specimens.kernel_dropped import layer_norm

    with compiler.compiling(layer_norm, "replay") as (norm, compilation):
        for rows in (4, 6):
            x, weight, bias = (
                torch.randn(*s, device=device).requires_grad_() for s in ((rows, 16), [16], [16])
            )
            norm(x, weight, bias, 1e-5).sum().backward()
    launches = compilation.analyses.launches()
    assert [each.kernel for each in launches if each.dropped] == ["forward_kernel"] * 2


@pytest.mark.long
def test_the_replay_file_works_on_its_own(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        Path(replay.__file__).read_text()
        + f"""
import sys
sys.path.insert(0, {str(Path(dropping.__file__).parent)!r})
import dropping

torch.compiler.config.force_disable_caches = True
x = torch.ones(8, 16, device="cuda" if torch.cuda.is_available() else "cpu")
for fallback in ("old", "new"):
    torch.compiler.reset()
    y = torch.zeros_like(x)
    with replaying(fallback):
        torch.compile(dropping.method)(x, y)
    print(fallback, torch.equal(x, y))
"""
    )
    runner = [] if torch.cuda.is_available() else ["-m", "normlab", "emulate"]
    printed = subprocess.run([sys.executable, *runner, script], capture_output=True, text=True, check=True)
    assert printed.stdout.split() == ["old", "False", "new", "True"]


@pytest.mark.gpu
def test_a_descriptor_made_on_the_host_is_followed(device):
    outcome = dropping.outcome(dropping.host_descriptor, "compiled", device)
    assert outcome["result"] == "wrong"
    assert outcome["dropped"] == [["host_descriptor_kernel", "operation", "aot_eager"]]


@pytest.mark.gpu
def test_a_launch_replayed_from_a_cuda_graph_is_not_dropped():
    results = normlab.judge([Case("liger==0.6.3", "reduce-overhead", shape=(8, 64))])
    launches = results.one(mode="reduce-overhead").evidence.analysed
    assert launches and all(each.generated and not each.dropped for each in launches)
