"""Checks on a call's arguments. Each raises the type that torch raises, and begins with torch's words."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def _wrong_type(name: str, expected: str, value: Any) -> TypeError:
    return TypeError(f"layer_norm(): argument '{name}' must be {expected}, not {type(value).__name__}")


def checked_shape(x: Tensor, normalized_shape: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(x, Tensor):
        raise _wrong_type("input", "Tensor", x)
    if not isinstance(normalized_shape, (tuple, list)):
        raise _wrong_type("normalized_shape", "tuple of ints", normalized_shape)
    shape = tuple(normalized_shape)
    if not shape:
        raise RuntimeError(
            "Expected normalized_shape to be at least 1-dimensional, i.e., containing at least one element, "
            "but got normalized_shape = []"
        )
    for size in shape:
        if not hasattr(size, "__index__"):
            raise _wrong_type("normalized_shape", "tuple of ints", size)
    trailing = tuple(x.shape)[-len(shape) :]
    if trailing != shape:
        raise RuntimeError(
            f"Given normalized_shape={list(shape)}, expected input with shape "
            f"[*, {', '.join(map(str, shape))}], but got input of size{list(x.shape)}"
        )
    return trailing


def checked_eps(eps: float) -> float:
    if type(eps) is float:
        return eps
    if not isinstance(eps, (Real, torch.SymFloat, Tensor)):
        raise _wrong_type("eps", "float", eps)
    return float(eps)


def check_parameter(name: str, parameter: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if not isinstance(parameter, Tensor):
        raise _wrong_type(name, "Tensor", parameter)
    if parameter.shape != shape:
        raise RuntimeError(
            f"Expected {name} to be of same shape as normalized_shape, but got {name} of shape "
            f"{list(parameter.shape)} and normalized_shape = {list(shape)}"
        )
    if parameter.device != device:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but got {name} on {parameter.device} "
            f"and input on {device}"
        )


def output_dtype(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> torch.dtype:
    """The dtype of y: that of x, except under CUDA's autocast, where LayerNorm gives fp32."""
    dtype = x.dtype
    if dtype not in DTYPES:
        raise NotImplementedError(f"triton_layernorm is not implemented for {dtype}: use one of {DTYPES}")
    weight_dtype = None if weight is None else weight.dtype
    bias_dtype = weight_dtype if bias is None else bias.dtype
    weight_dtype = weight_dtype or bias_dtype
    if torch.is_autocast_enabled("cuda") and x.is_cuda:
        if weight_dtype is None or (weight_dtype in DTYPES and bias_dtype in DTYPES):
            return torch.float32
    elif weight_dtype == bias_dtype and weight_dtype in (dtype, torch.float32, None):
        return dtype
    raise RuntimeError(
        f"mixed dtype: expected weight and bias to be both {dtype}, like the input, or both torch.float32, "
        f"but found {None if weight is None else weight.dtype} and {None if bias is None else bias.dtype}"
    )


def refuse_tangents(*tensors: Tensor | None) -> None:
    """A kernel launch would silently lose a forward-mode tangent."""
    for tensor in tensors:
        if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError("triton_layernorm has no forward-mode derivative")
