"""Runs chosen lines of an interpreted kernel in fp32. Later lines then follow, by Triton's own promotion."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import interpreter_semantic

from normlab.emulation.addresses import Memory
from normlab.hooks.patching import Patch

# The fp32 value that was to be stored, by its address and its rounded value, which a later write changes.
Unrounded = dict[tuple[int, float], float]
# These cast a value to the dtype of the memory. A wider one would run past its element.
_ACCESSES = ("load", "store", "descriptor_store", "atom_red_typechecking_impl")
_cast = TritonSemantic.cast


def is_narrow(dtype: Any) -> bool:
    dtype = getattr(dtype, "value", dtype)
    return dtype.scalar.is_bf16() or dtype.scalar.is_fp16()


def widened(value: Any) -> Any:
    return (
        _cast(interpreter_semantic, value, tl.float32)
        if isinstance(value, tl.tensor) and is_narrow(value.dtype)
        else value
    )


def _is_narrow_pointer(pointer: Any) -> bool:
    element = pointer.type.scalar.element_ty
    return not element.is_block() and is_narrow(element)


def patches(is_chosen: Callable[[], bool], memory: Memory, unrounded: Unrounded) -> list[Patch]:
    """`is_chosen` tells of the line that is running.

    Memory keeps its dtype, so what a chosen line stores is kept beside it, for the loads that read it back.
    """
    check, accessing = TritonSemantic.binary_op_type_checking_impl, list[bool]()

    def cast(semantic: Any, value: Any, dtype: Any, *rest: Any, **options: Any) -> Any:
        if is_narrow(dtype) and not accessing and is_chosen():
            return _cast(semantic, value, tl.float32)
        return _cast(semantic, value, dtype, *rest, **options)

    def with_wide_operands(semantic: Any, left: Any, right: Any, *rest: Any, **options: Any) -> Any:
        return check(
            semantic, *(map(widened, (left, right)) if is_chosen() else (left, right)), *rest, **options
        )

    def as_written(access: Callable[..., Any]) -> Callable[..., Any]:
        def apply(*args: Any, **options: Any) -> Any:
            accessing.append(True)
            try:
                return access(*args, **options)
            finally:
                accessing.pop()

        return apply

    accesses = {name: as_written(getattr(TritonSemantic, name)) for name in _ACCESSES}

    def store(semantic: Any, pointer: Any, value: Any, mask: Any, *rest: Any, **options: Any) -> Any:
        result = accesses["store"](semantic, pointer, value, mask, *rest, **options)
        if is_chosen() and _is_narrow_pointer(pointer):
            wide = _cast(semantic, value, tl.float32)
            rounded = widened(_cast(semantic, wide, pointer.type.scalar.element_ty))
            active, *parts = np.broadcast_arrays(
                True if mask is None else mask.handle.data.astype(bool),
                memory.in_originals(pointer.handle.data),
                rounded.handle.data,
                wide.handle.data,
            )
            addresses, held, meant = (each[active].tolist() for each in parts)
            unrounded.update(zip(zip(addresses, held, strict=True), meant, strict=True))
        return result

    def load(semantic: Any, pointer: Any, *rest: Any, **options: Any) -> Any:
        result = accesses["load"](semantic, pointer, *rest, **options)
        if unrounded and _is_narrow_pointer(pointer):
            wide = widened(result)
            values = wide.handle.data
            addresses = np.broadcast_to(memory.in_originals(pointer.handle.data), values.shape)
            keys = list(zip(addresses.ravel().tolist(), values.ravel().tolist(), strict=True))
            if not unrounded.keys().isdisjoint(keys):
                values.flat = [unrounded.get(key, key[1]) for key in keys]
                return wide
        return widened(result) if is_chosen() else result

    new = {"load": load, "store": store, "cast": cast, "binary_op_type_checking_impl": with_wide_operands}
    return [(TritonSemantic, name, each) for name, each in (accesses | new).items()]
