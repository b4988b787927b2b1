"""Saves what a model's norm layers receive."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import nn

from normlab.core.errors import UsageError, unknown
from normlab.core.files import write_whole


def _is_norm(module: nn.Module) -> bool:
    name = type(module).__name__.lower()
    return isinstance(module, nn.LayerNorm | nn.RMSNorm) or "layernorm" in name or "rmsnorm" in name


def _on_rows(module: nn.Module, x: torch.Tensor, rows: torch.Tensor, axis: int) -> torch.Tensor:
    """The module's result, if the rows lay along that axis of a tensor like x."""
    with torch.no_grad():
        return module.forward(rows.movedim(-1, axis).to(x.dtype)).float().movedim(axis, -1)


def _axis_and_op(module: nn.Module, x: torch.Tensor, dimensions: int) -> tuple[int, str | None]:
    """Told by running it: T5LayerNorm is an RMSNorm, and a LayerNorm2d normalises its channels."""
    for axis in (-1, 1)[: 1 + (x.ndim > 2 and dimensions == 1)]:
        moved = x.movedim(axis, -1).shape
        shape = (*(min(size, 2) for size in moved[:-dimensions]), *moved[-dimensions:])
        row = torch.linspace(-1, 1, shape[-1], device=x.device).expand(shape)
        scales = 1 + torch.arange(math.prod(shape[:-dimensions]), device=x.device)
        scaled = row * scales.view(*shape[:-dimensions], *[1] * dimensions)
        try:
            plain, shifted, flipped, rescaled = (
                _on_rows(module, x, each, axis) for each in (row, row + 1, -row, scaled)
            )
        except (AttributeError, TypeError, RuntimeError):  # it takes or returns something else
            continue
        same = 0.1 * (flipped - plain).norm()
        if (rescaled - plain).norm() < same:
            return axis, "layer_norm" if (shifted - plain).norm() < same else "rms_norm"
    return -1, None


@contextmanager
def capture(
    model: nn.Module, path: str | Path, layers: Sequence[str] | None = None, max_rows: int = 4096
) -> Iterator[None]:
    """Run the model inside the block. The first call of each norm layer is saved to a safetensors file."""
    modules = dict(model.named_modules())
    norms = [name for name, module in modules.items() if _is_norm(module)]
    path = Path(path).expanduser()
    if path.suffix.lower() != ".safetensors" or not path.parent.is_dir():
        raise UsageError(f"{path.name}: name a .safetensors file in a folder that exists")
    for name in layers or ():
        if name not in modules:
            raise unknown("layer", name, norms)
    saved: dict[str, torch.Tensor] = {}
    ops: dict[str, str] = {}

    def keep(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        prefix = f"{name}." if name else ""
        if f"{prefix}x" in saved:
            return
        x = (*args, *kwargs.values())[0]
        dimensions = len(getattr(module, "normalized_shape", (0,)))
        axis, op = _axis_and_op(module, x, dimensions) if _is_norm(module) else (-1, None)
        if op:
            ops[f"{prefix}op"] = op
        found = {"x": x.movedim(axis, -1).unsqueeze(0).flatten(-dimensions).flatten(0, -2)[:max_rows]}
        if isinstance(module, nn.RMSNorm):  # its eps may be None
            found["eps"] = torch.tensor(torch.finfo(torch.float32).eps, dtype=torch.float64)
        for key in ("weight", "bias"):
            if isinstance(parameter := getattr(module, key, None), torch.Tensor):
                found[key] = parameter.flatten()
        for key in ("eps", "variance_epsilon"):
            if isinstance(eps := getattr(module, key, None), int | float):
                found["eps"] = torch.tensor(eps, dtype=torch.float64)
        saved.update(
            {prefix + key: tensor.detach().cpu().contiguous().clone() for key, tensor in found.items()}
        )

    with ExitStack() as hooks:
        for name in layers or norms:
            hooks.enter_context(
                modules[name].register_forward_pre_hook(partial(keep, name), with_kwargs=True)
            )
        yield
    if not saved:
        raise UsageError("no norm layer ran inside the block, so nothing was saved")
    write_whole(path, save(saved, metadata=ops))
