"""Judges the tensors of one call against the reference."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from normlab.compare.tally import Tally
from normlab.core.cases import Case
from normlab.core.measurement import Comparison
from normlab.ops.norm.formula import Expected, add_up, reference, with_summation_slack, yardstick
from normlab.ops.norm.inputs import CHUNK_ELEMENTS, Inputs, row_chunks

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def rows_of(inputs: Inputs, rows: slice, dtype: torch.dtype) -> Inputs:
    width = inputs.x.shape[-1]
    x, dy = (tensor.view(-1, width)[rows].to(dtype) for tensor in (inputs.x, inputs.dy))
    return Inputs(x, inputs.weight.to(dtype), inputs.bias.to(dtype), dy)


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    return iter(tensor.reshape(-1).split(CHUNK_ELEMENTS))


def checksum(tensor: torch.Tensor) -> int:
    """Tells whether two results are bit-identical, without keeping either."""
    total = 0
    for piece in pieces(tensor):
        bits = piece.contiguous().view(_BITS[piece.element_size()]).long()
        positions = torch.arange(1, len(bits) + 1, device=bits.device)
        total = hash((total, (bits * (positions * positions * 2654435761 | 1)).sum().item()))
    return total


def _malformed(got: torch.Tensor, like: torch.Tensor) -> str:
    for aspect in ("shape", "dtype", "device"):
        if getattr(got, aspect) != getattr(like, aspect):
            seen, wanted = (str(getattr(t, aspect)).replace("torch.Size", "") for t in (got, like))
            return f"wrong {aspect}: {seen}, not {wanted}"
    return ""


def judge(outputs: dict[str, torch.Tensor], inputs: Inputs, case: Case) -> dict[str, Comparison]:
    like = {"y": inputs.x, "dx": inputs.x, "dw": inputs.weight, "db": inputs.bias}
    problems = {name: _malformed(got, like[name]) for name, got in outputs.items()}
    flat = {name: got.reshape(-1, case.width) for name, got in outputs.items() if not problems[name]}
    tallies = {name: Tally(got.dtype, len(got), case.width, got.device) for name, got in flat.items()}
    totals: dict[str, Expected] = {}
    sound_totals: dict[str, torch.Tensor] = {}
    for rows in row_chunks(case.rows, case.width):
        expected = reference(rows_of(inputs, rows, torch.float64), case)
        sound = yardstick(rows_of(inputs, rows, torch.float32), case)
        for name, tally in tallies.items():
            if name in ("y", "dx"):
                tally.add(flat[name][rows], expected[name], sound[name], rows.start)
            else:
                totals[name] = add_up(totals.get(name), expected[name])
                sound_totals[name] = sound_totals.get(name, 0) + sound[name].double()
    for name, total in totals.items():
        tallies[name].add(flat[name][0], with_summation_slack(total, case.rows), sound_totals[name])
    return {
        name: Comparison("wrong", problem)
        if problem
        else replace(tallies[name].figures(), checksum=checksum(flat[name]))
        for name, problem in problems.items()
    }
