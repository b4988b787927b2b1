"""Runs one launch of a real JITFunction in Triton's interpreter, and leaves Triton as it was."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from normlab.core.errors import CannotEmulate
from normlab.emulation import language
from normlab.emulation.addresses import Memory
from normlab.emulation.rewriting import OutOfTime
from normlab.hooks.patching import Patch, applied

Program = tuple[int, ...]  # its three ids


def declared_types(kernel: Any) -> dict[str, str]:
    return {parameter.name: parameter.annotation_type for parameter in kernel.params}


def grid_sizes(grid: Any, arguments: Mapping[str, Any]) -> list[int]:
    sizes = [int(size) for size in (grid(arguments) if callable(grid) else grid)]
    return sizes + [1] * (3 - len(sizes))


def tensor_behind(value: Any) -> torch.Tensor | None:
    """Descriptors, and the results of triton.reinterpret, hold theirs as `base`."""
    while not isinstance(value, torch.Tensor) and hasattr(value, "base"):
        value = value.base
    return value if isinstance(value, torch.Tensor) else None


def _scalar(value: float, data: type, dtype: Any) -> Any:
    return tl.tensor(TensorHandle(np.array([value], dtype=data), dtype), dtype)


def _device_value(value: Any, declared: Any, memory: Memory) -> Any:
    if isinstance(value, tuple):
        items = [_device_value(item, None, memory) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, int | float) and declared == "fp64":
        return _scalar(value, np.float64, tl.float64)
    if isinstance(value, float) or (isinstance(value, int) and declared == "fp32"):
        return _scalar(value, np.float32, tl.float32)
    if isinstance(value, bool):
        return _scalar(value, np.bool_, tl.int1)
    if isinstance(value, int) and (declared == "i64" or 2**31 <= value < 2**63):
        return _scalar(value, np.int64, tl.int64)
    converted = interpreter._implicit_cvt(value)
    tensor = tensor_behind(value)
    if tensor is not None:
        pointer = getattr(converted.handle, "base", converted.handle)
        pointer.data = np.array([memory.pointer_to(tensor)], dtype=np.uint64)
    return converted


def run(
    kernel: Any,
    arguments: Mapping[str, Any],
    signature: Mapping[str, str],
    sizes: list[int],
    programs: Iterable[Program],
    memory: Memory,
    deadline: float = math.inf,
    tracing: Callable[[dict[str, Any]], list[Patch]] = lambda values: [],
) -> None:
    """`signature` holds the scalar types that the caller has declared. The kernel is known to build.

    `tracing` gets the arguments as the kernel will, and gives further patches.
    """
    constexprs = {parameter.name for parameter in kernel.params if parameter.is_constexpr}
    try:
        with language.interpreted(deadline), applied(memory.patches()):
            values = {
                name: value if name in constexprs else _device_value(value, signature.get(name), memory)
                for name, value in arguments.items()
            }
            interpreter_builder.set_grid_dim(*sizes)
            with applied(tracing(values)):
                for program in programs:
                    if time.process_time() > deadline:
                        raise OutOfTime
                    interpreter_builder.set_grid_idx(*program)
                    kernel(**values)
    except (CannotEmulate, MemoryError, OutOfTime):
        raise
    except Exception as error:  # Triton's compiler accepted the kernel, so the interpreter is at fault
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        raise CannotEmulate(f"Triton's interpreter cannot run {kernel.fn.__name__} ({reason}).") from error
