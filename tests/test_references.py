"""`check` with the user's own reference and example."""

import json

import pytest
import torch
import torch.nn.functional as F

import normlab
from helpers import AS_GIVEN, check_op, cli, kinds, target
from normlab import UsageError, plots
from normlab.studies.checking import chosen_cases

pytestmark = pytest.mark.any_device
X = torch.randn(6, 16, generator=torch.Generator().manual_seed(0))


def check(kernel, reference, example=(X,), modes="eager", **options):
    return normlab.check(kernel, reference=reference, example=example, modes=modes, **AS_GIVEN | options)


def fails_until_fixed(finding, run_script, faulty, sound):
    with pytest.raises(AssertionError):
        run_script(finding.script)
    run_script(finding.script.replace(f"import {faulty} as", f"import {sound} as"))


@pytest.mark.parametrize(
    ("name", "op", "kind", "words"),
    [
        (
            "residual_added_too_early",
            "residual",
            "gradient-formula",
            "skip.grad goes wrong through output[1]",
        ),
        ("residual_with_untrained_gain", "residual", "gradient-missing", "nothing comes back for gain.grad"),
        ("residual_with_unwritten_sum", "residual", "unwritten-memory", "output[1] is unwritten"),
        ("residual_lost_in_inference", "residual", "special-case", "no_grad"),
        ("residual_with_clipped_gradient", "residual", "special-case", "large upstream gradients"),
        ("residual_hiding_overflow", "residual", "special-case", "a loss scaler would not see"),
        ("residual_dense_in_inference", "residual", "strides-ignored", "under no_grad"),
        ("residual_with_dense_skip", "residual", "strides-ignored", "A dense copy of skip"),
        ("residual_with_noise", "residual", "unrepeatable", "made again"),
        ("residual_spoiling_skip", "residual", "input-overwritten", "changed skip"),
        ("residual_in_one_buffer", "residual", "shared-state", "three layers"),
        ("groups_leaking", "groups", "unexplained", "channels (dimension 1) 0 to 9 of 15"),
    ],
)
def test_a_fault_gets_its_kind_and_a_script(name, op, kind, words, run_script):
    results = check_op("ops", name, op, modes="eager")
    assert kinds(results) == [kind] and words in results.faults[0].summary
    fails_until_fixed(results.faults[0], run_script, name, op)


@pytest.mark.parametrize(
    "name",
    [
        "half",
        "keep",
        *(pytest.param(name, marks=pytest.mark.sweep) for name in ("groups", "gated", "residual")),
    ],
)
def test_a_sound_kernel_passes_eager_and_compiled(name):
    results = check_op("ops", name, modes="eager,compiled", backward=name != "half")
    results.assert_ok()
    assert results.one(mode="compiled").evidence.graphs and not any(each.faulty for each in results.probes)


@pytest.mark.parametrize("seeds", [2, pytest.param(40, marks=[pytest.mark.sweep, pytest.mark.gpu])])
@pytest.mark.parametrize("name", ["sensitive", "steps", "attention", "total"])
def test_rounding_is_no_fault_however_it_grows(name, seeds):
    code = {role: target("ops", f"{name}_{role}") for role in ("reference", "example")}
    options = {"dtypes": "bf16,fp16,fp32", "modes": "eager", **code}
    cases = [
        case for seed in range(seeds) for case in chosen_cases(target("ops", name), seed=seed, **options)
    ]
    table = normlab.judge(cases).table
    # In 16 bits, the reference's own gradient of "sensitive" has hardly a digit.
    table = table[(table.reason != "weak") | (name != "sensitive") | (table.dtype == "fp32")]
    assert set(table.verdict) == {"ok"}, table[table.verdict != "ok"][["dtype", "seed", "tensor", "detail"]]


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "op", "tensor", "cure"),
    [
        ("half_in_place", "half", "output", "a dense copy of each slice"),
        ("keep_in_place", "keep", "kept", "remove_noop_ops turned off"),
    ],
)
def test_a_miscompile_gets_its_stage_and_a_cure(name, op, tensor, cure, run_script):
    results = check_op("ops", name, op, modes="eager,compiled", backward=False)
    (finding,) = results.faults
    assert (finding.kind, finding.stage) == ("miscompiled", "inductor") and cure in finding.summary
    assert results.one(mode="compiled").faulty == (tensor,)
    fails_until_fixed(finding, run_script, name, op)


@pytest.mark.skipif(not torch.__version__.startswith("2.11."), reason="it is a fault of that release")
def test_torch_2_11_loses_a_gradient_in_dynamo():
    results = check_op("ops", "gated_in_place", "gated", modes="eager,compiled")
    assert [(each.kind, each.stage) for each in results.faults] == [("miscompiled", "dynamo")]
    assert "left out of the graph" in results.faults[0].summary


@pytest.mark.long
@pytest.mark.skipif(torch.__version__ < (2, 14), reason="torch 2.11 loses its gradient")
def test_a_forward_that_changes_its_result_in_place_compiles():
    check_op("ops", "gated_in_place", "gated", modes="eager,compiled").assert_ok()


def test_a_gradient_may_stay_finite_where_that_of_the_reference_does():
    results = check_op("ops", "residual_hiding_overflow", "residual", modes="eager")
    assert results.faults[0].condition == "infinite upstream gradients"
    hiding = target("ops", "residual_hiding_overflow")
    reference = target("ops", "residual_hiding_overflow_reference")
    assert not check(hiding, reference, target("ops", "residual_example")).faults


def test_a_reference_that_refuses_infinite_gradients_leaves_a_gap():
    def insisting(gradient):
        assert gradient.isfinite().all(), "the loss overflowed"

    def reference(x):
        y = x.tanh()
        if y.requires_grad:
            y.register_hook(insisting)
        return y

    results = check(lambda x: x.tanh(), reference)
    assert not results.findings and any("the loss overflowed" in gap for gap in results.gaps)


def test_the_examples_of_a_list_meet_in_eager_too(run_script):
    results = check(target("ops", "WithPositions"), target("ops", "with_positions"), target("ops", "lengths"))
    (finding,) = results.faults
    assert (finding.kind, finding.condition) == ("shared-state", "earlier calls with other sizes")
    with pytest.raises(AssertionError):
        run_script(finding.script)


def test_a_file_that_can_be_imported_only_once_gets_its_finding(tmp_path):
    file = tmp_path / "registered.py"
    file.write_text(
        "import torch\n"
        "library = torch.library.Library('imported_once', 'DEF')\n"
        "def kernel(x):\n"
        "    return 2.2 * x\n"
    )
    assert check(f"{file}:kernel", lambda x: 2 * x).faults


def test_a_written_argument_is_judged():
    assert check_op("ops", "keep_nothing", "keep", modes="eager").one().faulty == ("kept",)
    assert "leaves it as it was" in check_op("ops", "keep", modes="eager").headline()
    assert kinds(check_op("ops", "keep_in_place_only_if_dense", "keep", modes="eager")) == ["strides-ignored"]


def test_an_example_arrives_as_given():
    def reference(pair, index, *, same, scale=2, mode="sum"):
        return (pair[0] + pair[1]["half"])[index] * scale + same[0]

    def kernel(pair, index, *, same, scale=2, mode="sum"):
        if pair[0].data_ptr() == same.data_ptr():  # the probes change a layout only where nothing is aliased
            assert pair[0].stride() == (1, 16) and same.stride() == (16, 1) and scale == 3
            return reference(pair, index, same=same, scale=scale)

    square = X.repeat(3, 1)[:16]
    example = {
        "pair": [square.T, {"half": square.half()}],
        "index": torch.tensor([2, 0]),
        "same": square,
        "scale": 3,
    }
    results = check(kernel, reference, example)
    results.assert_ok()
    assert list(results.one().tensors) == ["output", "pair[0].grad", "pair[1]['half'].grad", "same.grad"]
    assert "mode='sum'" in results.headline() and "scale=3" in results.call


def test_gradients_are_judged_for_the_tensors_that_require_them():
    example = X.clone().requires_grad_(), X + 1
    results = check(lambda x, y: x * y.detach(), torch.mul, example)
    assert results.one().gradients == ("x.grad",)
    results.assert_ok()


def test_no_backward_counts_as_judged_unless_the_example_requires_gradients():
    def kernel(x):
        return x.detach().exp()

    results = check(kernel, torch.exp)
    results.assert_ok()
    assert "no backward" in results.headline()
    with pytest.raises(AssertionError, match="No verdict was reached on x.grad.*no backward"):
        check(kernel, torch.exp, (X.clone().requires_grad_(),)).assert_ok()


def test_several_examples_go_through_one_compiled_function(run_script):
    def kernel(x):
        return x.sin() if torch.fx.experimental.symbolic_shapes.has_static_value(x.shape[0]) else x.cos()

    results = check(kernel, torch.sin, [(X,), (X[:4],)], "eager,aot_eager")
    assert [bool(each.faulty) for each in results] == [False, False, False, True]
    (finding,) = results.faults
    assert (finding.kind, finding.stage) == ("miscompiled", "dynamo") and "static shapes" in finding.summary
    with pytest.raises(AssertionError, match="RMS error"):
        run_script(finding.script)


class Gain(torch.nn.Module):
    def __init__(self, slip=0.0):
        super().__init__()
        self.gain, self.slip = torch.nn.Parameter(torch.randn(16)), slip
        self.register_buffer("mean", torch.zeros(16))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x * (self.gain + self.slip * (self.gain - self.gain.detach()))


def test_a_module_is_judged_with_its_parameters_and_buffers(run_script):
    results = check(Gain(), Gain(), modes="eager,aot_eager", dtypes="bf16,fp32")
    results.assert_ok()
    assert list(results.measurements[0].tensors) == ["output", "mean", "x.grad", "gain.grad"]
    (finding,) = check(Gain(slip=0.01), Gain()).faults
    assert finding.kind == "gradient-formula" and "gain.grad is wrong" in finding.summary
    with pytest.raises(AssertionError, match="gain.grad"):
        run_script(finding.script)


def test_a_reference_may_read_the_modules_parameters():
    layer = torch.nn.Linear(16, 4)
    results = check(layer, lambda x: x @ layer.weight.T + layer.bias)
    results.assert_ok()
    assert results.one().having("ok") == ("output", "x.grad", "weight.grad", "bias.grad")


def test_float_in_a_reference_does_not_lose_float64():
    def reference(x):
        return (x.float().to(torch.float32) / 3 + torch.arange(16, device=x.device) / 7).type_as(x)

    tensors = normlab.tensors(check(reference, reference).one())
    assert (tensors["output_reference"] - X.double() / 3 - torch.arange(16).double() / 7).abs().max() < 1e-14


@pytest.mark.parametrize(
    ("reference", "example", "words"),
    [
        (
            lambda x: x.no_such_method(),
            (X,),
            "the reference raised on the example: AttributeError.*test_references",
        ),
        (lambda x, y: x, (X,), r"does not fit the reference, which takes \(x, y\)"),
        (lambda x: (x, x), (X,), "it returns 1 tensors, and the reference returns 2"),
        (lambda x: x.T, (X,), r"wrong shape: \[6, 16\], not \[16, 6\]"),
        (lambda x: None, (X,), "returns no tensor and writes no argument"),
        (lambda x: F.dropout(x), (X,), "draws random numbers"),
        (lambda x: x.view(torch.int32).float(), (X,), "raised in float64.*reinterprets"),
        (
            lambda x: torch.from_numpy(x.detach().cpu().numpy().astype("f4")),
            (X,),
            "float32 even from float64",
        ),
        (torch.sin, [X, X], "put the arguments of one call in a tuple"),
        (torch.sin, (3,), "holds no tensor"),
        (torch.sin, lambda device: 1 / 0, "the example raised ZeroDivisionError"),
        (torch.sin, None, "give both"),
    ],
)
def test_a_bad_reference_or_example_is_refused_with_its_cause(reference, example, words):
    with pytest.raises(UsageError, match=words):
        check(lambda x: x.sin(), reference, example)


def test_a_triton_kernel_is_no_reference():
    with pytest.raises(UsageError, match="launches the Triton kernel _centre_groups"):
        check_op("ops", "groups", modes="eager", reference=target("ops", "groups"))


def test_an_example_that_zeros_would_pass_proves_nothing():
    with pytest.raises(AssertionError, match="zeros would pass"):
        check(torch.relu, torch.relu, (-X.abs(),)).assert_ok()


@pytest.mark.parametrize(
    "kernel", [lambda x: x.softmax(-1), lambda x, weight: x * weight.sigmoid(), torch.nn.Softmax]
)
def test_what_is_no_norm_is_told_to_give_a_reference(kernel):
    with pytest.raises(UsageError, match="--reference"):
        normlab.check(kernel, shape="8,64", modes="eager")


@pytest.mark.long
def test_the_command_saves_data_that_plots_and_diff_can_use(tmp_path, capsys):
    code = [
        word for role in ("reference", "example") for word in (f"--{role}", target("ops", f"residual_{role}"))
    ]
    sound, faulty = tmp_path / "sound.json", tmp_path / "faulty.json"
    assert cli("check", target("ops", "residual"), *code, "--modes", "eager", "--json", sound) == 0
    arguments = [
        "check",
        target("ops", "residual_added_too_early"),
        *code,
        "--modes",
        "eager",
        "--json",
        faulty,
    ]
    assert cli(*arguments, "--allow", "gradient-formula") == 0
    assert json.loads(faulty.read_text())["findings"][0]["severity"] == "note"
    assert cli(*arguments) == 1 and cli("diff", sound, faulty) == 1
    assert "x.grad: ok -> wrong" in capsys.readouterr().out
    results = check_op("ops", "residual_added_too_early", "residual", modes="eager")
    for picture in (
        plots.histograms(results),
        plots.error_map(results, "x.grad"),
        plots.error_ratios(results),
    ):
        assert picture.axes[0, 0].has_data() and picture.png()
    with pytest.raises(AssertionError, match="Fault: gradient-formula"):
        results.assert_ok()
