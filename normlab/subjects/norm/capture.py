"""Saves what a model's norm layers receive."""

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


def _op_of(module: nn.Module, x: torch.Tensor) -> str | None:
    """Told by whether a shift of a row changes the result, since T5LayerNorm and others are RMSNorms."""
    row = torch.linspace(-1, 1, x.numel(), device=x.device).view(x.shape)
    try:
        with torch.no_grad():
            plain, shifted, flipped = (
                module.forward(each.to(x.dtype)).float() for each in (row, row + 1, -row)
            )
    except (AttributeError, TypeError):  # it takes or returns more than one tensor
        return None
    return "layer_norm" if (shifted - plain).norm() < 0.1 * (flipped - plain).norm() else "rms_norm"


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
        if _is_norm(module) and (op := _op_of(module, x[(slice(1),) * (x.ndim - dimensions)])):
            ops[f"{prefix}op"] = op
        found = {"x": x.unsqueeze(0).flatten(-dimensions).flatten(0, -2)[:max_rows]}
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
