"""The ways to run a target."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Mode:
    options: dict[str, Any] | None  # for torch.compile; None means not compiled
    fallback: str | None = None  # what torch does when it cannot analyse a kernel; None is as installed


MODES = {
    "eager": Mode(None),
    "compiled": Mode({}),
    "replay": Mode({}, fallback="old"),
    "mended": Mode({}, fallback="new"),
    "dynamo": Mode({"backend": "eager"}),
    "aot_eager": Mode({"backend": "aot_eager"}),
    "dynamic": Mode({"dynamic": True}),
    "reduce-overhead": Mode({"mode": "reduce-overhead"}),
    "max-autotune": Mode({"mode": "max-autotune"}),
    "tuned": Mode(
        {
            "options": {
                "coordinate_descent_tuning": True,
                "triton.mix_order_reduction_non_strict_mode": True,
                "triton.mix_order_reduction_allow_multi_stages": True,
            }
        }
    ),
}
DEFAULT_MODES = ("eager", "compiled", "replay")
CUDA_GRAPH_MODES = ("reduce-overhead", "max-autotune")  # their third call is the first from the graph
REPLAY_NOTE = "Replay is compiled with the kernel analysis of torch 2.10 and older put back."
