"""Gives an example's tensors other sizes and values, within their domains."""

import math
from typing import Any

import torch

from normlab.core import variety
from normlab.judging.tensors import at_hand


def is_index(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def without_markers(indices: torch.Tensor) -> torch.Tensor:
    """A negative one is a marker, such as ignore_index."""
    return indices[indices >= 0]


def least_index(tensor: torch.Tensor) -> int:
    known = without_markers(tensor)
    return int(known.min()) if len(known) else 0


def is_noise(tensor: torch.Tensor) -> bool:
    """As from randn or rand, and not a mask, a table or a buffer to write to."""
    if not tensor.is_floating_point() or not tensor.numel():
        return False
    corner = tensor[(slice(max(4, int(4096 ** (1 / max(tensor.ndim, 1))))),) * tensor.ndim].double()
    if (
        not corner.isfinite().all()
        or corner.equal(corner.round())
        or any(map(repeats_in(tensor), range(tensor.ndim)))
    ):
        return False
    is_smooth = corner.numel() > 32 and corner.flatten().diff().abs().median() < corner.std() / 8
    return not is_smooth and len(corner.unique()) >= min(corner.numel() / 2, 12)


def constant_in(tensor: torch.Tensor) -> float | None:
    """The value of a floating tensor that has only one."""
    if not tensor.is_floating_point() or not tensor.numel() or tensor.element_size() == 1:
        return None
    least, most = map(float, tensor.detach().aminmax())
    return least if least == most else None


def repeats_in(tensor: torch.Tensor) -> Any:
    """Gives a test of a dimension: "halves" or "pairs" if its entries come twice, as in a RoPE table."""

    def test(dimension: int) -> str:
        if tensor.shape[dimension] % 2 or tensor.shape[dimension] < 4 or not tensor.is_floating_point():
            return ""
        half = tensor.shape[dimension] // 2
        ways = {"halves": ((2, half), dimension), "pairs": ((half, 2), dimension + 1)}
        parts = {name: tensor.unflatten(dimension, shape).unbind(at) for name, (shape, at) in ways.items()}
        equal = [name for name, (first, second) in parts.items() if first.double().equal(second.double())]
        return equal[0] if len(equal) == 1 else ""

    return test


def row_constraint(tensor: torch.Tensor) -> Any:
    """The function that restores what every row has in common, as probabilities sum to 1. Or None."""
    if not tensor.is_floating_point() or not tensor.ndim or tensor.shape[-1] < 2 or not tensor.numel():
        return None
    rows = tensor.reshape(-1, tensor.shape[-1])[:64].double()
    constraints = (
        lambda x: x / x.abs().sum(-1, keepdim=True),
        lambda x: x.log_softmax(-1),
        lambda x: x / x.norm(dim=-1, keepdim=True),
    )
    close = 4 * torch.finfo(tensor.dtype).eps
    return next((each for each in constraints if torch.allclose(each(rows), rows, close, 0)), None)


def resized_indices(tensor: torch.Tensor, like: torch.Tensor, moves: Any, generator: Any) -> torch.Tensor:
    """`moves` has each size before and after. Any size above the indices may be what they index."""
    flat = tensor.flatten().cpu()
    known = without_markers(flat)
    if not len(known):
        return like
    top, is_sorted = int(known.max()), len(flat) > 1 and bool((flat.diff() >= 0).all())
    limits = [new - (old > top) for old, new in moves if old >= top]
    ends = [new for old, new in moves if old == top]
    is_offsets = is_sorted and flat[0] == 0 and bool(ends)
    fills_a_size = any(top < old <= 2 * top + 1 for old, _ in moves)
    new_top = min(ends) if is_offsets else min(limits if fills_a_size else [top, *limits])
    if like.shape == tensor.shape and (new_top == top or all(old == new for old, new in moves if old >= top)):
        return tensor.cpu()
    top = new_top
    least, count = min(int(known.min()), 1, top), like.numel()
    if len(known.unique()) == len(flat) and count <= top + 1 - least:
        drawn = least + torch.randperm(top + 1 - least, generator=generator)[:count]
    else:
        drawn = torch.randint(least, top + 1, (count,), generator=generator)
    drawn = drawn.sort().values if is_sorted else drawn
    if is_offsets:
        drawn[0], drawn[-1] = 0, top
    return like.where(like < 0, drawn.view(like.shape))  # markers stay


def resized(tensor: torch.Tensor, shape: Any, moves: Any, generator: Any) -> torch.Tensor:
    """Noise is drawn again from its own distribution. Anything else is cut or tiled."""
    if tuple(shape) == tensor.shape and not is_index(tensor):
        return tensor
    given = at_hand(tensor.detach())
    new = given.float() if given.is_floating_point() and given.element_size() == 1 else given
    for dimension, size in enumerate(shape):
        places, repeats = torch.arange(size), repeats_in(given)(dimension)
        if repeats and size % 2:
            raise ValueError("its entries come in pairs")
        places = places % (size // 2) if repeats == "halves" else places
        new = new.index_select(dimension, (places % given.shape[dimension]).to(given.device))
    new = new.cpu()
    if is_index(tensor):
        new = resized_indices(given, new, moves, generator)
    elif is_noise(given):
        known = given.flatten()[:: given.numel() // 4096 + 1].double().cpu().sort().values
        at = torch.rand(shape, generator=generator, dtype=torch.float64) * (len(known) - 1)
        new = known[at.floor().long()].lerp(known[at.ceil().long()], at.frac())
    restore = row_constraint(given) if given.shape[-1:] != new.shape[-1:] or is_noise(given) else None
    new = restore(new.double()) if restore else new
    order = sorted(range(tensor.ndim), key=lambda dimension: -tensor.stride()[dimension])
    order = list(range(tensor.ndim)) if tensor.is_contiguous() or 0 in tensor.stride() else order
    return torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device).copy_(new)


def changed(tensor: torch.Tensor, change: str, row: int) -> torch.Tensor:
    if change == variety.FIRST_INDEX:
        return tensor.masked_fill(tensor == least_index(tensor), 0)
    new = tensor.detach().double().contiguous().clone()
    restore = row_constraint(tensor)
    rows = new.view(-1, *new.shape[-1:])
    if change in variety.SCALES:
        new = new * variety.SCALES[change]
    elif change in variety.OFFSETS:
        new = new + variety.OFFSETS[change]
    elif change == variety.REPEATED:
        new = new.flatten()[:3][torch.bucketize(new, new.flatten()[3:5].sort().values) % min(new.numel(), 3)]
    elif change in (variety.SPARSE, variety.MASKED):
        fill = 0 if change == variety.SPARSE else -torch.inf
        rows[row % len(rows), : math.ceil(0.6 * (new.shape[-1] - 1))] = fill
    elif change in (variety.ZERO_ROW, variety.CONSTANT_ROW):
        rows[row % len(rows)] = 0.0 if change == variety.ZERO_ROW else new.flatten()[0].item()
    else:
        share = torch.rand(new.shape, generator=torch.Generator().manual_seed(row)).to(new)
        # The sign stays, and a value below 1 stays so, since it may be a probability.
        uneven = torch.where(new == 0, share / 2, new * (1 - share / 2))
        new = uneven if change == variety.UNEVEN else share.round()
    return torch.empty_like(tensor).copy_(restore(new) if restore else new)


def in_place_of(leaf: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    is_parameter = isinstance(leaf, torch.nn.Parameter)
    return (torch.nn.Parameter(new, False) if is_parameter else new).requires_grad_(leaf.requires_grad)


def varied(leaves: list[Any], plan: dict[str, Any], seed: int) -> list[Any]:
    """The leaves of a call's arguments. The plan has new shapes, numbers and values, by their places."""
    generator, made = torch.Generator().manual_seed(seed), {}
    for place, leaf in enumerate(leaves):
        if not isinstance(leaf, torch.Tensor) or id(leaf) in made:
            continue
        new = resized(leaf, plan["shapes"][place], plan["moves"], generator) if plan["shapes"] else leaf
        new = changed(new, *plan["changes"][place]) if place in plan["changes"] else new
        made[id(leaf)] = leaf if new is leaf else in_place_of(leaf, new)
    return [plan["numbers"].get(place, made.get(id(leaf), leaf)) for place, leaf in enumerate(leaves)]
