"""`layer_norm` and `LayerNorm` take what torch's take, and refuse what they cannot do."""

import inspect
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from layernorm_checks import (
    DTYPES,
    Inputs,
    assert_accurate,
    assert_same_bits,
    op_info,
    ours,
    random_inputs,
    results,
    torchs,
)
from torch.autograd import forward_ad

from triton_layernorm import LayerNorm, layer_norm

NARROW_AND_WIDE = [96, 24000]


def test_signatures_are_torchs():
    def names_and_defaults(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

    assert names_and_defaults(layer_norm) == names_and_defaults(F.layer_norm)
    assert names_and_defaults(LayerNorm) == names_and_defaults(torch.nn.LayerNorm)


@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"elementwise_affine": False}, {"eps": 0.5}], ids=str
)
def test_module_loads_torchs_state_dict_and_agrees(options, device):
    theirs = torch.nn.LayerNorm((4, 6), device=device, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    module = LayerNorm((4, 6), device=device, **options)
    module.load_state_dict(theirs.state_dict())
    x, dy = torch.randn(2, 2, 3, 4, 6, device=device)
    x.requires_grad_()
    y, expected = module(x), theirs(x)
    assert "Triton" in y.grad_fn.name()
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(
        torch.autograd.grad(y, [x, *module.parameters()], dy),
        torch.autograd.grad(expected, [x, *theirs.parameters()], dy),
    )


@pytest.mark.parametrize("width", NARROW_AND_WIDE)
@pytest.mark.parametrize("absent", [("weight",), ("bias",), ("weight", "bias")], ids="+".join)
def test_absent_parameters(absent, width, device):
    inputs = random_inputs(5, width, torch.bfloat16, device)._replace(**dict.fromkeys(absent))
    assert_accurate(results(ours, inputs), inputs)


@pytest.mark.parametrize("width", [*NARROW_AND_WIDE, 1023])
def test_fp32_parameters_with_16_bit_input(width, device):
    wide = random_inputs(5, width, torch.float32, device)
    inputs = wide._replace(x=wide.x.bfloat16(), dy=wide.dy.bfloat16())
    actual = results(ours, inputs)
    assert [tensor.dtype for tensor in actual.values()] == [torch.bfloat16] * 2 + [torch.float32] * 2
    assert_accurate(actual, inputs)


@pytest.mark.parametrize("width", [*NARROW_AND_WIDE, 1023])
@pytest.mark.parametrize("parameter_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_autocast_gives_torchs_dtypes(parameter_dtype, width, device):
    x, weight, bias, dy = random_inputs(5, width, torch.bfloat16, device)
    inputs = Inputs(x, weight.to(parameter_dtype), bias.to(parameter_dtype), dy)
    with torch.autocast(device, torch.bfloat16):
        actual, theirs = results(ours, inputs), results(torchs, inputs)
    assert [tensor.dtype for tensor in actual.values()] == [tensor.dtype for tensor in theirs.values()]
    assert_accurate(actual, inputs)


def _misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


def _every_other(tensor):
    return torch.stack([tensor, -tensor], -1)[..., 0]


def _transposed(tensor):
    return tensor.t().contiguous().t()


@pytest.mark.parametrize("rearrange", [_misaligned, _every_other, _transposed])
def test_strides_and_alignment_do_not_change_the_bits(rearrange, device):
    inputs = random_inputs(9, 768, torch.bfloat16, device)
    expected = results(ours, inputs)
    assert_same_bits(results(ours, Inputs(*map(rearrange, inputs))), expected)


def test_a_broadcast_upstream_gradient(device):
    inputs = random_inputs(9, 768, torch.bfloat16, device)
    inputs = inputs._replace(dy=inputs.dy[0, 0].expand(9, 768))
    assert_accurate(results(ours, inputs), inputs)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (0, 0)], ids=str)
def test_empty_inputs(shape, device):
    inputs = random_inputs(*shape, torch.float32, device)
    actual = results(ours, inputs)
    assert actual["y"].shape == actual["dx"].shape == shape
    assert actual["dw"].tolist() == actual["db"].tolist() == [0.0] * shape[1]


@pytest.mark.parametrize("width", NARROW_AND_WIDE)
@pytest.mark.parametrize("frozen", [("dx",), ("dw",), ("dw", "db"), ("dx", "dw")], ids="+".join)
def test_freezing_an_input_leaves_the_other_gradients_unchanged(frozen, width, device):
    inputs = random_inputs(5, width, torch.float32, device)
    expected = {name: tensor for name, tensor in results(ours, inputs).items() if name not in frozen}
    assert_same_bits(results(ours, inputs, frozen), expected)


def test_backward_keeps_only_x_the_weight_and_row_statistics(device):
    x, weight, bias, _ = random_inputs(9, 96, torch.bfloat16, device)
    y = ours(x.requires_grad_(), weight, bias)
    kept_x, kept_weight, statistics = y.grad_fn.saved_tensors
    assert (kept_x.data_ptr(), kept_weight.data_ptr()) == (x.data_ptr(), weight.data_ptr())
    assert statistics.shape == (3, 9)


def test_checkpointing_and_changing_y_in_place(device):
    inputs = random_inputs(9, 96, torch.float32, device)

    def checkpointed(*leaves):
        return torch.utils.checkpoint.checkpoint(ours, *leaves, use_reentrant=False).mul_(1)

    assert_same_bits(results(checkpointed, inputs), results(ours, inputs))


def test_meta_tensors():
    y = LayerNorm(8, device="meta")(torch.empty(2, 8, device="meta"))
    assert y.is_meta and y.shape == (2, 8)


def test_vmap(device):
    x, weight, bias, _ = random_inputs(3, 96, torch.float32, device)
    assert torch.equal(torch.vmap(lambda row: ours(row, weight, bias))(x), ours(x, weight, bias))


BAD_CALLS = {
    "no dimensions": lambda x: (x, ()),
    "an int for the shape": lambda x: (x, 3),
    "a float in the shape": lambda x: (x, (2.5,)),
    "the wrong shape": lambda x: (x, (4,)),
    "too many dimensions": lambda x: (x, (1, 2, 3)),
    "a scalar input": lambda x: (x[0, 0], (1,)),
    "a list for the input": lambda x: ([1.0], (1,)),
    "a float for the weight": lambda x: (x, (3,), 1.0),
    "a misshapen weight": lambda x: (x, (3,), x),
    "a misshapen bias": lambda x: (x, (3,), None, x),
    "a narrower weight": lambda x: (x, (3,), x[0].half()),
    "a weight on another device": lambda x: (x, (3,), x[0].to("meta")),
    "parameters of two dtypes": lambda x: (x.half(), (3,), x[0], x[0].half()),
    "integers": lambda x: (x.long(), (3,)),
    "None for eps": lambda x: (x, (3,), None, None, None),
}


@pytest.mark.parametrize("bad", BAD_CALLS)
def test_bad_arguments_raise_what_torch_raises(bad, device):
    arguments = BAD_CALLS[bad](torch.ones(2, 3, device=device))
    with pytest.raises((TypeError, RuntimeError)) as theirs:
        F.layer_norm(*arguments)
    with pytest.raises(theirs.type):
        layer_norm(*arguments)


def test_float64_is_refused(device):
    with pytest.raises(NotImplementedError, match="float64"):
        layer_norm(torch.ones(2, 3, dtype=torch.float64, device=device), (3,))


def test_a_second_derivative_raises_even_when_dy_is_constant(device):
    x, weight, bias, dy = random_inputs(3, 96, torch.float32, device)
    (dx,) = torch.autograd.grad(ours(x.requires_grad_(), weight, bias), x, dy, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        (dx.square().sum() + x.sum()).backward()


def test_a_forward_mode_tangent_is_refused_not_dropped(device):
    x, weight, bias, tangent = random_inputs(3, 96, torch.float32, device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ours(forward_ad.make_dual(x, tangent), weight, bias)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: ours(x, weight, bias), (x,), (tangent,))


@pytest.mark.parametrize(
    ("interpret", "expected"), [("0", "cannot run on a cpu tensor"), ("1", "[-1.0, 1.0]")]
)
def test_a_cpu_tensor_needs_the_interpreter(interpret, expected):
    script = "import torch, triton_layernorm as t; print(t.layer_norm(torch.arange(2.), [2], eps=0).tolist())"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": interpret}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert expected in (run.stdout or run.stderr.splitlines()[-1])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["nn.functional.layer_norm", "native_layer_norm"])
def test_torchs_opinfo_samples(name, dtype, device):
    samples = list(op_info(name).sample_inputs(device, dtype, requires_grad=True))
    assert samples
    for sample in samples:
        arguments = [sample.input, *sample.args]
        widened = [each.double() if torch.is_tensor(each) else each for each in arguments]
        leaves = [each for each in arguments if torch.is_tensor(each)]
        y, exact = layer_norm(*arguments, **sample.kwargs), F.layer_norm(*widened, **sample.kwargs)
        dy = torch.randn_like(y)
        torch.testing.assert_close(y, exact.to(dtype), equal_nan=True)
        torch.testing.assert_close(
            torch.autograd.grad(y, leaves, dy),
            torch.autograd.grad(exact, leaves, dy.double()),
            equal_nan=True,
        )


def test_torchs_opinfo_errors(device):
    errors = list(op_info("native_layer_norm").error_inputs(device))
    assert errors
    for error in errors:
        with pytest.raises(error.error_type, match=error.error_regex):
            layer_norm(error.sample_input.input, *error.sample_input.args)
