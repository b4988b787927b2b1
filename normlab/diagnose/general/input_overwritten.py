"""Compares each operand before and after the call. Every measurement does that, so there are no probes."""

from normlab.core.cases import Case
from normlab.core.finding import Kind, listed
from normlab.core.measurement import Measurement
from normlab.diagnose.trials import Trials

KIND = Kind(
    "input-overwritten",
    cause="The kernel uses one of its inputs as room for a result.",
    remedy="Write to a new tensor. A residual connection or a second backward still needs the old values.",
    names_a_place=True,
)


def probes(trials: Trials) -> list[Case]:
    return []


def explain(failure: Measurement, trials: Trials) -> str | None:
    changed = failure.evidence.overwritten
    # Gradients may be spoiled by an operand that forward wrote over. Anything else has a cause of its own.
    spoils_gradients = set(changed) != {"dy"} and "y" not in failure.faulty
    if not changed or (failure.faulty and not spoils_gradients):
        return None
    return f"The call changed {listed(changed)}."
