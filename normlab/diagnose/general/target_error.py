"""Tells an exception that no input excuses from a refusal."""

from itertools import chain

from normlab.core.finding import Kind
from normlab.core.measurement import Measurement, Reason, Role
from normlab.diagnose.conditions import deciding_factor, input_factors, usage_factors
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.trials import Trials

KIND = Kind(
    "target-error",
    cause="The target's own code fails, and not because it refuses this input.",
    remedy="Fix the line that is named. If the case is not meant to be supported, raise an error "
    "that says so.",
)


def is_bug(failure: Measurement) -> bool:
    return bool(failure.because(Reason.BUG))


def _backward_breaks(failure: Measurement, trials: Trials) -> bool:
    """Forward took this input, so backward has to. Other sizes and layouts may meet a limit of its own."""
    is_usual = failure.case.shape == trials.base.shape and not failure.case.input.layout
    return is_usual and any(
        failure.tensors[name].role == Role.GRADIENT for name in failure.because(Reason.LIMIT)
    )


def explain(failure: Measurement, trials: Trials) -> Explanation | None:
    raised = failure.having("raised")
    if not raised or failure.faulty or not (is_bug(failure) or _backward_breaks(failure, trials)):
        return None
    factor = deciding_factor(
        failure, chain(usage_factors(failure.case), input_factors(failure.case, trials.base)), trials
    )
    location = failure.tensors[raised[0]].location
    text = f"It needs {factor.condition}." if factor else ""
    return Explanation(text, factor.condition if factor else None, location, group=location or "")


DETECTOR = Detector(KIND, explain, shrinks=False)
