"""How a check with a reference grows with its example: python benchmarks/example_scaling.py [ROWS ...]"""

import sys

import torch
import torch.nn.functional as F

import normlab as nl
from footprint import measured
from normlab.report.records import hardware

WIDTH, ROWS = 1000, (10, 100, 1000)


def gated(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up


if __name__ == "__main__":
    print(hardware(nl.environment()))
    for rows in (1, *(map(int, sys.argv[1:]) if sys.argv[1:] else ROWS)):  # the first only warms up

        def example(device: torch.device, rows: int = rows) -> tuple[torch.Tensor, ...]:
            return tuple(torch.randn(rows, WIDTH, device=device) for _ in range(2))

        with measured() as used:
            nl.check(gated, reference=gated, example=example, modes="eager", vary="layouts,calls").assert_ok()
        print(
            f"{rows * WIDTH:,} elements: {used.seconds:.1f} s, {used.gigabytes:.2f} GB of host memory",
            flush=True,
        )
