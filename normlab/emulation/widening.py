"""Runs chosen lines of an interpreted kernel in fp32. Later lines then follow, by Triton's own promotion."""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import interpreter_semantic

from normlab.hooks.patching import Patch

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


def patches(is_chosen: Callable[[], bool]) -> list[Patch]:
    """`is_chosen` tells of the line that is running. Memory keeps its dtype."""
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
                result = access(*args, **options)
            finally:
                accessing.pop()
            return widened(result) if is_chosen() else result

        return apply

    new = {name: as_written(getattr(TritonSemantic, name)) for name in ("load", "store")}
    new |= {"cast": cast, "binary_op_type_checking_impl": with_wide_operands}
    return [(TritonSemantic, name, each) for name, each in new.items()]
