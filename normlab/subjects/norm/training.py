"""A small model around a norm, to show what a fault does to learning."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from normlab.subjects.norm.op import NormOp

FEATURES = 8
RATE = 1.0


class SmallModel:
    """Linear, the norm, linear: fitted to a fixed random function of one batch of `case.rows` rows."""

    def __init__(self, op: NormOp) -> None:
        self.op, case = op, op.case
        generator = torch.Generator(op.device).manual_seed(case.seed)

        def normal(rows: int, columns: int) -> torch.Tensor:
            return torch.randn(rows, columns, device=op.device, generator=generator)

        self.features = normal(case.rows, FEATURES)
        self.labels = torch.tanh(self.features @ normal(FEATURES, 1))
        into, out_of = normal(FEATURES, case.width), normal(case.width, 1) / case.width**0.5
        weight, bias = op.operands["weight"], op.operands["bias"]
        start = into, torch.zeros_like(bias), weight, bias, out_of
        self.parameters = [torch.nn.Parameter(tensor.to(weight.dtype, copy=True)) for tensor in start]
        self.optimiser = torch.optim.SGD(self.parameters, lr=RATE / case.width)

    def loss(self) -> torch.Tensor:
        """The function to compile."""
        into, shift, weight, bias, out_of = self.parameters
        x = F.linear(self.features.to(into.dtype), into.T, shift)
        args, kwargs = self.op.binding.arguments({"x": x, "weight": weight, "bias": bias})
        return F.mse_loss((self.op.function(*args, **kwargs) @ out_of).float(), self.labels)

    def step(self, compiled_loss: Callable[[], torch.Tensor]) -> dict[str, float]:
        """The loss, and the mean of the norm's weight afterwards."""
        loss = compiled_loss()
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return {"loss": loss.item(), "mean_weight": self.parameters[2].float().mean().item()}
