"""A cause, in words, with the case that shows it."""

from dataclasses import dataclass, field

from normlab.core.cases import Case
from normlab.core.measurement import Measurement


@dataclass(frozen=True)
class Kind:
    name: str
    cause: str
    remedy: str
    severity: str = "fault"
    names_a_place: bool = False  # such as an operand or an edge, of which a target may fail at several


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: str
    summary: str  # what was seen
    cause: str
    remedy: str
    case: Case  # the smallest one found that shows it
    location: str | None = None
    cases_spoiled: int = 1
    script: str | None = field(default=None, repr=False)
    stage: str | None = None

    @classmethod
    def of(
        cls, kind: Kind, summary: str, case: Case, location: str | None = None, count: int = 1
    ) -> "Finding":
        return cls(kind.name, kind.severity, summary, kind.cause, kind.remedy, case, location, count)


def symptom(measurement: Measurement) -> str:
    """Such as "With 8x64 fp16 input (mean 100) in mode eager, dw is wrong (error ratio 92, ...)"."""
    names = measurement.faulty or measurement.having("raised")
    worst = max((measurement.tensors[name] for name in names), key=lambda figures: figures.excess)
    names = measurement.having(worst.verdict)
    if worst.verdict in ("raised", "crashed"):
        subject = f"{'forward' if 'y' in names else 'backward'} {worst.verdict}"
    else:
        subject = f"{listed(names)} {'is' if len(names) == 1 else 'are'} {worst.verdict}"
    return f"With {measurement.case}, {subject} ({worst.detail})."


def listed(words: tuple[str, ...] | list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
