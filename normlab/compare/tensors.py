"""Small facts about whole tensors, computed a piece at a time."""

from collections.abc import Iterator

import torch

from normlab.core.cases import DTYPES

CHUNK_ELEMENTS = 2**22  # bounds the float64 temporaries, whatever the shape
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DTYPES = {name: getattr(torch, long) for name, long in DTYPES.items()} | {"fp64": torch.float64}


def torch_dtype(name: str) -> torch.dtype:
    return _DTYPES[name]


def dtype_name(dtype: torch.dtype) -> str | None:
    return next((name for name, known in _DTYPES.items() if known == dtype), None)


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def row_chunks(rows: int, width: int) -> Iterator[slice]:
    step = max(1, CHUNK_ELEMENTS // max(width, 1))
    return (slice(start, min(start + step, rows)) for start in range(0, max(rows, 1), step))


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1:].numel())


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    return iter(tensor.detach().reshape(-1).split(CHUNK_ELEMENTS))


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """As integers, for which NaN equals NaN."""
    return tensor.detach().view(_BITS[tensor.element_size()])


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(bits(first), bits(second))


def checksum(tensor: torch.Tensor) -> int:
    """Tells whether two results are bit-identical, without keeping either."""
    total = 0
    for piece in pieces(tensor):
        positions = torch.arange(1, len(piece) + 1, device=piece.device)
        total = hash((total, (bits(piece).long() * (positions * positions * 2654435761 | 1)).sum().item()))
    return total


def spacing(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The gap between neighbouring numbers of `dtype` at each value."""
    info = torch.finfo(dtype)
    smallest = max(info.tiny, 2.0**-200)  # float64's own would vanish when squared
    return torch.exp2(torch.frexp(values.abs().clamp_min(smallest)).exponent.double() - 1) * info.eps


def malformed(got: torch.Tensor, like: torch.Tensor, narrowest: torch.dtype) -> str:
    """What is amiss with a result's form. Any floating dtype at least as exact as `narrowest` will do."""
    if got.shape != like.shape:
        return f"wrong shape: {list(got.shape)}, not {list(like.shape)}"
    if got.device != like.device:
        return f"wrong device: {got.device}, not {like.device}"
    if got.is_floating_point() and like.is_floating_point():
        fits = got.dtype in (like.dtype, narrowest) or got.element_size() > narrowest.itemsize
    else:
        fits = got.is_floating_point() == like.is_floating_point()
    return "" if fits else f"wrong dtype: {got.dtype}, not {like.dtype}"


def is_poison(values: torch.Tensor) -> torch.Tensor:
    """An integer has no NaN, but it shows the same bytes."""
    return values.isnan() if values.is_floating_point() else bits(values) == -1


def count_poisoned(over_number: torch.Tensor, over_nan: list[torch.Tensor]) -> int:
    """How many elements are NaN whenever fresh memory held NaN, and not otherwise."""
    if any(tensor.shape != over_number.shape for tensor in over_nan):
        return 0
    count = 0
    for number, *nans in zip(*map(pieces, [over_number, *over_nan]), strict=True):
        count += int((~is_poison(number) & torch.stack([is_poison(piece) for piece in nans]).all(0)).sum())
    return count
