"""The four ops behind one interface, with their float64 reference, so that one test can cover them all."""

from dataclasses import dataclass, replace

import torch
from layernorm_checks import assert_rounded_once

import triton_layernorm

EPS = 1e-5
GRADIENTS = {"x": "dx", "residual": "dresidual", "weight": "dw", "bias": "db"}


@dataclass(frozen=True)
class Norm:
    name: str
    options: tuple = ()  # pairs of a keyword and its value

    def __str__(self):
        return "-".join([self.name, *(keyword for keyword, _ in self.options)])

    def using(self, **options):
        return replace(self, options=tuple(options.items()))

    @property
    def adds(self):
        return self.name.startswith("add_")

    @property
    def centred(self):
        return self.name.endswith("layer_norm")

    def inputs(self, rows, width, dtype, device, seed=0, **other_dtypes):
        generator = torch.Generator(device).manual_seed(seed)
        shapes = {"x": (rows, width), "dy": (rows, width), "weight": (width,)}
        shapes |= {"bias": (width,)} if self.centred else {}
        shapes |= {"residual": (rows, width), "dsum": (rows, width)} if self.adds else {}
        return {
            name: torch.randn(shape, generator=generator, device=device).to(other_dtypes.get(name, dtype))
            for name, shape in shapes.items()
        }

    def call(self, x, weight=None, bias=None, residual=None):
        """A tuple of y and, after an add, the sum."""
        inputs = (x, residual) if self.adds else (x,)
        parameters = (weight, bias) if self.centred else (weight,)
        function = getattr(triton_layernorm, self.name)
        outputs = function(*inputs, x.shape[-1:], *parameters, EPS, **dict(self.options))
        return outputs if self.adds else (outputs,)

    def results(self, inputs, call=None, frozen=()):
        """The outputs, and the gradient of each operand that is not frozen, by name."""
        operands = {name: inputs[name].detach() for name in GRADIENTS if name in inputs}
        leaves = {
            GRADIENTS[name]: each.requires_grad_() for name, each in operands.items() if name not in frozen
        }
        outputs = dict(zip(("y", "sum"), (call or self.call)(**operands), strict=False))
        upstream = [inputs[f"d{name}"] for name in outputs]
        gradients = torch.autograd.grad(list(outputs.values()), list(leaves.values()), upstream)
        named = outputs | dict(zip(leaves, gradients, strict=True))
        return {name: tensor.detach().clone() for name, tensor in named.items()}

    def reference(self, inputs):
        """The formula in float64, differentiated by autograd. Only the sum is rounded, as torch rounds it."""
        options, x = dict(self.options), inputs["x"]
        if self.adds:
            x = (x.float() if options.get("fp32_sum") else x) + inputs["residual"]
        x = x.double().requires_grad_()
        weight = inputs.get("weight", x.new_ones(x.shape[-1])).double().requires_grad_()
        bias = inputs.get("bias", x.new_zeros(x.shape[-1])).double().requires_grad_()
        deviation = x - x.mean(-1, keepdim=True) if self.centred else x
        xhat = deviation * (deviation.square().mean(-1, keepdim=True) + EPS).rsqrt()
        y = xhat * (weight + options.get("weight_offset", 0.0)) + bias
        dx, dw, db = torch.autograd.grad(y, (x, weight, bias), inputs["dy"].double())
        dx = dx + inputs["dsum"] if self.adds else dx
        return {"y": y.detach(), "sum": x.detach(), "dx": dx, "dresidual": dx, "dw": dw, "db": db}

    def assert_accurate(self, inputs):
        actual, exact = self.results(inputs), self.reference(inputs)
        assert_rounded_once(actual, exact)
        assert not self.adds or torch.equal(actual["sum"].double(), exact["sum"])
        return actual


LAYER_NORM, RMS_NORM = Norm("layer_norm"), Norm("rms_norm")
ADD_LAYER_NORM, ADD_RMS_NORM = Norm("add_layer_norm"), Norm("add_rms_norm")
OTHER_NORMS = [RMS_NORM, ADD_RMS_NORM, ADD_LAYER_NORM]
NORMS = [LAYER_NORM, *OTHER_NORMS]
