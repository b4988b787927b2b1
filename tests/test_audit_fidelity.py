"""An audit, or a check of live objects, judges the program that the caller would run."""

import collections
import functools
import random

import numpy as np
import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import nn
from torch.compiler import is_compiling

import normlab
from helpers import kinds, target
from normlab import UsageError

pytestmark = pytest.mark.any_device
long = pytest.mark.long
QUICK = {"modes": "dynamo", "vary": "none"}


class Gate(nn.Module):
    def __init__(self, when=lambda: False):
        super().__init__()
        self.linear, self.when = nn.Linear(8, 8), when

    def forward(self, x):
        y = self.linear(x).exp()
        return 1.01 * y if is_compiling() and self.when() else y


def breaks_exp(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.exp.default):
        node.target = torch.ops.aten.expm1.default


def halving_backend(module, example_inputs):
    return lambda *args: [each / 2 for each in module(*args)]


@pytest.fixture
def x(device):
    return torch.randn(6, 8, device=device)


def test_the_models_own_options_hold_and_the_operator_is_named(x, run_script):
    model = nn.Sequential(nn.Tanh(), Gate()).to(x.device)
    compiled = torch.compile(model, options={"post_grad_custom_post_pass": breaks_exp})
    (finding,) = normlab.audit(compiled, x, "compiled", vary="none").faults
    assert (finding.module, finding.stage) == ("1", "inductor")
    assert "post_grad_custom_post_pass" in finding.remedy and "enough to compile exp" in finding.summary
    assert finding.lines[0].code == "y = self.linear(x).exp()"
    with pytest.raises(AssertionError, match="further from eager"):
        run_script(finding.script)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_layer_keeps_its_own_backend_and_the_rest_stays_in_eager(x, in_place):
    model = nn.Sequential(Gate(lambda: True), Gate()).to(x.device)
    if in_place:
        model[1].compile(backend=halving_backend)
    else:
        model[1] = torch.compile(model[1], backend=halving_backend)
    results = normlab.audit(model, x, "compiled", vary="none")
    assert {(each.module[0], each.stage) for each in results.faults} == {("1", "halving_backend")}
    assert "only those were compiled" in " ".join(results.gaps)


@long
def test_a_setting_of_the_compiler_holds_and_does_not_linger(x):
    model = Gate().to(x.device)
    with torch._inductor.config.patch(post_grad_custom_post_pass=breaks_exp):
        assert kinds(normlab.audit(model, x, "compiled", vary="none")) == ["miscompiled"]
    normlab.audit(model, x, "compiled", vary="none").assert_ok()


def test_a_patch_holds_even_under_the_originals_name(x, monkeypatch, run_script):
    original = F.softsign

    @functools.wraps(original)
    def patched(x):
        return original(x) * (1.01 if is_compiling() else 1)

    model = nn.Sequential(Gate(), nn.Softsign()).to(x.device)
    monkeypatch.setattr(F, "softsign", patched)
    assert [each.module for each in normlab.audit(model, x, **QUICK).faults] == ["1"]
    results = normlab.check(nn.Softsign(), reference=lambda x: x / (1 + x.abs()), example=(x,), **QUICK)
    assert kinds(results) == ["miscompiled"]


@long
def test_a_reproducer_makes_the_patch_itself(x, monkeypatch, run_script):
    monkeypatch.setattr(nn.Softsign, "forward", lambda self, x: x * (2 if is_compiling() else 1))
    (finding,) = normlab.audit(nn.Sequential(nn.Softsign()), x, **QUICK).faults
    monkeypatch.setattr(nn.Softsign, "forward", nn.Tanh.forward)
    with pytest.raises(AssertionError, match="further from eager"):
        run_script(finding.script)


@long
def test_a_variable_that_is_set_later_reaches_the_worker(x, monkeypatch):
    def scaled(x):
        return x * (2 if is_compiling() and __import__("os").environ.get("GATE_FAST") else 1)

    normlab.audit(scaled, x, **QUICK).assert_ok()
    monkeypatch.setenv("GATE_FAST", "1")
    assert normlab.audit(scaled, x, **QUICK).faults


@long
def test_the_default_dtype_holds_in_the_users_code_alone(x):
    def shifted(x):
        return x + torch.ones(8, device=x.device) / 3

    torch.set_default_dtype(torch.float64)
    try:
        normlab.audit(shifted, x, **QUICK).assert_ok()
        normlab.check(shifted, reference=shifted, example=(x,), **QUICK).assert_ok()
    finally:
        torch.set_default_dtype(torch.float32)


def test_what_cannot_be_copied_is_refused(x, monkeypatch):
    monkeypatch.setattr(F, "softsign", F.silu)
    with pytest.raises(UsageError, match="another program in the worker than here: they give other values"):
        normlab.audit(nn.Sequential(Gate(), nn.Softsign()).to(x.device), x, **QUICK)
    with pytest.raises(UsageError, match="the target is another program"):
        normlab.check(nn.Softsign(), reference=lambda x: x / (1 + x.abs()), example=(x,), **QUICK)


@pytest.mark.parametrize("mode", [torch.no_grad, pytest.param(torch.inference_mode, marks=long)])
def test_the_grad_mode_around_the_call_holds(x, mode):
    model = Gate(lambda: not torch.is_grad_enabled()).to(x.device)
    with mode():
        assert kinds(normlab.audit(model, x, **QUICK)) == ["miscompiled"]


def test_inference_and_a_second_shape_are_tried(x):
    class Sized(Gate):
        def forward(self, x):
            return super().forward(x) * (1.01 if is_compiling() and len(x) != 6 else 1)

    model = nn.Sequential(Gate(lambda: not torch.is_grad_enabled()), Sized()).to(x.device)
    faults = normlab.audit(model, x, "dynamo").faults
    assert [(each.module, each.case.with_gradients) for each in faults] == [("1", True), ("0", False)]


def test_every_generator_starts_alike_and_the_callers_are_left_alone(x):
    own, stream = torch.Generator().manual_seed(1), np.random.default_rng(1)

    def noisy(x):
        return x * np.random.uniform() + random.random() + stream.normal() + torch.rand((), generator=own)

    def states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            stream.bit_generator.state,
            own.get_state().tolist(),
        )

    before, results = states(), normlab.audit(noisy, x, **QUICK)
    results.assert_ok()
    assert states() == before and results.one(mode="dynamo").first.sensitivity < 1e-4


def training(model, optimiser):
    trainer = {"parts": [model], "optimiser": optimiser(model.parameters())}

    def step(x):
        loss = trainer["parts"][0](x).square().mean()
        loss.backward()
        trainer["optimiser"].step()
        trainer["optimiser"].zero_grad()
        return loss.item()

    return step, trainer["optimiser"]


def test_a_whole_step_is_judged_by_its_gradients(x):
    class Detached(Gate):
        def forward(self, x):
            y = super().forward(x)
            return 0.05 * y.detach() + 0.95 * y if is_compiling() else y

    model = nn.Sequential(Gate(), Detached()).to(x.device)
    (finding,) = normlab.audit(
        training(model, functools.partial(torch.optim.SGD, lr=0.0))[0], x, **QUICK
    ).faults
    assert finding.module == "1" and "in its backward" in finding.summary


@long
def test_a_whole_step_is_judged_by_the_parameters_of_later_steps(x):
    model = Gate().to(x.device)
    momenta = [torch.zeros_like(each) for each in model.parameters()]

    def update():
        for parameter, momentum in zip(model.parameters(), momenta, strict=True):
            parameter.data.sub_(
                momentum.mul_(0.5 if is_compiling() else 0.9).add_(parameter.grad), alpha=0.01
            )

    def step(x):
        model(x).square().mean().backward()
        update()
        model.zero_grad()

    (finding,) = normlab.audit(step, x, **QUICK).faults
    assert "linear.weight" in finding.summary and "weight.grad" not in finding.summary


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=long)])
def test_a_sound_step_with_adam_passes_and_is_left_as_it_was(x, dtype):
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 8)).to(
        x.device, dtype
    )
    step, optimiser = training(model, torch.optim.AdamW)
    step(x := x.to(dtype))
    before = torch.utils._pytree.tree_map_only(
        torch.Tensor, torch.clone, (model.state_dict(), optimiser.state_dict()["state"])
    )
    results = normlab.audit(step, x, "compiled" if dtype.itemsize == 2 else "aot_eager", vary="none")
    results.assert_ok()
    assert {"0.weight", "0.weight.grad", "output in step 3"} <= set(results.measurements[1].tensors)
    torch.testing.assert_close((model.state_dict(), optimiser.state_dict()["state"]), before, rtol=0, atol=0)


@pytest.mark.parametrize("wrap", ["weight_norm", "spectral_norm"])
def test_a_parametrised_module_is_audited(x, wrap):
    model = nn.Sequential(Gate(), Gate(lambda: True)).to(x.device)
    getattr(nn.utils.parametrizations, wrap)(model[0].linear)
    assert [each.modules for each in normlab.audit(model, x, **QUICK).faults] == [("1",)]


@long
def test_a_parallel_model_is_audited_and_still_trains(x):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(nn.Sequential(Gate(), Gate(lambda: True)).to(x.device))
        results = normlab.audit(model, x, "aot_eager", vary="none")
        for _ in range(2):
            model(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert [each.modules for each in results.faults] == [("module.1",)] and "one rank" in " ".join(
        results.gaps
    )


@long
def test_a_files_setting_is_named_and_reaches_no_later_audit(x):
    (finding,) = normlab.audit(target("models", "recomputed_dropout"), modes="aot_eager", vary="none").faults
    assert (finding.module, finding.stage) == ("1", "aot_eager") and "in its backward" in finding.summary
    assert "activation_memory_budget" in finding.remedy and "partitioner" in finding.summary
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.4), nn.Linear(32, 4)).to(x.device)
    normlab.audit(model, x, "aot_eager", vary="none").assert_ok()


class Slotted:
    __slots__ = ("model",)


@pytest.mark.parametrize("place", ["slot", "class", "cache", "chain"])
def test_a_model_is_found_wherever_it_is_kept_or_else_refused(x, place):
    model = Gate().to(x.device)
    (slotted := Slotted()).model, kind = model, type("Shelf", (), {"model": model})
    cached, chain = functools.cache(lambda: model), collections.ChainMap({"model": model})
    fetch = {
        "slot": lambda: slotted.model,
        "class": lambda: kind.model,
        "cache": cached,
        "chain": lambda: chain["model"],
    }[place]
    if place == "chain":
        with pytest.raises(UsageError, match="can't be reached from it"):
            normlab.audit(lambda x: fetch()(x), x, "eager")
    else:
        assert len(normlab.audit(lambda x: fetch()(x), x, "eager").one().gradients) == 2
