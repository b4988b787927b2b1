"""Findings about exceptions: the target's refusals, and errors of the compiler."""

from collections.abc import Callable

from normlab.core.finding import Finding, Kind
from normlab.core.measurement import Measurement, Reason
from normlab.engine.symptoms import Sign, Symptom
from normlab.report.symptoms import printed_by, symptom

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


def _by_place(measurements: list[Measurement], kind_of: Callable[[Measurement], Kind]) -> list[Finding]:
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


def refusals(measurements: list[Measurement], errors: set[str]) -> list[Finding]:
    """`errors` are the places of those that are faults, and have their own findings."""
    own = [
        each
        for each in measurements
        if not any(Symptom(Sign.ERROR, (place,)).left_in(each) for place in errors)
    ]
    return _by_place(own, lambda each: REFUSED if each.because(Reason.REFUSAL) else MET_A_LIMIT)


def compile_errors(measurements: list[Measurement]) -> list[Finding]:
    return _by_place(
        measurements,
        lambda each: REFUSED if each.because(Reason.REFUSAL) and each.first.location else COMPILE_ERROR,
    )
