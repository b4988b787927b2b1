"""Findings from what the compiler did. They rest on evidence alone, and fit any Triton kernel."""

from normlab.describe.evidence import AnalysisFailure
from normlab.describe.measurement import Measurement

from .finding import Finding, Kind, listed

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
SCALAR_WIDENED = Kind(
    "scalar-widened",
    cause="Inductor passes a Python float as fp64, where an eager launch passes fp32. It costs speed.",
    remedy="Narrow it where it is first used: tl.cast(eps, tl.float32).",
    severity="note",
)
ROUNDING = Kind(
    "rounding",
    cause="The two programs round or add in a different order.",
    remedy="None is needed. Compare against float64, not one result against the other.",
    severity="note",
)

Pair = tuple[Measurement, Measurement]  # a compiled measurement, and its eager twin


def dropped_kernels(compiled: Measurement, eager: Measurement) -> list[str]:
    """Removing a launch whose result nobody reads is no fault, so the result must have suffered."""
    missing = set(compiled.evidence.lowered) - set(compiled.evidence.launches)
    return [name for name in eager.evidence.launches if name in missing] if compiled.faulty else []


def _modes(pairs: list[Pair]) -> str:
    return listed(list(dict.fromkeys(compiled.case.mode for compiled, _ in pairs)))


def _swallowed(failure: AnalysisFailure) -> str:
    return f"torch's analysis of {failure.kernel} raised {failure.exception} at `{failure.source_line}`"


def _kernel_dropped(pairs: list[Pair]) -> list[Finding]:
    spoiled = [pair for pair in pairs if dropped_kernels(*pair)]
    if not spoiled:
        return []
    kernels = list(dict.fromkeys(name for pair in spoiled for name in dropped_kernels(*pair)))
    first = spoiled[0][0]
    summary = f"Eager launches {listed(kernels)}; the program generated in mode {_modes(spoiled)} does not."
    failure = next((each for each in first.evidence.analysis_failures if each.kernel in kernels), None)
    if failure:
        summary += f" Before that, {_swallowed(failure)}, and torch only logged it."
    return [
        Finding.of(KERNEL_DROPPED, summary, first.case, failure.location if failure else None, len(spoiled))
    ]


def _analysis_failed(pairs: list[Pair]) -> list[Finding]:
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
    summary = f"In mode {_modes(spoiled)}, {_swallowed(failure)}. torch logged it and went on."
    return [Finding.of(ANALYSIS_FAILED, summary, first.case, failure.location, len(spoiled))]


def _scalar_widened(pairs: list[Pair]) -> list[Finding]:
    found = [pair for pair in pairs if pair[0].evidence.widened]
    if not found:
        return []
    first = found[0][0]
    scalars = listed(
        [f"{name} of {kernel}" for kernel, names in first.evidence.widened.items() for name in names]
    )
    summary = (
        f"In mode {_modes(found)}, {scalars} arrives as fp64, and the arithmetic after it is done in fp64."
    )
    return [Finding.of(SCALAR_WIDENED, summary, first.case, count=len(found))]


def _rounding(pairs: list[Pair]) -> list[Finding]:
    found = [
        (compiled, eager, name)
        for compiled, eager in pairs
        for name in compiled.having("ok")
        if name in eager.having("ok") and compiled.tensors[name].checksum != eager.tensors[name].checksum
    ]
    if not found:
        return []
    compiled, eager, name = found[0]
    ratios = [f"{each.tensors[name].error_ratio:.3g}" for each in (eager, compiled)]
    summary = (
        f"With {compiled.case}, {name} differs from eager, and both are as near float64 as can be expected: "
        f"the error ratio is {ratios[0]} in eager and {ratios[1]} here."
    )
    return [Finding.of(ROUNDING, summary, compiled.case, count=len({each[0].case for each in found}))]


def compiler_findings(pairs: list[Pair]) -> list[Finding]:
    """For the pairs of one target."""
    return [
        found
        for detect in (_kernel_dropped, _analysis_failed, _scalar_widened, _rounding)
        for found in detect(pairs)
    ]
