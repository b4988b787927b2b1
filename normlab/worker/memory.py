"""What fresh memory holds during a call."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from normlab.hooks import allocator

# One byte each, which reads the same way in bf16, fp16 and fp32: as NaN, as a modest number, as zero.
BYTES = {"nan": 0xFF, "poison": 0x3C, "zeros": 0x00}


@functools.cache
def _byte(device: str) -> torch.Tensor:
    """On the device and never moved, so that a captured CUDA graph follows it too."""
    return torch.zeros(1, dtype=torch.uint8, device=device)


@contextmanager
def holding(content: str | torch.Tensor, device: str) -> Iterator[None]:
    """`content` is a key of BYTES, "garbage", or a tensor whose bytes every block still holds."""
    if isinstance(content, torch.Tensor):
        remains = content.contiguous().view(-1).view(torch.uint8)
    elif content == "garbage":
        generator = torch.Generator(device).manual_seed(0)
        remains = (10 * torch.randn(4099, generator=generator, device=device)).bfloat16().view(torch.uint8)
    else:
        remains = _byte(device).fill_(BYTES[content])

    def fill(block: torch.Tensor) -> None:
        if block.device != remains.device:
            return
        whole = len(block) // len(remains) * len(remains)
        block[:whole].view(-1, len(remains)).copy_(remains)
        if whole < len(block):
            block[whole:].copy_(remains[: len(block) - whole])

    with allocator.filling(device, fill):
        yield
