"""Makes a case's input tensors from its recipe."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from normlab.core.cases import DTYPES, Case
from normlab.ops.norm.input_files import read_layer

CHUNK_ELEMENTS = 2**22  # bounds the float64 temporaries, whatever the shape


@dataclass(frozen=True)
class Inputs:
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    dy: torch.Tensor


def torch_dtype(name: str) -> torch.dtype:
    return getattr(torch, DTYPES[name])


def row_chunks(rows: int, width: int) -> Iterator[slice]:
    step = max(1, CHUNK_ELEMENTS // width)
    return (slice(start, min(start + step, rows)) for start in range(0, max(rows, 1), step))


def make_inputs(case: Case, device: str) -> Inputs:
    """Dense tensors. explain/script.py writes the same steps out, and a test holds the two together."""
    recipe, dtype, width = case.input, torch_dtype(case.dtype), case.width
    # Drawn on the CPU unless that is slow, so that a case has the same values on every machine.
    generator = torch.Generator("cpu" if case.elements <= CHUNK_ELEMENTS else device).manual_seed(case.seed)
    captured = read_layer(recipe.file, recipe.layer) if recipe.file else {}

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=generator.device, generator=generator)

    def rounded(values: torch.Tensor) -> torch.Tensor:
        return values.to(device, torch_dtype(recipe.rounded_to or case.dtype)).to(dtype)

    x = torch.empty(case.rows, width, device=device, dtype=dtype)
    for rows in row_chunks(case.rows, width):
        values = normal(rows.stop - rows.start, width)
        if captured:
            values = captured["x"].flatten(0, -2)[rows, :width].float()
        values = values * recipe.scale + recipe.mean
        if recipe.outliers:
            values[:, [0, width // 2, width - 1]] += recipe.outliers
        if recipe.constant_row and rows.start == 0:
            values[:1] = recipe.mean
        if recipe.centred:
            values -= values.mean(-1, keepdim=True)
        x[rows] = rounded(values)
    weight = rounded(captured.get("weight", normal(width))[:width]).clone()
    bias = rounded(captured.get("bias", normal(width))[:width]).clone()
    if recipe.unit_parameters:
        weight, bias = torch.ones_like(weight), torch.zeros_like(bias)
    if recipe.zero_weight:
        weight[::2] = 0
    dy = torch.empty_like(x)
    for rows in row_chunks(case.rows, width):
        dy[rows] = rounded(normal(rows.stop - rows.start, width))
    if recipe.layout == "dy expanded":
        dy.fill_(1)
    return Inputs(x.view(case.shape), weight, bias, dy.view(case.shape))


def _laid_out(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    """The same values in a view. Its storage is large enough for a dense read to stay in bounds."""
    width = tensor.shape[-1]
    if layout == "transposed":
        return tensor.transpose(0, -1).contiguous().transpose(0, -1).clone()
    if layout == "expanded":
        storage = torch.zeros_like(tensor).flatten()
        storage[0] = 1
        return storage[0].expand(tensor.shape)
    storage = tensor.new_zeros(*tensor.shape[:-1], 2 * width)
    return (storage[..., :width] if layout == "sliced" else storage[..., ::2]).copy_(tensor)


def copies(inputs: Inputs, layout: str | None) -> Inputs:
    """Each call gets its own, so that a target that writes to its input spoils nothing."""
    operand, _, how = (layout or "").partition(" ")
    return Inputs(
        **{
            name: _laid_out(tensor, how) if name == operand else tensor.clone()
            for name, tensor in vars(inputs).items()
        }
    )
