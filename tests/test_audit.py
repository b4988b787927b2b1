"""From a model to the module at fault."""

import json
from dataclasses import dataclass

import pytest
import torch

import normlab
from helpers import AS_GIVEN, cli, target
from normlab import UsageError, plots
from targets import models

pytestmark = pytest.mark.any_device
long = pytest.mark.long


def audit(name, modes="aot_eager", vary="none", **options):
    return normlab.audit(target("models", name), modes=modes, vary=vary, **options)


def places(results):
    return [(finding.kind, finding.modules) for finding in results.faults]


def test_a_batch_may_be_a_dataclass(device):
    @dataclass
    class Batch:
        x: torch.Tensor

    class Reader(torch.nn.Linear):
        def forward(self, batch):
            return super().forward(batch.x) + torch.compiler.is_compiling()

    batch = Batch(torch.randn(4, 8, device=device))
    results = normlab.audit(Reader(8, 8, device=device), batch, modes="aot_eager", vary="none")
    assert places(results) == [("miscompiled", ("",))]


def test_a_sound_model_gets_rounding_with_figures():
    results = audit("sound", "compiled,replay", "sizes,calls")
    results.assert_ok()
    (note,) = results.findings
    assert note.kind == "rounding" and "nearest to its limit" in note.summary
    assert "21 of 21 modules and 10 of 10 Triton launches were compiled" in results.verdict()
    assert not any("eager's alone" in gap for gap in results.gaps)
    assert [each.case.with_gradients for each in results.probes if each.is_right] == [True, False]
    assert len(results.one(mode="replay").gradients) == 20 and "gradients" in repr(results)


@pytest.mark.parametrize(
    ("name", "module", "direction"), [("forward", 2, "forward"), ("backward", 3, "backward")]
)
def test_a_fault_in_one_block_of_five_is_found_there(name, module, direction, run_script):
    (finding,) = audit(f"wrong_{name}").faults
    assert (finding.kind, finding.module, finding.stage) == (
        "miscompiled",
        f"blocks.{module}.twice",
        "dynamo",
    )
    assert f"in its {direction}" in finding.summary and "the model is right again" in finding.summary
    assert "_double_rows" in finding.summary and "models.py:" in finding.location
    with pytest.raises(AssertionError, match="further from eager"):
        run_script(finding.script)
    run_script(finding.script.replace(f"import wrong_{name} as", "import sound as"))


@long
def test_a_fault_that_needs_its_surroundings_belongs_to_the_parent():
    (finding,) = audit("wrong_with_surroundings", "compiled").faults
    assert (finding.kind, finding.modules, finding.stage) == ("miscompiled", ("blocks.1",), "inductor")


@pytest.mark.parametrize(
    ("name", "module", "direction"),
    [("dropped_once", 2, "forward"), pytest.param("dropped_in_backward", 1, "backward", marks=long)],
)
def test_launch_evidence_names_the_one_block_that_loses_a_kernel(name, module, direction, run_script):
    (finding,) = audit(name, "replay").faults
    assert (finding.kind, finding.modules) == ("kernel-dropped", (f"blocks.{module}.twice",))
    assert f"in its {direction}" in finding.summary and "right again" in finding.summary
    with pytest.raises(AssertionError):
        run_script(finding.script)


@pytest.mark.long
def test_one_cause_in_every_layer_is_one_finding_whose_workaround_works(device):
    model, example = models.wrong_everywhere(device)
    (finding,) = normlab.audit(model, example, "dynamo").faults
    assert finding.modules == tuple(f"blocks.{index}.twice" for index in range(5))
    exec(finding.workaround, {"model": model, "torch": torch})
    normlab.audit(model, example, "dynamo").assert_ok()


@long
def test_a_second_fault_is_found_behind_the_first():
    assert places(audit("two_faults", "replay")) == [
        ("kernel-dropped", ("blocks.0.twice",)),
        ("miscompiled", ("blocks.4.twice",)),
    ]


def test_memory_that_eager_leaves_unwritten_is_found():
    assert places(audit("unwritten_in_eager")) == [("unwritten-memory", ("blocks.3.twice",))]


def test_check_takes_the_module_and_its_inputs_from_a_finding(run_script):
    (finding,) = audit("wrong_forward").faults
    results = normlab.check(finding, modes="eager,dynamo", **AS_GIVEN)
    assert [each.kind for each in results.faults] == ["miscompiled"] and results.call == "blocks.2.twice(x)"
    with pytest.raises(AssertionError, match="RMS error"):
        run_script(results.faults[0].script)
    assert not normlab.check(finding, reference=lambda x: 2 * x, modes="eager", **AS_GIVEN).faults
    assert normlab.check(finding, reference=lambda x: 3 * x, modes="eager").faults


def test_each_layers_error_shows_the_one_at_fault():
    errors = normlab.layer_errors(audit("wrong_backward"))
    assert errors[errors.faulty][["layer", "mode", "pass"]].to_numpy().tolist() == [
        ["blocks.3", "aot_eager", "backward"]
    ]
    assert len(errors) == 20 and plots.errors_by_depth(errors).png()


@pytest.mark.parametrize("autocast", [False, pytest.param(True, marks=long)])
def test_an_awkward_live_model_passes_and_is_left_as_it_was(device, autocast):
    model, tokens = models.Awkward().to(device), torch.randint(50, (24,), device=device)
    model(tokens=tokens, labels=tokens)["loss"].backward()
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    gradient, random_state = model.embed.weight.grad.clone(), torch.get_rng_state()
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        results = normlab.audit(model, {"tokens": tokens, "labels": tokens}, vary="none")
    results.assert_ok()
    compiled = results.one(mode="compiled")
    assert compiled.case.dtype == ("bf16" if autocast else "fp32") and compiled.evidence.graphs > 1
    assert compiled.gradients == ("embed.weight.grad", "norm.weight.grad", "norm.bias.grad")
    assert "norm.running_mean" in compiled.having("ok")
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(model.embed.weight.grad, gradient) and torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.long
def test_other_dropout_masks_are_no_fault_and_hide_none(device):
    class Reordered(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x.flip(0)).flip(0) if torch.compiler.is_compiling() else super().forward(x)

    faulty, example = models.wrong_backward(device)
    results = normlab.audit(
        Reordered(torch.nn.Dropout(0.2), torch.nn.Linear(32, 4)).to(device), example, "dynamo"
    )
    assert not results.findings and "right without" in results.unjudged[0]
    results = normlab.audit(torch.nn.Sequential(torch.nn.Dropout(0.2), faulty), example, "dynamo")
    assert places(results) == [("miscompiled", ("1.blocks.3.twice",))]


def test_any_callable_is_a_model(device):
    model, (x,) = models.wrong_backward(device)
    results = normlab.audit(lambda x: model(x).square().mean(), (x,), "dynamo")
    assert places(results) == [("miscompiled", ("blocks.3.twice",))]


def test_a_copy_that_cannot_be_widened_is_a_gap(device):
    def only_fp32(x):
        assert x.dtype == torch.float32
        return x.softmax(-1) * (1.001 if torch.compiler.is_compiling() else 1)

    results = normlab.audit(only_fp32, (torch.randn(8, 8, device=device),), "dynamo")
    assert results.faults[0].module == "" and "a copy in fp64 raised AssertionError" in " ".join(results.gaps)


@pytest.mark.parametrize(
    ("model", "example", "words"),
    [
        (torch.nn.Linear(2, 2), None, "there is no example"),
        (lambda device: 3, None, r"returns \(model, example\)"),
        (torch.nn.Linear(2, 2), (torch.ones(3),), "does not run in eager: RuntimeError"),
        (torch.nn.Linear(2, 2), {"tokens": torch.ones(2)}, "does not fit the model"),
    ],
)
def test_bad_input_is_refused_with_its_cause(model, example, words):
    with pytest.raises(UsageError, match=words):
        normlab.audit(model, example)


def test_the_command_saves_the_module_and_takes_allow(tmp_path, capsys):
    arguments = [
        "audit",
        target("models", "wrong_forward"),
        "--modes",
        "aot_eager",
        "--json",
        tmp_path / "out.json",
    ]
    assert cli(*arguments) == 1 and "Workaround: for m in" in capsys.readouterr().out
    assert json.loads((tmp_path / "out.json").read_text())["findings"][0]["module"] == "blocks.2.twice"
    assert cli(*arguments, "--allow", "miscompiled") == 0


@long
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "module", "location"),
    [
        ("llama_with_liger", "model.layers.0.mlp", "liger_kernel/ops/swiglu.py:79"),
        ("gpt2_with_liger", "transformer.h.0.ln_1", "liger_kernel/ops/layer_norm.py:66"),
    ],
)
def test_ligers_dropped_kernels_are_found_in_real_models(name, module, location):
    (finding,) = [each for each in audit(name, "compiled,replay").faults if each.kind != "weight-overwritten"]
    assert (finding.kind, finding.module, finding.location) == ("kernel-dropped", module, location)
    assert len(finding.modules) > 1 and "right again" in finding.summary


@pytest.mark.sweep
@pytest.mark.gpu  # a CPU takes over a minute for each seed
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("name", ["llama", "mixtral", "gpt2", "bert", "vit", "resnet"])
def test_a_sound_model_has_no_fault(name, dtype, seed):
    audit(f"{name}_{dtype}", "compiled,replay", "sizes,calls", seed=seed).assert_ok()


@pytest.mark.parametrize(("name", "is_used"), [("long_sum", True), ("other_backward_in_fp64", False)])
def test_the_wider_copy_is_used_where_only_long_sums_set_fp32_gradients_apart(name, is_used):
    assert any("eager's alone" in gap for gap in audit(name, "eager").gaps) != is_used


@pytest.mark.parametrize(
    ("name", "module", "direction"),
    [
        ("routed_backward", "3", "backward"),
        pytest.param("routed_forward", "3", "forward", marks=long),
        pytest.param("frozen_llama_backward", "model.layers.1.mlp", "backward", marks=long),
        *(
            pytest.param(f"{name}_{direction}", "model.layers.1.mlp", direction, marks=pytest.mark.sweep)
            for name in ("llama", "mixtral")
            for direction in ("forward", "backward")
        ),
    ],
)
def test_five_percent_in_one_module_is_found_in_bf16(name, module, direction):
    (finding,) = audit(name, "dynamo").faults
    assert finding.modules == (module,) and f"in its {direction}" in finding.summary


@long
@pytest.mark.parametrize("name", ["routed", "convolutions"])
def test_near_ties_tf32_and_cancelling_sums_are_no_fault(name):
    audit(name, "compiled").assert_ok()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda y: y.masked_fill(y < -1e4, -torch.inf), "infinite"),
        (lambda y: y.double(), "in float64"),
        (lambda y: None, "is None"),
    ],
)
def test_a_result_of_another_kind_is_a_fault(device, change, words):
    def scores(x):
        return change(x - 3e4) if torch.compiler.is_compiling() else x - 3e4

    (finding,) = normlab.audit(scores, torch.randn(4, 8, device=device), "dynamo", vary="none").faults
    assert words in finding.summary


@pytest.mark.sweep
@pytest.mark.skipif(torch.__version__ >= "2.15", reason="a later torch may have mended the pattern")
def test_a_miscompile_of_inference_is_traced_to_its_operators():
    (finding,) = audit("wrong_in_inference", "compiled", "calls").faults
    assert finding.module == "1" and "pattern_matcher" in finding.remedy
    assert "k.permute(0, 2, 3, 1)" in finding.lines[0].code


def test_what_a_result_holds_besides_tensors_is_no_fault(device):
    def cached(x):
        return {
            "keys": 2 * x,
            "dtype": x.dtype,
            "device": x.device,
            "length": 4,
            "name": "cache",
            "mask": None,
        }

    normlab.audit(cached, torch.randn(4, 8, device=device), "dynamo", vary="none").assert_ok()
