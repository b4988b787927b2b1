"""How the time of a check with a reference grows with its example: python benchmarks/example_scaling.py"""

import time

import torch
import torch.nn.functional as F

import normlab as nl
from normlab.show.records import hardware

WIDTH, ROWS = 1000, (10, 100, 1000)


def gated(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up


if __name__ == "__main__":
    print(hardware(nl.environment()))
    for rows in (1, *ROWS):  # the first only warms up
        example = torch.randn(rows, WIDTH), torch.randn(rows, WIDTH)
        started = time.monotonic()
        nl.check(gated, reference=gated, example=example, modes="eager").assert_ok()
        print(f"{rows * WIDTH:,} elements: {time.monotonic() - started:.1f} s")
