"""Reads captured activations from the files of safetensors, torch and numpy."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from normlab.core.cases import DTYPES, NORMS
from normlab.core.errors import UsageError, unknown
from normlab.core.profile import Layer
from normlab.judging.tensors import dtype_name

KEYS = ("x", "weight", "bias", "eps")
MAX_BYTES = 2**31
_READABLE = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def _from_numpy(name: str, array: np.ndarray) -> Any:
    if name.rpartition(".")[2] == "eps" and array.size == 1:
        return array.item()
    if array.dtype.kind != "f":
        raise UsageError(f"{name} has dtype {array.dtype}; it must be floating point")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def _unpacked_size(file: Path) -> int:
    if file.suffix.lower() in (".safetensors", ".npy") or not zipfile.is_zipfile(file):
        return file.stat().st_size
    with zipfile.ZipFile(file) as archive:
        return sum(member.file_size for member in archive.infolist())


def _refuse_larger(size: int, what: str) -> None:
    if size > MAX_BYTES:
        raise UsageError(f"{what} is larger than the limit of {MAX_BYTES // 2**30} GiB")


def _load(file: Path) -> Any:
    _refuse_larger(_unpacked_size(file), "it")
    suffix = file.suffix.lower()
    if suffix == ".npy":
        return _from_numpy("x", np.load(file, allow_pickle=False))
    if suffix == ".npz":
        with np.load(file, allow_pickle=False) as arrays:  # savez calls an array with no name arr_0
            return {"x" if name == "arr_0" else name: _from_numpy(name, arrays[name]) for name in arrays}
    if suffix == ".safetensors":
        from safetensors.torch import load_file  # the worker can do without it until here

        return load_file(file)
    return torch.load(file, map_location="cpu", weights_only=True)


def _layers(file: Path) -> dict[str, dict[str, Any]]:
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


def _refuse_unreadable(name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor) or value.dtype not in _READABLE:
        kind = getattr(value, "dtype", type(value).__name__)
        raise UsageError(f"{name} has dtype {kind}; it must be a tensor in bf16, fp16, fp32 or fp64")
    if value.is_meta:
        raise UsageError(f"{name} is on the meta device, so it has no values")
    if value.is_nested or value.layout != torch.strided:
        raise UsageError(f"{name} is a {'nested' if value.is_nested else 'sparse'} tensor; save a dense one")
    _refuse_larger(value.nbytes, name)  # an expanded tensor takes no room in the file
    if not value.isfinite().all():
        raise UsageError(f"{name} holds NaN or infinity")


def _checked(tensors: dict[str, Any]) -> dict[str, torch.Tensor]:
    eps = tensors.get("eps")
    if type(eps) in (int, float) or getattr(eps, "dtype", None) in (torch.int32, torch.int64):
        tensors["eps"] = torch.as_tensor(eps, dtype=torch.float64)
    tensors = {name: value for name, value in tensors.items() if value is not None or name == "x"}
    for name, value in tensors.items():
        _refuse_unreadable(name, value)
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
    """None is the layer without a name, or else the first."""
    layers = read_layers(path, layer)
    return layers.get("") or next(iter(layers.values()))


def describe_layers(path: str, layer: str | None) -> list[Layer]:
    layers = read_layers(path, layer)
    ops: dict[str, str] = {}
    if path.lower().endswith(".safetensors"):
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
