"""Tells an exception that no input excuses from a refusal."""

from collections.abc import Iterator

from normlab.core.cases import SECOND_BACKWARD, Case
from normlab.core.finding import Kind
from normlab.core.measurement import Measurement, Reason, Role
from normlab.diagnose.conditions import Factor, deciding_factor, input_factors, usage_factors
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
    case = failure.case
    is_usual = case.shape == trials.base.shape and not case.input.layout
    is_usual &= case.usage.sequence != SECOND_BACKWARD
    return is_usual and any(
        failure.tensors[name].role == Role.GRADIENT for name in failure.because(Reason.LIMIT)
    )


def _factors(case: Case, base: Case) -> Iterator[Factor]:
    yield from usage_factors(case)
    if case.usage.sequence:
        yield Factor("sequence", case.usage.sequence, {"sequence": None})
    yield from input_factors(case, base)


def explain(failure: Measurement, trials: Trials) -> Explanation | None:
    raised = failure.having("raised")
    if not raised or failure.faulty or not (is_bug(failure) or _backward_breaks(failure, trials)):
        return None
    factor = deciding_factor(failure, _factors(failure.case, trials.base), trials)
    location = failure.tensors[raised[0]].location
    text = f"It needs {factor.condition}." if factor else ""
    return Explanation(text, factor.condition if factor else None, location, group=location or "")


DETECTOR = Detector(KIND, explain, shrinks=False)
