"""A model against another that it should equal."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import normlab
from helpers import ROOT, cli, target
from normlab import UsageError, plots
from targets.models import WIDTH, Block, Double

pytestmark = pytest.mark.any_device


class Twice(nn.Module):
    def forward(self, x):
        return 2 * x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.RMSNorm(WIDTH, 1e-6), Block()) for _ in range(3))
        self.is_fused = False

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return {"loss": x.float().square().mean(), "logits": None if self.is_fused else x}


@pytest.fixture
def pair(device):
    """With a Triton kernel, and in plain torch."""
    torch.manual_seed(0)
    plain = copy.deepcopy(model := Net().to(device, torch.bfloat16))
    for layer in plain.layers:
        layer[1].twice = Twice()
    return model, (torch.randn(24, WIDTH).to(device, torch.bfloat16) / 8,), plain


def test_equal_models_pass_uncompiled_on_the_outputs_that_both_have(pair):
    model, batch, plain = pair
    model.is_fused = True
    results = normlab.audit(model, batch, reference=plain.float())
    results.assert_ok()
    assert [each.case.mode for each in results] == ["eager"] and len(results.one().gradients) == 15
    assert "Only one of the two models gives logits" in " ".join(results.gaps)


@pytest.mark.parametrize("eps", [1e-1, 1e-4])
def test_another_eps_is_traced_to_its_norm_even_below_a_rounding(pair, eps, run_script):
    model, batch, plain = pair
    model.layers[1][0].eps = eps
    results = normlab.audit(model, batch, reference=plain)
    (finding,) = results.faults
    assert (finding.kind, finding.modules) == ("differs", ("layers.1.0",))
    assert "in its forward" in finding.summary and f"Its eps is {eps}" in finding.summary
    with pytest.raises(AssertionError, match="further from the reference"):
        run_script(finding.script)
    assert normlab.check(finding, modes="eager", dtypes="fp32", vary="none").faults


class HalfAGradient(Double):
    def forward(self, x):
        y = super().forward(x)
        return 0.95 * y + 0.05 * y.detach()


def test_a_wrong_backward_is_traced_and_shown_by_depth(pair):
    model, batch, plain = pair
    model.layers[2][1].twice = HalfAGradient(None)
    results = normlab.audit(model, batch, reference=plain)
    (finding,) = results.faults
    assert finding.module == "layers.2.1.twice" and "in its backward" in finding.summary
    assert "finds gradient-formula" in finding.summary
    errors = normlab.layer_errors(results)
    assert len(errors) == 6 and plots.errors_by_depth(errors).png()


def test_a_lost_weight_is_a_difference_and_other_weights_are_refused(pair):
    model, batch, plain = pair
    nn.init.normal_(plain.layers[0][0].weight)
    (finding,) = normlab.audit(model, batch, reference=plain).faults
    assert finding.module == "layers.0.0" and "Its weight has other values" in finding.summary
    with pytest.raises(UsageError, match="have other weights"):
        normlab.audit(model, batch, reference=Net().to(batch[0].device, torch.bfloat16))


def test_work_that_has_moved_between_two_modules_is_no_fault(device):
    plain = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Tanh(), nn.Identity())).to(device)
    model = copy.deepcopy(plain)
    model[1] = nn.Sequential(nn.Identity(), nn.Tanh())
    results = normlab.audit(model, torch.randn(4, 8, device=device) * 4, reference=plain)
    assert not results.faults and "quite unlike" in " ".join(results.gaps)


def test_the_commands_reference_escapes_the_models_patches(tmp_path):
    arguments = target("models", "with_a_patched_class"), "--reference", target("models", "two_activations")
    assert cli("audit", *arguments, "--json", tmp_path / "out.json") == 1
    assert json.loads((tmp_path / "out.json").read_text())["findings"][0]["module"] == "1"


@pytest.mark.sweep
def test_a_live_llama_with_liger_lora_and_checkpointing():
    """In a process of its own, since Liger patches transformers for good."""
    subprocess.run([sys.executable, ROOT / "tests" / "targets" / "live_llama.py"], check=True)
