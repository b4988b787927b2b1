"""Findings about exceptions: the target's refusals, its bugs, and errors of the compiler."""

from collections.abc import Callable

from normlab.core.finding import Finding, Kind, symptom
from normlab.core.measurement import Measurement, Reason
from normlab.diagnose.general import target_error

REFUSED = Kind(
    "refused",
    cause="The target says that it does not support this input. Raising is safer than a wrong answer.",
    remedy="None is needed, unless you rely on it.",
    severity="note",
)
MET_A_LIMIT = Kind(
    "refused",
    cause="Something that the target calls can't take this input. Raising is safer than a wrong answer.",
    remedy="If you rely on this input, fix the line that is named. If not, refuse it with a "
    "message of your own.",
    severity="note",
)
COMPILE_ERROR = Kind(
    "compile-error",
    cause="The same call works in eager, and raises under torch.compile.",
    remedy="If you compile it, start from the line that is named, or wrap the call in "
    "torch.library.custom_op.",
    severity="note",
)


def printed_by(measurement: Measurement) -> str:
    is_relevant = measurement.having("raised", "crashed") and measurement.case.mode == "eager"
    printed = " / ".join(measurement.evidence.printed.splitlines())[-400:]
    return f"It printed: “{printed}”" if printed and is_relevant else ""


def eager_kind(measurement: Measurement) -> Kind:
    raised = measurement.tensors[measurement.having("raised")[0]]
    if raised.reason == Reason.BUG:
        return target_error.KIND
    return REFUSED if raised.reason == Reason.REFUSAL else MET_A_LIMIT


def compiled_kind(measurement: Measurement) -> Kind:
    return REFUSED if measurement.because(Reason.REFUSAL) and measurement.first.location else COMPILE_ERROR


def raised_findings(measurements: list[Measurement], kind_of: Callable[[Measurement], Kind]) -> list[Finding]:
    """One for each place that raised, or each message where there is no place."""
    groups: dict[str, list[Measurement]] = {}
    for measurement in measurements:
        if (raised := measurement.having("raised")) and not measurement.faulty:
            row = measurement.tensors[raised[0]]
            groups.setdefault(f"{row.location} {row.detail[: 20 if row.location else 40]}", []).append(
                measurement
            )
    return [
        Finding.of(
            kind_of(first),
            f"{symptom(first)} {printed_by(first)}".strip(),
            first.case,
            first.tensors[first.having("raised")[0]].location,
            1 + len(others),
        )
        for first, *others in groups.values()
    ]
