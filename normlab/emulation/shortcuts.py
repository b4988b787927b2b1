"""Remembers the type bookkeeping that the interpreter repeats for every operation of every program."""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from normlab.hooks.patching import Patch


def _numpy_types(look_up: Callable[[Any], Any]) -> Callable[[Any], Any]:
    by_name: dict[str, Any] = {}

    def remembered(dtype: Any) -> Any:
        if dtype.name not in by_name:
            by_name[dtype.name] = look_up(dtype)
        return by_name[dtype.name]

    return remembered


def _block_types(initialise: Callable[..., None]) -> Callable[..., None]:
    attributes: dict[tuple[Any, ...], dict[str, Any]] = {}

    def remembered(block_type: Any, element_ty: Any, shape: Any) -> None:
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in attributes:
            initialise(block_type, element_ty, shape)
            attributes[key] = dict(vars(block_type))
        vars(block_type).update(attributes[key])

    return remembered


def _tensors(initialise: Callable[..., None]) -> Callable[..., None]:
    attributes: dict[str, dict[str, Any]] = {}

    def remembered(tensor: Any, handle: Any, type: Any) -> None:
        if type.name not in attributes:  # the name spells out the shape and the element type
            initialise(tensor, None, type)
            attributes[type.name] = dict(vars(tensor))
        vars(tensor).update(attributes[type.name], handle=handle)

    return remembered


def patches() -> list[Patch]:
    return [
        (interpreter, "_get_np_dtype", _numpy_types(interpreter._get_np_dtype)),
        (tl.block_type, "__init__", _block_types(tl.block_type.__init__)),
        (tl.tensor, "__init__", _tensors(tl.tensor.__init__)),
    ]
