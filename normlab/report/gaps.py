"""Says what a set of measurements leaves unjudged."""

from collections.abc import Iterable

from normlab.core.cases import NORMS
from normlab.core.finding import listed
from normlab.core.measurement import Measurement, Reason
from normlab.core.modes import MODES

CACHES_OFF = "Compile caches were off, so a stale cache on your machine would not show."
NEEDS_A_GPU = "A CPU cannot show streams, a GPU's index limits, or a race within one program."
NO_LAUNCH = "No Triton kernel was launched, so this says nothing of what runs on a GPU."


def _sentence(text: str) -> str:
    return text if text.endswith((".", "”")) else f"{text}."


def unjudged(measurements: Iterable[Measurement], requires_gradients: bool = False) -> list[str]:
    """A sentence for each requested mode, dtype or gradient that has no verdict."""
    excused = (Reason.NOT_COMPILED, Reason.IN_PARTS, *[Reason.NO_BACKWARD] * (not requires_gradients))
    groups: dict[tuple[str, str], list[Measurement]] = {}
    for measurement in measurements:
        rows = {name: measurement.tensors[name] for name in measurement.having("raised", "skipped")}
        names = [name for name, row in rows.items() if row.reason not in excused]
        if names:
            what = listed(names, 4) if measurement.ran else ""
            groups.setdefault((what, rows[names[0]].detail), []).append(measurement)
        elif measurement.case.op not in NORMS and all(row.is_zero for row in measurement.tensors.values()):
            groups.setdefault(("", "every true result is 0, so zeros would pass"), []).append(measurement)
    sentences = []
    for (what, why), group in groups.items():
        modes, dtypes = (listed(getattr(each.case, key) for each in group) for key in ("mode", "dtype"))
        subject = f"No verdict was reached on {what}" if what else "Nothing could be judged"
        sentences.append(_sentence(f"{subject} in mode {modes}, in {dtypes}: {why}"))
    return sentences


def of_cases(measurements: list[Measurement], has_gpu: bool, requires_gradients: bool = False) -> list[str]:
    gaps = unjudged(measurements, requires_gradients)
    if modes := listed(each.case.mode for each in measurements if each.because(Reason.NOT_COMPILED)):
        gaps.append(
            f"Nothing could be judged in mode {modes}. The target stays out of the compiler, and is right."
        )
    if not requires_gradients and any(each.because(Reason.NO_BACKWARD) for each in measurements):
        gaps.append("The target has no backward, so no gradient was judged.")
    if measurements and not any(each.case.backward for each in measurements):
        gaps.append("Gradients were not asked for.")
    if noisy := listed((name for each in measurements for name in each.because(Reason.IN_PARTS)), 3):
        gaps.append(
            f"In the whole model, rounding is too large to judge {noisy}. Its modules were judged instead."
        )
    gaps += [gap for each in measurements for gap in each.evidence.gaps]
    passed = [
        (name, row) for each in measurements for name, row in each.tensors.items() if row.verdict == "ok"
    ]
    if any(row.excused for _, row in passed):
        name, row = max(passed, key=lambda pair: pair[1].excused)
        gaps.append(
            f"{row.excused} of the {row.elements} elements of {name} were excused, since they have no "
            "certain value, as at a tie or where terms cancel."
        )
    if not any(MODES[each.case.mode].options is not None for each in measurements):
        gaps.append("No compiled mode was asked for.")
    elif any(each.evidence.graphs for each in measurements):
        gaps.append(CACHES_OFF)
    if not has_gpu:
        gaps.append(NEEDS_A_GPU if any(each.evidence.launches for each in measurements) else NO_LAUNCH)
    return list(dict.fromkeys(gaps))
