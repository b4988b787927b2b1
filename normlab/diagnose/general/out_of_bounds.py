"""Interprets each launch, and follows every address back to the tensor that it came from."""

from normlab.core.cases import Case
from normlab.core.finding import Kind
from normlab.core.measurement import Measurement
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.trials import Trials

KIND = Kind(
    "out-of-bounds",
    cause="A load or store leaves its tensor's storage. What happens then depends on what lies beside it: "
    "nothing, a wrong result elsewhere, or an illegal access.",
    remedy="Give that access a mask that covers the end of the row and the last row.",
)
MOST_CHECKED_ELEMENTS = 2**22


def probes(trials: Trials) -> list[Case]:
    return [case.but(bounds_checked=True) for base in trials.bases for case in trials.profile_of(base).ragged]


def observe(measurement: Measurement) -> Explanation | None:
    if not measurement.evidence.strays:
        return None
    first, *others = measurement.evidence.strays
    text = f"In {first.kernel}, the {first.access} at `{first.source_line}` leaves its tensor."
    text += "".join(f" So does the {other.access} at {other.location}." for other in others[:3])
    return Explanation(text, location=first.location, group=first.location)


def _stores_outside(measurement: Measurement) -> bool:
    return any(stray.access == "store" for stray in measurement.evidence.strays)


def has_stray_store(trials: Trials) -> bool:
    return any(_stores_outside(trials.run(case)) for case in probes(trials))


def without_stray_stores(measurement: Measurement, trials: Trials) -> Measurement:
    """On a GPU a stray store can change an input. Where one may have, this is the run with it masked off."""
    changed = set(measurement.evidence.overwritten)
    if not changed or any(changed <= set(trials.run(case).evidence.overwritten) for case in probes(trials)):
        return measurement
    checked = trials.vary(measurement, bounds_checked=True)
    return checked if _stores_outside(checked) else measurement


def explain(failure: Measurement, trials: Trials) -> Explanation | None:
    if not failure.faulty or failure.case.elements > MOST_CHECKED_ELEMENTS:
        return None
    # The check is slow, so it needs some sign that it will find something.
    is_likely = failure.having("crashed") or any(trials.run(case).evidence.strays for case in probes(trials))
    is_likely = is_likely or any(failure.tensors[name].nan for name in failure.having("wrong"))
    checked = trials.vary(failure, bounds_checked=True) if is_likely else failure
    explanation = observe(checked)
    return explanation and Explanation("", group=explanation.group, refine=lambda: (explanation, checked))


DETECTOR = Detector(KIND, explain, probes, observe, shrinks=False)
