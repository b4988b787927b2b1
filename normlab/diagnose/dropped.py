"""Findings about launches that the compiler lost, or could lose. They rest on its evidence alone."""

from normlab.core.evidence import AnalysisFailure
from normlab.core.finding import Finding, Kind, listed
from normlab.core.measurement import Measurement

_KERNEL_REMEDY = (
    "In the kernel, treat a scalar argument as a plain number: write tl.cast(n, tl.float32), not "
    "n.to(tl.float32). If the kernel is not yours, upgrade its package, or wrap the call in "
    "torch.library.custom_op or torch.compiler.disable."
)
KERNEL_DROPPED = Kind(
    "kernel-dropped",
    cause="Inductor took the launch to write nothing and removed it, so the caller gets an unwritten buffer.",
    remedy=f"{_KERNEL_REMEDY} torch 2.11 and later keep the launch.",
)
ANALYSIS_FAILED = Kind(
    "analysis-failed",
    cause="torch could not work out which tensors the kernel writes. torch 2.10 and older then drop the "
    "launch.",
    remedy=_KERNEL_REMEDY,
)

Pair = tuple[Measurement, Measurement]  # a compiled measurement, and its eager twin


def dropped_kernels(compiled: Measurement, eager: Measurement) -> list[str]:
    """Removing a launch whose result nobody reads is no fault, so the result must have suffered."""
    missing = set(compiled.evidence.lowered) - set(compiled.evidence.launches)
    return [name for name in eager.evidence.launches if name in missing] if compiled.faulty else []


def modes_of(pairs: list[Pair]) -> str:
    return listed(list(dict.fromkeys(compiled.case.mode for compiled, _ in pairs)))


def _swallowed(failure: AnalysisFailure) -> str:
    return f"torch's analysis of {failure.kernel} raised {failure.exception} at `{failure.source_line}`"


def kernel_dropped(pairs: list[Pair]) -> list[Finding]:
    spoiled = [pair for pair in pairs if dropped_kernels(*pair)]
    if not spoiled:
        return []
    kernels = list(dict.fromkeys(name for pair in spoiled for name in dropped_kernels(*pair)))
    first = spoiled[0][0]
    summary = f"Eager launches {listed(kernels)}; the program generated in mode {modes_of(spoiled)} does not."
    failure = next((each for each in first.evidence.analysis_failures if each.kernel in kernels), None)
    if failure:
        summary += f" Before that, {_swallowed(failure)}, and torch only logged it."
    return [
        Finding.of(KERNEL_DROPPED, summary, first.case, failure.location if failure else None, len(spoiled))
    ]


def analysis_failed(pairs: list[Pair]) -> list[Finding]:
    """Where the kernel was dropped as well, that finding tells this part of the story too."""
    told = {name for pair in pairs for name in dropped_kernels(*pair)}
    found = [
        (pair, each)
        for pair in pairs
        for each in pair[0].evidence.analysis_failures
        if each.kernel not in told
    ]
    if not found:
        return []
    (first, _), failure = found[0]
    spoiled = list({pair[0].case: pair for pair, _ in found}.values())
    summary = f"In mode {modes_of(spoiled)}, {_swallowed(failure)}. torch logged it and went on."
    return [Finding.of(ANALYSIS_FAILED, summary, first.case, failure.location, len(spoiled))]
