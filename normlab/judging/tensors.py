"""Small facts about whole tensors, computed a piece at a time."""

from collections.abc import Iterator

import torch

from normlab.core.cases import DTYPES

CHUNK_ELEMENTS = 2**22  # bounds the float64 temporaries, whatever the shape
CACHED_ELEMENTS = 2**16  # on a CPU, temporaries this small are several times quicker
SMALL_ELEMENTS = 2**15
_DTYPES = {name: getattr(torch, long) for name, long in DTYPES.items()} | {"fp64": torch.float64}


def torch_dtype(name: str) -> torch.dtype:
    return _DTYPES[name]


def dtype_name(dtype: torch.dtype) -> str | None:
    return next((name for name, known in _DTYPES.items() if known == dtype), None)


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def row_chunks(rows: int, width: int, elements: int = CHUNK_ELEMENTS) -> Iterator[slice]:
    step = max(1, elements // max(width, 1))
    return (slice(start, min(start + step, rows)) for start in range(0, max(rows, 1), step))


def chunks_of(grid: torch.Tensor) -> Iterator[slice]:
    elements = CHUNK_ELEMENTS if grid.device.type == "cuda" else CACHED_ELEMENTS
    return row_chunks(len(grid), grid.shape[1], elements)


def storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def at_hand(tensor: torch.Tensor) -> torch.Tensor:
    """A small one on the CPU. On a GPU that workers share, each look at a value waits for its turn."""
    return tensor.cpu() if tensor.numel() <= SMALL_ELEMENTS else tensor


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex number is judged as its two parts."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def as_numbers(tensor: torch.Tensor) -> torch.Tensor:
    """In a dtype that torch can compute with, which fp8 and the wide unsigned integers are not."""
    tensor = as_real(tensor)
    if tensor.is_floating_point():
        return tensor.float() if tensor.element_size() == 1 else tensor
    return tensor.long() if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64) else tensor


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1:].numel())


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    return iter(as_real(tensor.detach()).reshape(-1).split(CHUNK_ELEMENTS))


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """As integers, for which NaN equals NaN."""
    real = as_real(tensor.detach()).resolve_neg()
    return real.view(getattr(torch, f"int{8 * real.element_size()}"))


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


def malformed(got: torch.Tensor, like: torch.Tensor) -> str:
    """What is amiss with a result's form."""
    if got.shape != like.shape:
        return f"wrong shape: {list(got.shape)}, not {list(like.shape)}"
    return f"wrong device: {got.device}, not {like.device}" if got.device != like.device else ""


def is_whole(tensor: torch.Tensor) -> bool:
    """Such as a mask, labels or counts. Most tensors are settled by their first few elements."""
    corner = tensor[(slice(4),) * tensor.ndim]
    return all(torch.equal(part, part.round()) for part in (corner, tensor))


def is_poison(values: torch.Tensor) -> torch.Tensor:
    """An integer has no NaN, but it shows the same bytes."""
    return as_numbers(values).isnan() if values.is_floating_point() else bits(values) == -1


def count_poisoned(over_number: torch.Tensor, over_nan: list[torch.Tensor]) -> int:
    """How many elements are NaN whenever fresh memory held NaN, and not otherwise."""
    if any(tensor.shape != over_number.shape for tensor in over_nan):
        return 0
    count = 0
    for number, *nans in zip(*map(pieces, [over_number, *over_nan]), strict=True):
        count += int((~is_poison(number) & torch.stack([is_poison(piece) for piece in nans]).all(0)).sum())
    return count
