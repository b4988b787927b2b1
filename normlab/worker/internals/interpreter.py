"""Runs one launch of a real JITFunction in Triton's interpreter, and leaves Triton as it was."""

import inspect
import itertools
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

# It keeps tl.minimum and others from when it is first imported, so that must not be during a launch.
import triton.compiler.code_generator  # noqa: F401
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder
from triton.runtime.jit import JITFunction

from normlab.worker.internals import libdevice
from normlab.worker.internals.patching import replaced

_PATCHED_BY_TRITON = (tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base)
# Triton patches those of its modules that it finds among a function's globals.
_SEES_THE_LANGUAGE = types.FunctionType((lambda: None).__code__, {"tl": tl, "core": tl.core})


@contextmanager
def _restored(owner: Any) -> Iterator[None]:
    """Triton 3.4 never undoes its patches, and torch's analysis needs the real language."""
    before = dict(vars(owner))
    try:
        yield
    finally:
        for name, value in list(vars(owner).items()):
            if name not in before:
                delattr(owner, name)
            elif value is not before[name]:
                setattr(owner, name, before[name])


@contextmanager
def _interpreted_language() -> Iterator[Callable[..., Any]]:
    """Yields a function that calls a jitted function, as jitted helpers are then called too."""
    with ExitStack() as stack:
        prepared: dict[int, Callable[..., Any]] = {}

        def supply_libdevice(namespace: dict[str, Any]) -> None:
            found = {name: value for name, value in namespace.items() if id(value) in libdevice.STAND_INS}
            stack.callback(namespace.update, found)
            namespace.update({name: libdevice.STAND_INS[id(value)] for name, value in found.items()})

        def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if id(function) not in prepared:
                prepared[id(function)] = InterpretedFunction(function.fn).rewrite()
                supply_libdevice(function.fn.__globals__)
            return prepared[id(function)](*args, **kwargs)

        for owner in _PATCHED_BY_TRITON:
            stack.enter_context(_restored(owner))
        interpreter._patch_lang(_SEES_THE_LANGUAGE)
        tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # numpy 2.5 refuses int(array)
        for name, method in list(vars(tl.tensor).items()):
            if isinstance(method, JITFunction):
                setattr(tl.tensor, name, lambda *a, _method=method, **k: call(_method, *a, **k))
        for module in libdevice.MODULES:
            supply_libdevice(vars(module))
        stack.enter_context(replaced(JITFunction, "__call__", call))
        stack.enter_context(np.errstate(all="ignore"))
        yield call


def _guarded_store(tensors: list[torch.Tensor]) -> Callable[..., Any]:
    """A stray write would corrupt this process, and with it every later verdict."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    spans = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
    store = interpreter_builder.create_masked_store

    def guarded(pointers: Any, value: Any, mask: Any, *options: Any) -> Any:
        addresses = pointers.data[mask.data.astype(bool)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            if not any(start <= low and high < end for start, end in spans):
                raise MemoryError("illegal memory access: the kernel stores outside its tensors")
        return store(pointers, value, mask, *options)

    return guarded


def _device_value(value: Any, declared: str | None) -> Any:
    if isinstance(value, float):  # the interpreter would leave it a Python float
        data, dtype = (np.float64, tl.float64) if declared == "fp64" else (np.float32, tl.float32)
        return tl.tensor(TensorHandle(np.array([value], dtype=data), dtype), dtype)
    if isinstance(value, int) and declared == "i64":
        return tl.tensor(TensorHandle(np.array([value], dtype=np.int64), tl.int64), tl.int64)
    return interpreter._implicit_cvt(value)


def bind(kernel: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The kernel's arguments by name, without launch options such as num_warps."""
    own = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
    bound = inspect.signature(kernel.fn).bind(*args, **own)
    bound.apply_defaults()
    return dict(bound.arguments)


def launch(kernel: Any, grid: Any, arguments: Mapping[str, Any], signature: Mapping[str, str]) -> None:
    """`signature` holds the scalar types that the caller has declared."""
    sizes = [int(size) for size in (grid(arguments) if callable(grid) else grid)]
    sizes += [1] * (3 - len(sizes))
    constexprs = {parameter.name for parameter in kernel.params if parameter.is_constexpr}
    tensors = [getattr(value, "base", value) for value in arguments.values()]
    store = _guarded_store([tensor for tensor in tensors if isinstance(tensor, torch.Tensor)])
    with _interpreted_language() as call, replaced(interpreter_builder, "create_masked_store", store):
        values = {
            name: value if name in constexprs else _device_value(value, signature.get(name))
            for name, value in arguments.items()
        }
        interpreter_builder.set_grid_dim(*sizes)
        for program in itertools.product(*map(range, sizes)):
            interpreter_builder.set_grid_idx(*program)
            call(kernel, **values)
