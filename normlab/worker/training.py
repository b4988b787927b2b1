"""Trains a small model around a target, to show what a fault does to learning."""

from typing import Any

import torch
import torch.nn.functional as F

from normlab.core.cases import Case
from normlab.ops.norm.binding import adapt
from normlab.ops.norm.inputs import make_inputs
from normlab.worker import memory
from normlab.worker.internals.compiler import compiling

FEATURES = 8


def loss_curve(target: Any, case: Case, device: str, steps: int) -> list[float]:
    """Linear, the norm, linear: fitted to a fixed random function of one batch of `case.rows` rows."""
    start = make_inputs(case.but(unit_parameters=True), device)
    generator = torch.Generator(device).manual_seed(case.seed)

    def normal(rows: int, columns: int) -> torch.Tensor:
        return torch.randn(rows, columns, device=device, generator=generator)

    features = normal(case.rows, FEATURES)
    labels = torch.tanh(features @ normal(FEATURES, 1))
    into, out_of = normal(FEATURES, case.width), normal(case.width, 1) / case.width**0.5
    parameters = [tensor.float().requires_grad_() for tensor in (into, start.weight, start.bias, out_of)]
    into, weight, bias, out_of = parameters
    optimiser = torch.optim.Adam(parameters, lr=0.02)
    subject = adapt(target, case, start.x)
    losses = []
    with compiling(subject.function, case.mode) as (norm, _), memory.holding(case.memory, device):
        for _step in range(steps):
            args, kwargs = subject.bind(
                *(tensor.to(start.x.dtype) for tensor in (features @ into, weight, bias))
            )
            loss = F.mse_loss(norm(*args, **kwargs).float() @ out_of, labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    return losses
