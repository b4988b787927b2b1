"""Explains why torch's analysis of a launch failed, or missed a write."""

import linecache
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from triton.compiler.errors import CompilationError

from normlab.core.evidence import ELSEWHERE, AnalysisFailure, Cause
from normlab.core.privacy import public_path, scrub
from normlab.hooks.kernel_ir import INLINE_ASM, Write, is_tensor, writes_of
from normlab.hooks.replay import SYMBOLIC
from normlab.subjects.kernels import failing_place, line_of


@dataclass
class KernelCall:
    """A kernel, with the arguments that torch's analysis was given."""

    kernel: Any
    arguments: dict[str, Any]
    descriptors: dict[str, Any]

    def named(self, *types: type) -> tuple[str, ...]:
        return tuple(name for name in self.kernel.arg_names if isinstance(self.arguments.get(name), types))

    def writes_with(self, variables: tuple[str, ...]) -> set[Write] | None:
        return writes_of(self.kernel, self.arguments, self.descriptors, variables)

    @cached_property
    def writes(self) -> set[Write] | None:
        """A scalar's known value is used where that builds, since it may turn a store off."""
        writes = self.writes_with(self.named(*SYMBOLIC))
        return self.writes_with(self.named(int, float, *SYMBOLIC)) if writes is None else writes

    @property
    def written(self) -> set[str]:
        if self.writes is None:
            return {name for name, value in self.arguments.items() if is_tensor(value)}
        without_pointers = Write(INLINE_ASM, ELSEWHERE)  # such as a fence, or a read of the clock
        return {write.argument for write in self.writes - {without_pointers}}


def source_line(function: Any, offset: int = 0) -> tuple[str, str]:
    """The file:line and the text of a line, counted from the function's `def`."""
    file, line = line_of(function, offset)
    return f"{public_path(file)}:{line}", linecache.getline(file, line).strip()


def describe(kernel: Any, error: BaseException, log_line: str) -> AnalysisFailure:
    root = error
    while root.__cause__:
        root = root.__cause__
    exception = getattr(root, "error_message", None) or f"{type(root).__name__}: {root}"
    place = source_line(*failing_place(kernel, error) or (kernel, 0))
    return AnalysisFailure(kernel.fn.__name__, scrub(exception), *place, log_line)


def cause_of_failure(call: KernelCall, error: BaseException, failure: AnalysisFailure) -> Cause:
    if left_out := tuple(name for name in call.kernel.arg_names if name not in call.arguments):
        return Cause("default", left_out)
    constexprs = {parameter.name for parameter in call.kernel.params if parameter.is_constexpr}
    if strings := tuple(name for name in call.named(str) if name not in constexprs):
        return Cause("string", strings)
    is_about_the_kernel = isinstance(error, CompilationError) or INLINE_ASM in failure.exception
    if call.writes is None or not is_about_the_kernel:
        return Cause("unknown")
    with_constants = call.writes_with(())  # as torch 2.10 builds it
    if with_constants is None:
        return Cause("scalar" if "AttributeError" in failure.exception else "constant")
    return Cause("asm" if any(write.operation == INLINE_ASM for write in with_constants) else "harmless")


def cause_of_miss(call: KernelCall, missed: set[str]) -> Cause:
    """For an analysis that raised nothing."""
    writes = {write for write in call.writes or () if write.argument in missed}
    sizes = call.named(*SYMBOLIC)
    if sizes and writes - (call.writes_with(()) or set()):
        deciding = tuple(name for name in sizes if writes & (call.writes_with((name,)) or set()))
        return Cause("symbolic", deciding or sizes)
    if ELSEWHERE in missed:
        return Cause("address")
    operations = tuple(sorted({write.operation for write in writes}))
    return Cause("operation", operations) if operations else Cause("unknown")
