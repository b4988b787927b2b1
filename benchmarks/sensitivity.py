"""The smallest errors that a check catches: python benchmarks/sensitivity.py

Each error is planted in the output, or in the first input's gradient, and is raised in steps until it fails.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import normlab as nl
from normlab.params.live import target_of
from normlab.report.records import hardware

ROWS, WIDTH, STEP = 64, 256, 2**0.5
OPS: dict[str, Callable[..., torch.Tensor]] = {
    "SwiGLU": lambda x, y: F.silu(x) * y,
    "Softmax": lambda x, y: (x + y).softmax(-1),
    "RMSNorm": lambda x, y: F.rms_norm(x, (WIDTH,), y[0], 1e-5),
    "Matrix product": lambda x, y: x @ y.T,
    "Attention": lambda x, y: (x @ y.T / WIDTH**0.5).softmax(-1) @ y,
}


def spoilt(op: Callable[..., torch.Tensor], error: float, one_element: bool, x: Any, y: Any) -> torch.Tensor:
    def planted(tensor: torch.Tensor) -> torch.Tensor:
        sizes = tensor.detach().abs()
        where = sizes.flatten().median(0).indices if one_element else slice(None)
        change = torch.zeros_like(tensor).flatten()
        change[where] = error * tensor.detach().flatten()[where]
        return tensor + change.view_as(tensor)

    wide = x.float() * 1
    wide.register_hook(planted)
    return planted(op(wide, y.float())).to(x.dtype)


def smallest_caught(op: Callable[..., torch.Tensor], example: Any, one_element: bool) -> float:
    """In the output and in the gradient alike."""
    case = nl.check(op, reference=op, example=example, modes="eager").one().case
    low, high = -48, 2
    while high - low > 1:
        middle = (low + high) // 2
        target = functools.partial(spoilt, op, STEP**middle, one_element)
        wrong = nl.judge([case.but(target=target_of(target, "spoilt"))]).one().faulty
        low, high = (low, middle) if {"output", "x.grad"} <= set(wrong) else (middle, high)
    return float(STEP**high)


if __name__ == "__main__":
    print(hardware(nl.environment()))
    for name, op in OPS.items():
        row = []
        for one_element in (False, True):
            for dtype in (torch.bfloat16, torch.float16, torch.float32):
                torch.manual_seed(0)
                example = torch.randn(ROWS, WIDTH).to(dtype), torch.randn(ROWS, WIDTH).to(dtype)
                row.append(f"{smallest_caught(op, example, one_element):.2g}")
        print(f"| {name} | {' | '.join(row)} |", flush=True)
