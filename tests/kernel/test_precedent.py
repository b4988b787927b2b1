"""A call that follows one much like it skips the checks only if they would all have passed."""

from contextlib import nullcontext

import pytest
import torch
from layernorm_checks import assert_same_bits
from norms import ADD_RMS_NORM, LAYER_NORM
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from triton_layernorm import add_rms_norm, eager, functional, layer_norm

with_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
SIDE = 16  # of a square, so that a transposed input has the same shape
DISGUISES = {
    "misaligned": lambda t: t.new_empty(t.numel() + 1)[1:].view_as(t).copy_(t),
    "strided": lambda t: t.new_empty(*t.shape, 2)[..., 0].copy_(t),
    "negated": lambda t: torch._neg_view(-t),
}


@pytest.fixture
def inputs(device):
    inputs = LAYER_NORM.inputs(SIDE, SIDE, torch.float32, device)
    LAYER_NORM.call(inputs["x"], inputs["weight"], inputs["bias"])
    return inputs


def _with(inputs):
    return lambda x: layer_norm(x, (SIDE,), inputs["weight"], inputs["bias"])


@pytest.mark.parametrize("norm", [LAYER_NORM, ADD_RMS_NORM], ids=str)
def test_a_repeated_step_asks_no_tensor_anything(norm, device, monkeypatch):
    inputs = norm.inputs(SIDE, SIDE, torch.bfloat16, device)
    first = norm.results(inputs)
    monkeypatch.delattr(eager, "is_plain")
    monkeypatch.delattr(functional, "passes_for")
    assert_same_bits(norm.results({name: each.clone() for name, each in inputs.items()}), first)


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("norm", [LAYER_NORM, ADD_RMS_NORM], ids=str)
def test_a_tensor_that_needs_a_copy_still_gets_one(norm, disguise, device):
    inputs = norm.inputs(SIDE, SIDE, torch.float32, device)
    expected = norm.results(inputs)
    for name, tensor in inputs.items():
        norm.results(inputs)
        assert_same_bits(norm.results(inputs | {name: DISGUISES[disguise](tensor)}), expected)


def test_a_saved_tensor_that_comes_back_strided_is_copied(inputs):
    expected = LAYER_NORM.results(inputs)
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, DISGUISES["strided"]):
        assert_same_bits(LAYER_NORM.results(inputs), expected)


def test_a_bias_is_not_taken_for_a_weight(inputs):
    x, parameter = inputs["x"], inputs["weight"]
    for name in ("weight", "bias"):
        expected = torch.nn.functional.layer_norm(x, (SIDE,), **{name: parameter})
        torch.testing.assert_close(layer_norm(x, (SIDE,), **{name: parameter}), expected)


def test_bad_arguments_are_still_refused(inputs):
    with pytest.raises(RuntimeError):
        _with(inputs)(inputs["x"].view(2 * SIDE, -1))
    with pytest.raises(NotImplementedError):
        _with(inputs)(inputs["x"].double())
    with pytest.raises(TypeError):
        layer_norm(inputs["x"], (SIDE,), inputs["weight"], 1.0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["x", "residual"])
@pytest.mark.parametrize(
    "convert",
    [lambda t: torch.nested.nested_tensor([t]), torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr],
    ids=["nested", "coo", "csr"],
)
def test_a_tensor_without_strides_is_still_refused(convert, name, device):
    inputs = ADD_RMS_NORM.inputs(SIDE, SIDE, torch.float32, device)
    operands = {each: inputs[each] for each in ("x", "residual")}
    add_rms_norm(*operands.values(), (SIDE,))
    with pytest.raises(RuntimeError):
        add_rms_norm(*(operands | {name: convert(operands[name])}).values(), (SIDE,))


@pytest.mark.filterwarnings("ignore")
def test_a_batch_of_gradients_still_takes_the_operator(inputs):
    x, dy = inputs["x"].requires_grad_(), inputs["dy"]
    y = _with(inputs)(x)
    (plain,) = torch.autograd.grad(y, x, dy, retain_graph=True)
    (batched,) = torch.autograd.grad(y, x, dy[None], is_grads_batched=True)
    assert torch.equal(batched[0], plain)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "transform",
    [
        lambda function, x: make_fx(function)(x),
        lambda function, x: make_fx(function, pre_dispatch=True)(x),
        pytest.param(lambda function, x: torch.jit.trace(function, x, check_trace=False), marks=with_jit),
        lambda function, x: lambda x: torch.vmap(function)(x[None])[0],
    ],
    ids=["make_fx", "pre_dispatch", "jit.trace", "vmap"],
)
def test_what_traces_still_sees_the_call(transform, inputs):
    transformed = transform(_with(inputs), inputs["x"])
    assert torch.equal(transformed(inputs["dy"]), _with(inputs)(inputs["dy"]))


def test_a_dispatch_mode_still_sees_both_passes(inputs):
    class Seen(TorchDispatchMode):
        names = set()

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.names.add(function.name())
            return function(*args, **(kwargs or {}))

    x = inputs["x"].requires_grad_()
    for forward, backward in [(nullcontext, nullcontext), (Seen, nullcontext), (nullcontext, Seen)]:
        with forward():
            y = _with(inputs)(x)
        with backward():
            y.backward(inputs["dy"])
    assert {"triton_layernorm::norm", "triton_layernorm::norm_backward"} <= Seen.names


@pytest.mark.filterwarnings("ignore")
def test_a_tangent_is_still_refused(inputs):
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        _with(inputs)(forward_ad.make_dual(inputs["x"], inputs["dy"]))
