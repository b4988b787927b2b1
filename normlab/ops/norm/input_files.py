"""Reads captured activations from .safetensors, .pt and .npy files."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from normlab.compare.tensors import dtype_name
from normlab.core.cases import DTYPES, NORMS
from normlab.core.errors import UsageError, unknown
from normlab.core.profile import Layer

KEYS = ("x", "weight", "bias", "eps")
MAX_BYTES = 2**31


def _load(file: Path) -> Any:
    if file.suffix == ".npy":
        array = np.load(file, allow_pickle=False)
        if array.dtype.kind != "f":
            raise UsageError(f"x has dtype {array.dtype}; it must be floating point")
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
    if file.suffix == ".pt":
        return torch.load(file, map_location="cpu", weights_only=True)
    from safetensors.torch import load_file  # the worker can do without it until here

    return load_file(file)


def _layers(file: Path) -> dict[str, dict[str, Any]]:
    if file.stat().st_size > MAX_BYTES:
        raise UsageError(f"it is larger than the limit of {MAX_BYTES // 2**30} GiB")
    try:
        content = _load(file)
    except UsageError:
        raise
    except Exception as error:
        is_code = "Unsupported global" in str(error)
        reason = "it holds objects other than tensors" if is_code else str(error).partition("\n")[0][:120]
        raise UsageError(f"it cannot be read as {file.suffix}: {reason}") from None
    layers: dict[str, dict[str, Any]] = {}
    for key, value in (content if isinstance(content, dict) else {"x": content}).items():
        layer, _, name = str(key).rpartition(".")
        if name not in KEYS:
            raise unknown("key", key, KEYS)
        layers.setdefault(layer, {})[name] = value
    if not any("x" in tensors for tensors in layers.values()):
        raise UsageError(f"it has no key x; its keys are {', '.join(list(content)[:8]) or 'none'}")
    return {layer: tensors for layer, tensors in layers.items() if "x" in tensors}


def _checked(tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
    if isinstance(tensors.get("eps"), float):
        tensors["eps"] = torch.tensor(tensors["eps"], dtype=torch.float64)
    tensors = {name: value for name, value in tensors.items() if value is not None or name == "x"}
    for name, value in tensors.items():
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            kind = getattr(value, "dtype", type(value).__name__)
            raise UsageError(f"{name} has dtype {kind}; it must be a floating-point tensor")
        if not value.isfinite().all():
            raise UsageError(f"{name} holds NaN or infinity")
    x = tensors["x"]
    if x.ndim < 2 or not x.numel():
        raise UsageError(f"x has rank {x.ndim} and shape {tuple(x.shape)}; it needs rows and a width")
    for name in ("weight", "bias"):
        if name in tensors and tensors[name].shape != x.shape[-1:]:
            raise UsageError(f"{name} has shape {tuple(tensors[name].shape)}; x needs ({x.shape[-1]},)")
    if "eps" in tensors and (tensors["eps"].numel() != 1 or tensors["eps"].item() < 0):
        raise UsageError("eps must be one number that is not negative")
    return {name: value.detach() for name, value in tensors.items()}


def read_layers(path: str, layer: str | None = None) -> dict[str, dict[str, torch.Tensor]]:
    """Every layer in the file, or only the one named."""
    try:
        layers = _layers(Path(path))
        if layer is not None and layer not in layers:
            raise unknown("layer", layer, layers)
        return {name: _checked(tensors) for name, tensors in layers.items() if layer in (None, name)}
    except UsageError as error:
        raise UsageError(f"input file {Path(path).name}: {error}") from None


def read_layer(path: str, layer: str | None) -> dict[str, torch.Tensor]:
    return next(iter(read_layers(path, layer).values()))


def describe_layers(path: str, layer: str | None) -> list[Layer]:
    layers = read_layers(path, layer)
    ops: dict[str, str] = {}
    if path.endswith(".safetensors"):
        from safetensors import safe_open

        with safe_open(path, "pt") as file:
            ops = file.metadata() or {}
    described = []
    for name, tensors in layers.items():
        dtype, weight_dtype = (dtype_name(tensors.get(key, tensors["x"]).dtype) for key in ("x", "weight"))
        op = ops.get(f"{name}.op" if name else "op")
        described.append(
            Layer(
                name=name or None,
                shape=tuple(tensors["x"].shape),
                eps=tensors["eps"].item() if "eps" in tensors else None,
                op=op if op in NORMS else None,
                dtype=dtype if dtype in DTYPES else None,
                parameter_dtype=weight_dtype if weight_dtype in DTYPES and weight_dtype != dtype else None,
            )
        )
    return described
