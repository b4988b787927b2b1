"""Swaps triton.language for its interpreted form, for the length of a launch."""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

# It keeps tl.minimum and others from when it is first imported, so that must not be during a launch.
import triton.compiler.code_generator  # noqa: F401
import triton.language as tl
from triton.language.extra import cuda, libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder, interpreter_semantic
from triton.runtime.jit import JITFunction

from normlab.core.errors import CannotEmulate
from normlab.emulation import arithmetic, hints, reductions, rewriting, shortcuts
from normlab.emulation.libdevice import call_external
from normlab.hooks.patching import Patch, applied

_PATCHED_BY_TRITON = (tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base)
# Triton patches those of its modules that it finds among a function's globals.
_SEES_THE_LANGUAGE = types.FunctionType((lambda: None).__code__, {"tl": tl, "core": tl.core})


def _with_semantic(builtin: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*args: Any, _semantic: Any = None, _generator: Any = None, **kwargs: Any) -> Any:
        return builtin(*args, _semantic=interpreter_semantic, **kwargs)

    return apply


def _tritons_patches() -> list[Patch]:
    """Finds what Triton changes, and undoes it: Triton 3.4 never does, and torch needs the real language."""
    originals = [(owner, dict(vars(owner))) for owner in _PATCHED_BY_TRITON]
    interpreter._patch_lang(_SEES_THE_LANGUAGE)
    patches = []
    for owner, before in originals:
        for name, value in list(vars(owner).items()):
            if name not in before:
                patches.append((owner, name, value))
                delattr(owner, name)
            elif value is not before[name]:
                patches.append((owner, name, value))
                setattr(owner, name, before[name])
    return patches


def _cuda_extras() -> list[Patch]:
    patches: list[Patch] = []
    for module in (cuda, cuda.libdevice):
        builtins = {name: value for name, value in vars(module).items() if tl.core.is_builtin(value)}
        patches += [(module, name, _with_semantic(value)) for name, value in builtins.items()]
    # The compiler maps the portable module to CUDA's.
    patches += [(libdevice, name, value) for _, name, value in patches if hasattr(libdevice, name)]
    # Launches never overlap here, so there is nothing to wait for.
    return [*patches, (cuda, "gdc_wait", _ignore), (cuda, "gdc_launch_dependents", _ignore)]


def _block_pointer_methods() -> list[Patch]:
    """In Triton 3.8 a block pointer is a class of its own, which the interpreter overlooks."""
    owner = getattr(tl.core, "_block_ptr", None)
    return [(owner, "advance", _with_semantic(owner.advance))] if owner else []


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def _refuse_assembly(*args: Any, **kwargs: Any) -> None:
    raise CannotEmulate("The kernel uses inline assembly, which only a GPU can run.")


def _as_method(jitted: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: jitted(*args, **kwargs)


@functools.cache
def _patches() -> list[Patch]:
    # Overflow checks have an effect only in debug builds, and cost more than the arithmetic itself.
    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    jitted_methods = {
        name: value for name, value in vars(tl.tensor).items() if isinstance(value, JITFunction)
    }
    return [
        *_tritons_patches(),
        *_cuda_extras(),
        *_block_pointer_methods(),
        *arithmetic.patches(),
        *hints.patches(),
        *reductions.patches(),
        *shortcuts.patches(),
        *[(tl.tensor, name, _as_method(value)) for name, value in jitted_methods.items()],
        *[(module, "range", rewriting.device_range) for module in (tl, tl.core)],
        *[(module, "inline_asm_elementwise", _refuse_assembly) for module in (tl, tl.core)],
        (tl.tensor, "__index__", lambda self: int(self.handle.data.item())),  # numpy 2.5 refuses int(array)
        (InterpreterBuilder, "create_extern_elementwise", call_external),
        (InterpreterBuilder, "create_assume", _ignore),  # a hint, which a GPU does not check
        (interpreter_builder, "options", options),
    ]


@functools.cache
def _replacements() -> dict[int, Any]:
    """Each function of the language, by identity, with what stands in for it."""
    return {
        id(vars(owner)[name]): value
        for owner, name, value in _patches()
        if isinstance(owner, types.ModuleType) and name in vars(owner)
    }


@contextmanager
def interpreted(deadline: float) -> Iterator[None]:
    """Jitted functions can be called within this. Their loops raise OutOfTime after `deadline`."""
    replacements = _replacements()
    prepared: dict[int, Callable[..., Any]] = {}

    def call(jitted: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(jitted) not in prepared:
            prepared[id(jitted)] = rewriting.as_python(jitted, replacements, deadline)
        return prepared[id(jitted)](*args, **kwargs)

    with applied([*_patches(), (JITFunction, "__call__", call)]), np.errstate(all="ignore"):
        yield
