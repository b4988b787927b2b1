"""How large a tensor's ordinary elements are, beside any outliers or masks."""

import math

import torch

from normlab.judging.tensors import as_real, at_hand

SAMPLED = 2**16
APART = 2.0**8  # values that lie this far above the next ones are of another kind


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """The same places in any tensor of this size, spread over its rows and its columns."""
    flat = as_real(tensor).reshape(-1)
    step = len(flat) // SAMPLED + 1
    while math.gcd(step, len(flat)) > 1 and len(flat):
        step += 1
    return flat[::step].double()


def ordinary_sizes(tensor: torch.Tensor) -> torch.Tensor:
    """A sample of the nonzero sizes, in order, up to the first wide gap past a hundredth of them."""
    sizes = at_hand(sample(tensor)).abs()
    sizes = sizes[(sizes > 0) & (sizes < torch.inf)].sort().values
    least = len(sizes) // 100
    gaps = (sizes[least + 1 :] > APART * sizes[least:-1]).nonzero()
    return sizes[: least + 1 + int(gaps[0])] if len(gaps) else sizes


def ordinary_size(tensor: torch.Tensor) -> float:
    sizes = ordinary_sizes(tensor)
    return sizes.norm().item() / math.sqrt(max(len(sizes), 1))
