"""Lets the CUDA calls that launch code usually makes work on a machine with no GPU."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

# An H100, but for its processor count: a grid sized by that is interpreted one program at a time.
_PROPERTIES = SimpleNamespace(
    name="normlab's stand-in for a GPU",
    major=9,
    minor=0,
    multi_processor_count=8,
    total_memory=80 * 2**30,
    warp_size=32,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_multiprocessor=233472,
    L2_cache_size=50 * 2**20,
)


def _properties(device: Any = None) -> SimpleNamespace:
    return _PROPERTIES


def install() -> None:
    cuda: Any = torch.cuda
    cuda.get_device_properties = _properties
    cuda.device = nullcontext
