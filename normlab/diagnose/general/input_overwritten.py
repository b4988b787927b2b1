"""Compares each operand before and after the call. Every measurement does that, so there are no probes."""

from normlab.core.finding import Kind, listed
from normlab.core.measurement import Measurement
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.trials import Trials

KIND = Kind(
    "input-overwritten",
    cause="The kernel uses one of its inputs as room for a result.",
    remedy="Write to a new tensor. A residual connection or a second backward still needs the old values. If "
    "it is meant, allow this kind.",
    names_a_place=True,
)


def observe(measurement: Measurement) -> Explanation | None:
    changed = measurement.evidence.overwritten
    return Explanation(f"The call changed {listed(changed)}.") if changed else None


def explain(failure: Measurement, trials: Trials) -> Explanation | None:
    """Only gradients can be spoiled by an operand that forward wrote over."""
    changed_operands = set(failure.evidence.overwritten) & {
        *trials.profile.trainable,
        *trials.profile.parameters,
    }
    if (
        failure.having("unwritten")
        or not changed_operands
        or not failure.faulty
        or not set(failure.faulty) <= set(failure.gradients)
    ):
        return None
    # A kernel that works in place on purpose can still have a wrong gradient for another reason.
    forward_only = trials.vary(failure, no_grad=True)
    return observe(failure) if forward_only.evidence.overwritten and not failure.case.reference else None


DETECTOR = Detector(KIND, explain, observe=observe)
