"""Notes on differences that are no fault. They need no experiment."""

from collections.abc import Callable

from normlab.core.finding import Finding, Kind, listed
from normlab.core.measurement import Comparison, Measurement, Reason
from normlab.engine.compiled import Pair
from normlab.report.dropped import analysis_failed, kernel_dropped, modes_of
from normlab.report.overwriting import weight_overwritten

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
FP8 = Kind(
    "fp8-accumulator",
    cause="Tensor cores add up fp8 products in an accumulator that has fewer bits than fp32.",
    remedy="For more precision, pass max_num_imprecise_acc to tl.dot, or add up partial results yourself.",
    severity="note",
)
OTHER_DTYPE = Kind(
    "other-dtype",
    cause="The target returns another dtype than its reference. Its values were judged all the same.",
    remedy="Cast the result, if the next layer expects the reference's dtype.",
    severity="note",
)
BIASED = Kind(
    "biased",
    cause="The result is truncated, or scaled by a rounded constant. Such errors add up in training.",
    remedy="Round to nearest, as .to(dtype) does, and keep constants in fp32.",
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


def _of_hardware(name: str) -> Callable[[Comparison], str]:
    return lambda tensor: (
        f"is as exact as {name} allows, and no more: its error ratio is {tensor.error_ratio or 0:.3g}"
    )


_NOTES: list[tuple[Kind, Callable[[Comparison], object], Callable[[Comparison], str]]] = [
    (TF32, lambda tensor: tensor.reason == Reason.TF32, _of_hardware("TF32")),
    (FP8, lambda tensor: tensor.reason == Reason.FP8, _of_hardware("an fp8 product")),
    (
        OTHER_DTYPE,
        lambda tensor: tensor.other_dtype,
        lambda tensor: "is in {}, and the reference's in {}".format(*tensor.other_dtype or ()),
    ),
    (
        BIASED,
        lambda tensor: tensor.bias and tensor.verdict == "ok" and not tensor.reason,
        lambda tensor: f"is within its limits, but nearly every error is {tensor.bias}",
    ),
]


def precision_notes(measurements: list[Measurement]) -> list[Finding]:
    findings = []
    for kind, applies, words in _NOTES:
        found = [
            (each, name) for each in measurements for name, tensor in each.tensors.items() if applies(tensor)
        ]
        for first, name in found[:1]:
            summary = f"With {first.case}, {name} {words(first.tensors[name])}."
            findings.append(
                Finding.of(kind, summary, first.case, count=len({each.case for each, _ in found}))
            )
    return findings
