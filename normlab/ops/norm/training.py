"""A small model around a norm, to show what a fault does to learning."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from normlab.ops.norm.op import NormOp

FEATURES = 8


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
        start = into, op.operands["weight"], op.operands["bias"], out_of
        self.parameters = [tensor.float().clone().requires_grad_() for tensor in start]
        self.optimiser = torch.optim.Adam(self.parameters, lr=0.02)

    def step(self, norm: Callable[..., torch.Tensor]) -> float:
        into, weight, bias, out_of = self.parameters
        operands = {"x": self.features @ into, "weight": weight, "bias": bias}
        dtype = self.op.operands["x"].dtype
        args, kwargs = self.op.binding.arguments(
            {name: tensor.to(dtype) for name, tensor in operands.items()}
        )
        loss = F.mse_loss(norm(*args, **kwargs).float() @ out_of, self.labels)
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return loss.item()
