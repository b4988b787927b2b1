"""Checks on a call's arguments. Each raises the type that torch raises, and begins with torch's words."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Only newer releases of torch have this rule.
AUTOCAST_WIDENS_RMS_NORM = torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")

# All that the checks need to know of a tensor. Being hashable, it lets their result be cached.
Signature = tuple[tuple[int, ...], torch.dtype, torch.device]


def signature(tensor: Tensor) -> Signature:
    return tensor.shape, tensor.dtype, tensor.device


def _wrong_type(name: str, expected: str, value: Any) -> TypeError:
    return TypeError(f"argument '{name}' must be {expected}, not {type(value).__name__}")


def require_residual(residual: Any) -> None:
    if residual is None:
        raise _wrong_type("residual", "Tensor", residual)


def check_tensors(x: Any, residual: Any, weight: Any, bias: Any) -> None:
    for name, tensor in (("input", x), ("residual", residual), ("weight", weight), ("bias", bias)):
        if tensor is not None or name == "input":
            if not isinstance(tensor, Tensor):
                raise _wrong_type(name, "Tensor", tensor)
            if tensor.is_nested:
                raise NotImplementedError("triton_layernorm is not implemented for nested tensors")


def as_shape(normalized_shape: Any) -> tuple[int, ...]:
    if not isinstance(normalized_shape, (tuple, list)):
        raise _wrong_type("normalized_shape", "tuple of ints", normalized_shape)
    return tuple(normalized_shape)


def as_float(name: str, number: Any) -> float:
    if not isinstance(number, (float, Real, torch.SymFloat, Tensor)):
        raise _wrong_type(name, "float", number)
    return float(number)


def check(
    x: Signature,
    normalized_shape: tuple[int, ...],
    weight: Signature | None,
    bias: Signature | None,
    centred: bool,
    autocast: bool,
) -> torch.dtype:
    """Raises unless the shapes, devices and dtypes fit together. Returns the dtype of y."""
    shape, dtype, device = x
    _check_normalized_shape(normalized_shape)
    parameter_dtypes = []
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            _check_parameter(name, parameter, normalized_shape, device)
            parameter_dtypes.append(parameter[1])
    if not centred and len(shape) < len(normalized_shape):
        raise ValueError(
            f"Input tensor must have at least {len(normalized_shape)} dimensions, but got {len(shape)}"
        )
    if tuple(shape)[-len(normalized_shape) :] != normalized_shape:
        raise RuntimeError(
            f"Given normalized_shape={list(normalized_shape)}, expected input with shape "
            f"[*, {', '.join(map(str, normalized_shape))}], but got input of size{list(shape)}"
        )
    return _output_dtype(dtype, parameter_dtypes, centred, autocast and device.type == "cuda")


def check_unchanged(name: str, tensor: Tensor, before: Signature) -> None:
    shape, dtype, device = before
    if (tuple(tensor.shape), tensor.dtype, tensor.device) != (tuple(shape), dtype, device):
        raise RuntimeError(
            f"Expected {name} to be as in forward, {dtype} of shape {list(shape)} on {device}, but got "
            f"{tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
        )


def check_residual(x: Signature, residual: Signature, fp32_sum: bool) -> torch.dtype:
    """Raises unless it can be added to x with no broadcasting. Returns the dtype of the sum."""
    shape, dtype, device = residual
    if tuple(shape) != tuple(x[0]):
        raise RuntimeError(
            f"Expected residual to be of same shape as input, but got residual of shape {list(shape)} "
            f"and input of shape {list(x[0])}"
        )
    _check_device("residual", device, x[2])
    _check_dtype(dtype)
    return torch.float32 if fp32_sum or dtype != x[1] else dtype


def _check_normalized_shape(normalized_shape: tuple[int, ...]) -> None:
    if not normalized_shape:
        raise RuntimeError(
            "Expected normalized_shape to be at least 1-dimensional, i.e., containing at least one element, "
            "but got normalized_shape = []"
        )
    for size in normalized_shape:
        if not isinstance(size, (int, torch.SymInt)) and not hasattr(size, "__index__"):
            raise _wrong_type("normalized_shape", "tuple of ints", size)


def _check_parameter(
    name: str, parameter: Signature, normalized_shape: tuple[int, ...], input_device: torch.device
) -> None:
    shape, _, device = parameter
    if tuple(shape) != normalized_shape:
        raise RuntimeError(
            f"Expected {name} to be of same shape as normalized_shape, but got {name} of shape "
            f"{list(shape)} and normalized_shape = {list(normalized_shape)}"
        )
    _check_device(name, device, input_device)


def _check_device(name: str, device: torch.device, input_device: torch.device) -> None:
    if device != input_device:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but got {name} on {device} "
            f"and input on {input_device}"
        )


def _check_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise NotImplementedError(f"triton_layernorm is not implemented for {dtype}: use one of {DTYPES}")


def _output_dtype(
    dtype: torch.dtype, parameter_dtypes: list[torch.dtype], centred: bool, autocast: bool
) -> torch.dtype:
    _check_dtype(dtype)
    if not centred:  # torch's RMSNorm takes a weight of any dtype
        for other in parameter_dtypes:
            _check_dtype(other)
        return torch.float32 if autocast and AUTOCAST_WIDENS_RMS_NORM else dtype
    # CUDA's autocast runs LayerNorm in fp32. The kernels widen what they load, so nothing need be cast first.
    if autocast and all(other in DTYPES for other in parameter_dtypes):
        return torch.float32
    if any(all(other == allowed for other in parameter_dtypes) for allowed in (dtype, torch.float32)):
        return dtype
    raise RuntimeError(
        f"mixed dtype: expected weight and bias to be both {dtype}, like the input, or both torch.float32, "
        f"but found {parameter_dtypes}"
    )


def refuse_tangents(*tensors: Tensor | None) -> None:
    """A kernel launch would silently lose a forward-mode tangent."""
    for tensor in tensors:
        if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError("triton_layernorm has no forward-mode derivative")
