"""Makes a norm's input tensors from a case's recipe."""

import torch

from normlab.core.cases import Case
from normlab.judging.tensors import CHUNK_ELEMENTS, row_chunks, torch_dtype
from normlab.subjects.norm.input_files import read_layer
from normlab.subjects.op import Tensors


def make_inputs(case: Case, device: str) -> Tensors:
    """Dense x, weight, bias and dy."""
    recipe, dtype, width = case.input, torch_dtype(case.dtype), case.width
    parameter_dtype = torch_dtype(case.usage.parameter_dtype or case.dtype)
    # Drawn on the CPU unless that is slow, so that a case has the same values on every machine.
    generator = torch.Generator("cpu" if case.elements <= CHUNK_ELEMENTS else device).manual_seed(case.seed)
    captured = read_layer(recipe.file, recipe.layer) if recipe.file else {}

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=generator.device, generator=generator)

    def rounded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return values.to(device, torch_dtype(recipe.rounded_to) if recipe.rounded_to else dtype).to(dtype)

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
        x[rows] = rounded(values, dtype)
    if recipe.nan_row:
        x[:1, 0] = torch.nan
    weight = rounded(captured.get("weight", normal(width))[:width], parameter_dtype).clone()
    bias = rounded(captured.get("bias", normal(width))[:width], parameter_dtype).clone()
    if recipe.unit_parameters:
        weight, bias = torch.ones_like(weight), torch.zeros_like(bias)
    if recipe.zero_weight:
        weight[::2] = 0
    dy = torch.empty_like(x)
    for rows in row_chunks(case.rows, width):
        dy[rows] = rounded(normal(rows.stop - rows.start, width) * 2.0**case.usage.gradient_exponent, dtype)
    if recipe.layout == "dy expanded":
        dy.fill_(1)
    return {"x": x.view(case.shape), "weight": weight, "bias": bias, "dy": dy.view(case.shape)}
