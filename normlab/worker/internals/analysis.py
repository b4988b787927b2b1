"""Watches torch's analysis of which tensors a kernel writes, and puts back that of older releases.

Older releases build the kernel with its scalars as constants, so `n.to(...)` raises. torch then falls
back on "every tensor argument is written". Up to 2.10 it looks for arguments that are a Tensor.
Inductor's are TensorBoxes, so it finds none, and removes the launch.
"""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
import triton.compiler.compiler
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor.ir import TensorBox
from triton.compiler.errors import CompilationError
from triton.runtime.jit import JITFunction

from normlab.core.evidence import AnalysisFailure
from normlab.core.privacy import public_path
from normlab.worker.internals.patching import replaced

NAME = next(
    name
    for name in ("identify_accessed_tensors", "identify_mutated_tensors")
    if hasattr(triton_kernel_wrap, name)
)
_TAKEN_FOR_TENSORS = {"old": (torch.Tensor,), "new": (torch.Tensor, TensorBox)}


@dataclass
class Analyses:
    lowered: list[str] = field(default_factory=list)  # the kernels that reached Inductor
    failures: dict[str, AnalysisFailure] = field(default_factory=dict)


def jit_function(kernel: Any) -> Any:
    """The JITFunction under any autotune and heuristics decorators."""
    while not isinstance(kernel, JITFunction):
        kernel = kernel.fn
    return kernel


def _owner_of(source: str, kernel: Any) -> Any:
    """The kernel, or the jitted helper within its reach, that has this source."""
    waiting, seen = [kernel], set()
    while waiting:
        function = waiting.pop()
        if function.src == source:
            return function
        seen.add(id(function))
        values = list(function.fn.__globals__.values())
        values += [inner for value in values if inspect.ismodule(value) for inner in vars(value).values()]
        waiting += {id(v): v for v in values if isinstance(v, JITFunction) and id(v) not in seen}.values()
    return None


def _describe(kernel: Any, error: BaseException, message: str) -> AnalysisFailure:
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    function, offset = kernel, 0
    for link in chain:  # the innermost place that is the target's own code wins
        if isinstance(link, CompilationError) and hasattr(link.node, "lineno"):
            owner = _owner_of(link.src, kernel)
            if owner is not None and not owner.fn.__module__.startswith("triton."):
                function, offset = owner, link.node.lineno - 1
    lines, first = inspect.getsourcelines(function.fn)
    index = offset + next(i for i, line in enumerate(lines) if line.lstrip().startswith("def "))
    root = chain[-1]
    return AnalysisFailure(
        kernel=kernel.fn.__name__,
        exception=getattr(root, "error_message", None) or f"{type(root).__name__}: {root}",
        location=f"{public_path(function.fn.__code__.co_filename)}:{first + index}",
        source_line=lines[index].strip(),
        log_line=message,
    )


def _with_fallback(result: Any, arguments: dict[str, Any], fallback: str) -> Any:
    written = [name for name, value in arguments.items() if isinstance(value, _TAKEN_FOR_TENSORS[fallback])]
    if isinstance(result, list):
        return written
    writes = result.read_writes.writes
    result.read_writes.writes = type(writes)(write for write in writes if write.name in written)
    return result


@contextmanager
def _scalars_as_constants() -> Iterator[None]:
    """Builds each kernel the old way first. Only a failure of that build has any effect."""
    generate, source = triton_kernel_wrap.generate_ttir, triton.compiler.compiler.ASTSource

    def generate_both_ways(kernel: Any, kwargs: dict[str, Any], *rest: Any) -> Any:
        symbolic = torch.SymInt | torch.SymFloat | torch.SymBool | sympy.Expr
        scalars = {name: value for name, value in kwargs.items() if isinstance(value, int | float)}
        scalars |= {name: 2 for name, value in kwargs.items() if isinstance(value, symbolic)}  # as torch does

        def old_source(function: Any, signature: dict[str, str], constants: dict[str, Any], _: Any) -> Any:
            own = {name: value for name, value in scalars.items() if name in signature}
            return source(function, signature | dict.fromkeys(own, "constexpr"), own | constants, {})

        with replaced(triton.compiler.compiler, "ASTSource", old_source):
            generate(kernel, dict(kwargs), *rest)
        return generate(kernel, kwargs, *rest)

    with replaced(triton_kernel_wrap, "generate_ttir", generate_both_ways):
        yield


def installed_fallback() -> str:
    """Asks the installed analysis about something that is no kernel, and sees what it falls back on."""
    logging.disable(logging.WARNING)
    try:
        result = getattr(triton_kernel_wrap, NAME)(None, {"out": TensorBox.__new__(TensorBox)}, {})
    finally:
        logging.disable(logging.NOTSET)
    return "new" if (result if isinstance(result, list) else result.read_writes.writes) else "old"


@contextmanager
def watching(fallback: str | None) -> Iterator[Analyses]:
    """`fallback` is "old", "new", or None for torch as installed. A sound analysis is left untouched."""
    seen = Analyses()
    original = getattr(triton_kernel_wrap, NAME)
    logger = logging.getLogger("torch._dynamo")

    def analyse(kernel: Any, kwargs: dict[str, Any], *rest: Any, **options: Any) -> Any:
        swallowed: list[logging.LogRecord] = []

        def intercept(record: logging.LogRecord) -> bool:
            if record.exc_info:
                swallowed.append(record)
            return not record.exc_info

        level = logger.level
        logger.setLevel(logging.WARNING)  # a target that silences torch's log must not hide the failure
        logger.addFilter(intercept)
        try:
            result = original(kernel, kwargs, *rest, **options)
        finally:
            logger.removeFilter(intercept)
            logger.setLevel(level)
        function = jit_function(kernel)
        if any(isinstance(value, TensorBox) for value in kwargs.values()):
            seen.lowered.append(function.fn.__name__)
        for record in swallowed:
            assert record.exc_info and record.exc_info[1]
            seen.failures[function.fn.__name__] = _describe(function, record.exc_info[1], record.getMessage())
        return _with_fallback(result, kwargs, fallback) if swallowed and fallback else result

    with replaced(triton_kernel_wrap, NAME, analyse), _scalars_as_constants() if fallback else nullcontext():
        yield seen
