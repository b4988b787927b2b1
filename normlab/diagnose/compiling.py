"""Notes on differences that are no fault. They need no experiment."""

from normlab.core.finding import Finding, Kind, listed
from normlab.core.measurement import Measurement, Reason
from normlab.diagnose.dropped import Pair, analysis_failed, kernel_dropped, modes_of
from normlab.diagnose.overwriting import weight_overwritten

SCALAR_WIDENED = Kind(
    "scalar-widened",
    cause="Inductor passes a Python float as fp64, where an eager launch passes fp32. It costs speed.",
    remedy="Narrow it where it is first used: tl.cast(eps, tl.float32).",
    severity="note",
)
TF32 = Kind(
    "tf32",
    cause="A product of fp32 matrices runs on tensor cores, which keep 10 of each factor's 23 bits. That is "
    "tl.dot's default.",
    remedy='For full precision, pass input_precision="ieee" or "tf32x3" to tl.dot, or turn off '
    "torch's TF32.",
    severity="note",
)
ROUNDING = Kind(
    "rounding",
    cause="The two programs round or add in a different order.",
    remedy="None is needed. Compare against float64, not one result against the other.",
    severity="note",
)


def _scalar_widened(pairs: list[Pair]) -> list[Finding]:
    found = [pair for pair in pairs if pair[0].evidence.widened]
    if not found:
        return []
    first = found[0][0]
    scalars = listed(
        [f"{name} of {kernel}" for kernel, names in first.evidence.widened.items() for name in names]
    )
    summary = (
        f"In mode {modes_of(found)}, {scalars} arrives as fp64, and the arithmetic after it is done in fp64."
    )
    return [Finding.of(SCALAR_WIDENED, summary, first.case, count=len(found))]


def _rounding(pairs: list[Pair]) -> list[Finding]:
    found = [
        (compiled, eager, name)
        for compiled, eager in pairs
        for name in compiled.having("ok")
        if name in eager.having("ok")
        and compiled.tensors[name].error_ratio
        and eager.tensors[name].error_ratio
        if compiled.tensors[name].checksum != eager.tensors[name].checksum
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


def notes(pairs: list[Pair]) -> list[Finding]:
    return _scalar_widened(pairs) + _rounding(pairs)


def compiler_findings(pairs: list[Pair]) -> list[Finding]:
    """For the pairs of one target."""
    return kernel_dropped(pairs) + weight_overwritten(pairs) + analysis_failed(pairs) + notes(pairs)


def tf32_note(measurements: list[Measurement]) -> list[Finding]:
    found = [each for each in measurements if each.because(Reason.TF32)]
    if not found:
        return []
    names = found[0].because(Reason.TF32)
    ratio = found[0].tensors[names[0]].error_ratio or 0
    summary = (
        f"With {found[0].case}, {listed(names)} {'is' if len(names) == 1 else 'are'} as exact as "
        "TF32 allows, "
        f"and no more: the error ratio of {names[0]} is {ratio:.3g}."
    )
    return [Finding.of(TF32, summary, found[0].case, count=len(found))]
