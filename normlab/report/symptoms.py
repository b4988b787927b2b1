"""What one measurement shows, in words."""

from normlab.core.finding import listed
from normlab.core.measurement import Measurement, Role


def symptom(measurement: Measurement) -> str:
    """Such as "With 8x64 fp16 input (mean 100) in mode eager, dw is wrong (error ratio 92, ...)"."""
    names = measurement.faulty or measurement.having("raised")
    if not names:
        return f"With {measurement.case}:"
    worst = max((measurement.tensors[name] for name in names), key=lambda tensor: tensor.excess)
    names = measurement.having(worst.verdict)
    if worst.verdict in ("raised", "crashed"):
        subject = f"{'backward' if worst.role == Role.GRADIENT else 'forward'} {worst.verdict}"
    else:
        subject = f"{listed(names, 6)} {'is' if len(names) == 1 else 'are'} {worst.verdict}"
    return f"With {measurement.case}, {subject} ({worst.detail})."


def places(failure: Measurement) -> str:
    found = [(name, failure.tensors[name].places) for name in failure.faulty if failure.tensors[name].places]
    return f"The far-off elements of {found[0][0]} lie {found[0][1]}." if found else ""


def printed_by(measurement: Measurement) -> str:
    is_relevant = measurement.having("raised", "crashed") and measurement.case.mode == "eager"
    printed = " / ".join(measurement.evidence.printed.splitlines())[-400:]
    return f"It printed: “{printed}”" if printed and is_relevant else ""
