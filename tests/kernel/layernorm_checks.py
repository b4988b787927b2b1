"""Inputs, the float64 reference and the comparisons that the kernel's tests share."""

from typing import NamedTuple

import pytest
import torch

from triton_layernorm import layer_norm

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


class Inputs(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    dy: torch.Tensor


def random_inputs(rows, width, dtype, device, mean=0.0, seed=0):
    generator = torch.Generator(device).manual_seed(seed)
    shapes = [(rows, width), (width,), (width,), (rows, width)]
    x, weight, bias, dy = (torch.randn(shape, generator=generator, device=device) for shape in shapes)
    return Inputs((x + mean).to(dtype), weight.to(dtype), bias.to(dtype), dy.to(dtype))


def ours(x, weight, bias):
    return layer_norm(x, x.shape[-1:], weight, bias)


def torchs(x, weight, bias):
    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias)


def results(call, inputs, frozen=()):
    """y, and the gradient of each input that is present and not frozen, by name."""
    leaves = {
        name: None if tensor is None else tensor.detach().requires_grad_(name not in frozen)
        for name, tensor in zip(("dx", "dw", "db"), inputs, strict=False)
    }
    y = call(*leaves.values())
    wanted = {name: leaf for name, leaf in leaves.items() if leaf is not None and leaf.requires_grad}
    gradients = torch.autograd.grad(y, list(wanted.values()), inputs.dy)
    named = {"y": y, **dict(zip(wanted, gradients, strict=True))}
    return {
        name: tensor.detach().clone() for name, tensor in named.items()
    }  # CUDA graphs reuse their outputs


def reference(inputs, eps=1e-5):
    x, dy = inputs.x.double(), inputs.dy.double()
    weight = 1.0 if inputs.weight is None else inputs.weight.double()
    bias = 0.0 if inputs.bias is None else inputs.bias.double()
    centred = x - x.mean(-1, keepdim=True)
    rstd = (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
    xhat, g = centred * rstd, dy * weight
    dx = (g - g.mean(-1, keepdim=True) - xhat * (g * xhat).mean(-1, keepdim=True)) * rstd
    return {"y": xhat * weight + bias, "dx": dx, "dw": (dy * xhat).sum(0), "db": dy.sum(0)}


def error_ratio(actual, exact):
    """RMS error over that of rounding the exact result once. 1.0 is the best possible."""
    error, least = (actual - exact).norm(), (exact.to(actual.dtype) - exact).norm()
    return 1.0 if error == least == 0 else (error / least).item()


def assert_accurate(actual, inputs):
    assert_rounded_once(actual, reference(inputs))


def assert_rounded_once(actual, exact):
    """Every element is one rounding from a value within 32 fp32 spacings of the tensor's largest."""
    for name, tensor in actual.items():
        arithmetic = 32 * torch.finfo(torch.float32).eps * exact[name].abs().max().item()
        precision = torch.finfo(tensor.dtype)
        torch.testing.assert_close(
            tensor.double(),
            exact[name],
            rtol=precision.eps / 2,
            atol=arithmetic + precision.smallest_normal * precision.eps,
            msg=lambda message, name=name: f"{name}: {message}",
        )


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert actual[name].dtype == expected[name].dtype, name
        assert torch.equal(
            actual[name].flatten().view(torch.uint8), expected[name].flatten().view(torch.uint8)
        ), name


def training_losses(model, tokens):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.2)
    losses = []
    for _ in range(8):
        logits = model(tokens, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def op_info(name):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    return next(info for info in op_db if info.name == name)
