"""`rms_norm` and `RMSNorm` take what torch's take, and the new ops go wherever the LayerNorm goes."""

import copy
import inspect
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from layernorm_checks import DTYPES, assert_same_bits, op_info, training_losses
from norms import ADD_LAYER_NORM, ADD_RMS_NORM, LAYER_NORM, NORMS, OTHER_NORMS, RMS_NORM
from torch._inductor import config as inductor_config
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from triton_layernorm import LayerNorm, RMSNorm, add_layer_norm, add_rms_norm, ops, replace_norms, rms_norm

long, gpu = pytest.mark.long, pytest.mark.gpu
BF16, _, FP32 = DTYPES


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with inductor_config.patch(force_disable_caches=True):
        yield


@pytest.mark.parametrize(("ours", "theirs"), [(rms_norm, F.rms_norm), (RMSNorm, torch.nn.RMSNorm)])
def test_signatures_are_torchs_with_an_offset(ours, theirs):
    def names_and_defaults(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

    assert names_and_defaults(ours) == [*names_and_defaults(theirs), ("weight_offset", 0.0)]


@pytest.mark.parametrize("options", [{}, {"elementwise_affine": False}, {"eps": 0.5}], ids=str)
def test_module_loads_torchs_state_dict_and_agrees(options, device):
    theirs = torch.nn.RMSNorm((4, 6), device=device, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    module = RMSNorm((4, 6), device=device, **options)
    module.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 4, 6, device=device) * 1e-4  # small enough for the default eps to matter
    torch.testing.assert_close(module(x), theirs(x))


def test_the_default_eps_in_16_bits_is_torchs(device):
    x = torch.randn(3, 24, device=device, dtype=BF16) * 1e-4
    torch.testing.assert_close(rms_norm(x, (24,)), F.rms_norm(x, (24,)))


def test_a_new_module_scales_by_one_whatever_its_offset(device):
    x = torch.randn(3, 24, device=device)
    assert torch.equal(RMSNorm(24, device=device, weight_offset=1)(x), RMSNorm(24, device=device)(x))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("weight_dtype", [BF16, FP32], ids=str)
def test_autocast_gives_torchs_dtype(weight_dtype, device):
    x, weight = (
        torch.randn(3, 24, device=device, dtype=BF16),
        torch.ones(24, device=device, dtype=weight_dtype),
    )
    with torch.autocast(device, BF16):
        expected = F.rms_norm(x, (24,), weight).dtype
        assert rms_norm(x, (24,), weight).dtype == expected
        assert [each.dtype for each in add_rms_norm(x, x, (24,), weight)] == [expected, BF16]


@pytest.mark.parametrize("norm", OTHER_NORMS, ids=str)
@pytest.mark.parametrize("shape", [(0, 8), (3, 0)], ids=str)
def test_empty_inputs(shape, norm, device):
    actual = norm.results(norm.inputs(*shape, FP32, device))
    assert actual["y"].shape == actual["dx"].shape == shape and actual["dw"].tolist() == [0.0] * shape[1]


def test_backward_keeps_only_the_sum_the_weight_and_one_number_a_row(device):
    x, residual = torch.randn(2, 9, 96, device=device, requires_grad=True)
    y, total = add_rms_norm(x, residual, (96,))
    kept, _, statistics = y.grad_fn.saved_tensors
    assert kept.data_ptr() == total.data_ptr() and statistics.shape == (1, 9)


@pytest.mark.parametrize("used", [0, 1], ids=["y", "sum"])
def test_one_output_alone_accumulates_separate_gradients(used, device):
    x, residual = (torch.randn(3, 24, device=device, requires_grad=True) for _ in range(2))
    for _ in range(2):
        add_rms_norm(x, residual, (24,))[used].sum().backward()
    (expected,) = torch.autograd.grad((F.rms_norm(x + residual, (24,)), x + residual)[used].sum(), x)
    torch.testing.assert_close([x.grad, residual.grad], [2 * expected] * 2)


BAD_CALLS = {
    "no dimensions": lambda x: (x, ()),
    "the wrong shape": lambda x: (x, (4,)),
    "too many dimensions": lambda x: (x, (1, 2, 3)),
    "a list for the input": lambda x: ([1.0], (1,)),
    "a float for the weight": lambda x: (x, (3,), 1.0),
    "a misshapen weight": lambda x: (x, (3,), x),
    "integers": lambda x: (x.long(), (3,)),
    "text for eps": lambda x: (x, (3,), None, "1e-5"),
}


@pytest.mark.parametrize("bad", BAD_CALLS)
def test_bad_arguments_raise_what_torch_raises(bad, device):
    if bad == "too many dimensions" and torch.__version__ < "2.11":
        pytest.skip("torch has since changed this error to ValueError")
    arguments = BAD_CALLS[bad](torch.ones(2, 3, device=device))
    with pytest.raises((TypeError, ValueError, RuntimeError)) as theirs:
        F.rms_norm(*arguments)
    with pytest.raises(theirs.type):
        rms_norm(*arguments)


@pytest.mark.parametrize("function", [add_rms_norm, add_layer_norm])
def test_a_bad_residual_is_refused(function, device):
    x = torch.ones(2, 3, device=device)
    for residual, error, words in [
        (None, TypeError, "'residual' must be Tensor"),
        (1.0, TypeError, "'residual' must be Tensor"),
        (x[0], RuntimeError, "same shape as input"),
        (x.to("meta"), RuntimeError, "same device"),
        (x.double(), NotImplementedError, "float64"),
    ]:
        with pytest.raises(error, match=words):
            function(x, residual, (3,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        function(x, forward_ad.make_dual(x.clone(), x), (3,))


@pytest.mark.parametrize("norm", [LAYER_NORM, ADD_RMS_NORM], ids=str)
def test_a_vectorised_jacobian_is_the_plain_one(norm, device):
    inputs = norm.inputs(1, 3, FP32, device)

    def jacobian(**options):
        operands = inputs["x"], inputs["weight"], inputs["dy"]
        return torch.autograd.functional.jacobian(
            lambda x, w, r: norm.call(x, w, None, r), operands, **options
        )

    torch.testing.assert_close(jacobian(vectorize=True), jacobian(), rtol=0, atol=0)


def test_the_encoder_layers_fast_path_bypasses_the_module_unless_it_is_off(device):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, device=device).eval()
    layer.norm1, x, calls = LayerNorm(8, device=device), torch.randn(1, 2, 8, device=device), []
    layer.norm1.forward = lambda x: calls.append(x) or x  # a hook would itself turn the fast path off
    with torch.no_grad():
        layer(x)
        assert not calls
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            layer(x)
        finally:
            torch.backends.mha.set_fastpath_enabled(True)
    assert calls


@pytest.mark.parametrize(
    "norm", [RMS_NORM.using(weight_offset=1.0), ADD_RMS_NORM.using(fp32_sum=True), ADD_LAYER_NORM], ids=str
)
@pytest.mark.parametrize(
    ("mode", "width"),
    [
        ({"backend": "aot_eager"}, 96),
        pytest.param({"dynamic": True}, 96, marks=long),
        pytest.param({"mode": "reduce-overhead"}, 4096, marks=gpu),
        pytest.param({"mode": "reduce-overhead"}, 32768, marks=gpu),
    ],
    ids=str,
)
def test_compiling_changes_no_bit(mode, width, norm, device):
    compiled = torch.compile(norm.call, fullgraph=True, **mode)
    for seed in range(3 if device == "cuda" else 1):  # CUDA graphs warm up, record and then replay
        inputs = norm.inputs(19, width, BF16, device, seed)
        assert_same_bits(norm.results(inputs, compiled), norm.results(inputs))


@long
@pytest.mark.parametrize("residual_dtype", [BF16, FP32], ids=str)
def test_opcheck(residual_dtype, device):
    inputs = ADD_RMS_NORM.inputs(6, 24, BF16, device, residual=residual_dtype)
    x, residual, weight = (inputs[name].requires_grad_() for name in ("x", "residual", "weight"))
    torch.library.opcheck(ops.forward_op, (x, residual, (24,), weight, None, 1e-5, False, 1.0, False, False))


@pytest.mark.parametrize("tracer", ["symbolic_trace", pytest.param("export", marks=long)])
def test_a_traced_module_keeps_its_offset_and_its_bits(tracer, device):
    module = torch.nn.Sequential(RMSNorm(24, device=device, weight_offset=1.0))
    x = torch.randn(3, 24, device=device)
    traced = (
        torch.export.export(module, (x,)).module() if tracer == "export" else torch.fx.symbolic_trace(module)
    )
    assert torch.equal(traced(x), module(x))


@pytest.mark.parametrize("dtype", [BF16, *(pytest.param(each, marks=long) for each in DTYPES[1:])], ids=str)
def test_torchs_opinfo_samples(dtype, device):
    samples = list(op_info("nn.functional.rms_norm").sample_inputs(device, dtype, requires_grad=True))
    assert samples
    for sample in samples:
        arguments = [sample.input, *sample.args]
        widened = [each.double() if torch.is_tensor(each) else each for each in arguments]
        leaves = [each for each in arguments if torch.is_tensor(each)]
        eps = sample.kwargs.get("eps") or torch.finfo(FP32).eps  # float64 has another default
        y, exact = rms_norm(*arguments, **sample.kwargs), F.rms_norm(*widened, eps=eps)
        dy = torch.randn_like(y)
        torch.testing.assert_close(y, exact.to(dtype))
        torch.testing.assert_close(
            torch.autograd.grad(y, leaves, dy), torch.autograd.grad(exact, leaves, dy.double())
        )


def test_torchs_opinfo_errors(device):
    errors = list(op_info("nn.functional.rms_norm").error_inputs(device))
    assert errors
    for error in errors:
        with pytest.raises(error.error_type, match=error.error_regex):
            rms_norm(error.sample_input.input, *error.sample_input.args)


class _AddThenNorm(torch.nn.Module):
    """A decoder layer whose first residual add is fused with the norm that follows it."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, hidden, **options):
        norm = self.layer.post_attention_layernorm
        attended = self.layer.self_attn(self.layer.input_layernorm(hidden), **options)[0]
        normalised, hidden = add_rms_norm(
            attended, hidden, norm.normalized_shape, norm.weight, norm.eps, weight_offset=norm.weight_offset
        )
        return hidden + self.layer.mlp(normalised)


def _with_our_norms(model):
    model = copy.deepcopy(model)
    assert len(replace_norms(model).replaced) == 3
    model.model.layers[0] = _AddThenNorm(model.model.layers[0])
    return model


@long
@pytest.mark.parametrize(("family", "compiled"), [("Llama", False), ("Llama", True), ("Gemma", False)])
def test_a_language_model_trains_to_the_same_loss(family, compiled, device):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 48}
    config = getattr(transformers, f"{family}Config")(**sizes, **heads)
    original = getattr(transformers, f"{family}ForCausalLM")(config).to(device)
    swapped = _with_our_norms(original)
    if compiled:
        # On a CPU, Inductor would spend a minute building C++ for the rest of the model.
        swapped = torch.compile(
            swapped, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager"
        )

    tokens = torch.randint(64, (2, 16), device=device)
    expected = training_losses(original, tokens)
    assert expected[-1] < 0.75 * expected[0]
    assert training_losses(swapped, tokens) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("norm", NORMS, ids=str)
@pytest.mark.parametrize("by_operator", [False, True])
@pytest.mark.parametrize(
    "change", [torch.Tensor.float, lambda weight: weight[:8].clone()], ids=["recast", "resized"]
)
def test_a_weight_that_changed_between_the_passes_raises(change, by_operator, norm, device):
    inputs = norm.inputs(6, 32, torch.bfloat16, device)
    norm.results(inputs)  # so that there is a precedent
    weight = inputs["weight"].requires_grad_()
    with FlopCounterMode(display=False) if by_operator else nullcontext():
        y = norm.call(inputs["x"], weight, inputs.get("bias"), inputs.get("residual"))[0]
    weight.data = change(weight.data)
    with pytest.raises(RuntimeError, match="Expected weight to be as in forward"):
        y.backward(inputs["dy"])


@pytest.mark.parametrize("norm", NORMS, ids=str)
def test_a_gradient_with_no_storage_counts_as_zeros(norm, device):
    inputs = norm.inputs(6, 32, torch.float32, device)
    norm.results(inputs)
    x, weight = inputs["x"].requires_grad_(), inputs["weight"].requires_grad_()
    sum(
        each.sgn().sum() for each in norm.call(x, weight, inputs.get("bias"), inputs.get("residual"))
    ).backward()
    assert not x.grad.any() and not weight.grad.any()


def test_a_weight_whose_storage_was_freed_raises(device):
    inputs = RMS_NORM.inputs(6, 32, torch.float32, device)
    RMS_NORM.results(inputs)
    (y,) = RMS_NORM.call(inputs["x"].requires_grad_(), inputs["weight"])
    inputs["weight"].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="not allocated"):
        y.backward(inputs["dy"])
