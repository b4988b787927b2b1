"""A compiled backward may write over a weight. test_old_torch.py holds this to the real torch 2.11."""

import json

import pytest
import torch
from torch import nn

import layernorm_specimens
import normlab
from helpers import AS_GIVEN, check_op, cli, kinds, target
from layernorm_specimens import weight_after_failure
from normlab import IN_A_MODEL, Case
from normlab.core import tested
from normlab.core.cases import SEQUENCES
from normlab.report.records import hardware
from normlab.studies.watching import watch

pytestmark = pytest.mark.any_device
GAIN = {role: f"layernorm_specimens.weight_after_failure:{role}" for role in ("reference", "example")}


def audit(name, modes="compiled", **options):
    return normlab.audit(target("models", name), modes=modes, vary="none", **options)


@pytest.mark.long
def test_a_check_finds_it_although_the_failed_analysis_is_allowed(run_script):
    kernel = "layernorm_specimens.weight_after_failure:gain"
    results = normlab.check(kernel, modes="compiled", allow="analysis-failed", **GAIN | AS_GIVEN)
    (finding,) = results.faults
    assert finding.kind == "weight-overwritten" and "W of scale_row (a parameter" in finding.summary
    assert ("seen in the values" in finding.summary) == (finding.seen_in == "values")
    assert any(each.case.usage.sequence == IN_A_MODEL and each.evidence.graphs for each in results.probes)
    with pytest.raises(AssertionError, match="backward may write over"):
        run_script(finding.script)
    run_script(finding.script.replace("import gain as", "import reference as"))


def test_it_goes_with_the_donation_or_with_the_store():
    risky = Case(layernorm_specimens.target("weight-overwritten"), "compiled", "fp32", (4, 16))
    risky = risky.but(sequence=IN_A_MODEL)
    assert kinds(normlab.judge([risky])) == ["weight-overwritten"]
    safe = [risky.but(cure="no-donation"), risky.but(target=layernorm_specimens.target("sound"))]
    results = normlab.judge(safe)
    assert not results.faults and set(results.table.verdict) == {"ok"}


@pytest.mark.parametrize(
    ("name", "faults"), [("uses_up_its_input", []), ("keeps_its_input", ["weight-overwritten"])]
)
def test_an_input_that_eager_uses_up_too_is_not_at_risk(name, faults):
    options = {"modes": "compiled", "vary": "none", "allow": "input-overwritten,analysis-failed"}
    results = check_op("donating", name, "square", **options)
    assert [each.kind for each in results.faults] == faults, results
    assert set(results.table.verdict) == {"ok"}


def test_saved_sizes_do_not_hide_it():
    case = Case(layernorm_specimens.target("weight-overwritten"), "dynamic", "fp32", (4, 16))
    (donation,) = normlab.judge([case]).one().evidence.donations
    assert (donation.argument, donation.is_parameter) == ("W", True)


def test_a_weight_that_only_the_compiled_step_changes_is_seen_in_its_values():
    def decays(x, weight):
        y = x * weight
        if torch.compiler.is_compiling():
            weight.data.mul_(0.5)
        return y.detach() + 0 * x

    example = torch.randn(4, 8), nn.Parameter(torch.ones(8))
    results = normlab.check(decays, reference=torch.mul, example=example, modes="dynamo", backward=False)
    assert [(each.kind, each.seen_in) for each in results.faults] == [("weight-overwritten", "values")]


def test_an_op_that_is_wrong_only_on_its_second_step_is_found():
    def ages(x, weight):
        weight.steps = getattr(weight, "steps", 0) + torch.is_grad_enabled()
        return x * weight * (1 + 0.1 * (weight.steps > 1))

    example = torch.randn(4, 8), nn.Parameter(torch.ones(8))
    results = normlab.check(ages, reference=lambda x, weight: x * weight, example=example, modes="eager")
    assert SEQUENCES[IN_A_MODEL] in [finding.condition for finding in results.faults]


def test_an_audit_names_the_layer_and_gives_no_other_fault(run_script):
    results = audit("with_a_weight_at_risk", "compiled,replay", allow="analysis-failed")
    assert [(each.kind, each.module) for each in results.faults] == [
        ("weight-overwritten", "1"),
        ("kernel-dropped", "1"),
    ]
    assert "right again" in results.faults[0].summary
    assert "rounding" not in [finding.kind for finding in results.findings]
    with pytest.raises(AssertionError, match="backward may write over 1.weight"):
        run_script(results.faults[0].script)


@pytest.mark.parametrize("name", ["spoils_its_weight", "spoils_its_table"])
def test_every_run_of_an_audit_starts_from_the_same_weights(name):
    results = audit(name, "dynamo,aot_eager")
    assert [(each.kind, each.module, each.seen_in) for each in results.faults] == [
        ("weight-overwritten", "1", "values")
    ]
    assert set(results.table.verdict) == {"ok"}
    assert results.table.groupby("tensor").limit_ratio.nunique().max() == 1


@pytest.mark.long
def test_watch_reports_the_script_that_is_meant_for_upstream(capfd):
    results = watch(weight_after_failure.__file__)
    assert kinds(results) == ["weight-overwritten", "analysis-failed"]
    assert results.faults[0].seen_in == "evidence" and "the weight" in capfd.readouterr().err


@pytest.mark.gpu
@pytest.mark.skipif(not torch.__version__.startswith("2.11."), reason="later releases analyse this kernel")
@pytest.mark.parametrize(
    "command",
    [("audit", target("models", "with_ligers_layer_norm")), ("check", "liger==0.6.2", "--dtypes", "bf16")],
)
def test_a_gpu_shows_it_in_the_values_of_the_reports_layer(command, tmp_path):
    assert cli(*command, "--allow", "analysis-failed", "--json", tmp_path / "out.json") == 1
    findings = json.loads((tmp_path / "out.json").read_text())["findings"]
    faults = {each["kind"]: each["seen_in"] for each in findings if each["severity"] == "fault"}
    faults.pop("narrow-intermediate", None)
    assert faults == {"weight-overwritten": "values", "kernel-dropped": None}


@pytest.mark.parametrize(("version", "is_newer"), [("2.9.1", False), ("2.100.0.dev1+cpu", True)])
def test_a_result_says_if_its_torch_is_newer_than_any_tested(version, is_newer):
    environment = normlab.environment() | {"torch": version}
    gaps = normlab.Results([], [], environment).gaps
    assert any("newer than any" in gap for gap in gaps) == is_newer == ("newer" in hardware(environment))


def test_make_installs_no_torch_that_is_newer(request):
    limits = (request.config.rootpath / "constraints.txt").read_text().split()
    assert f"torch<={tested.NEWEST_TESTED_TORCH}" in limits
