"""Changes the dtype to fp32, and keeps the values."""

from normlab.core.cases import SIXTEEN_BITS, Recipe
from normlab.core.finding import Kind
from normlab.core.measurement import Measurement
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.trials import Trials

KIND = Kind(
    "narrow-intermediate",
    cause="Statistics, squares or sums are held in 16 bits.",
    remedy="Widen to fp32 on loading, keep statistics and partial sums in fp32, and round once, at the end.",
)
GROSS = 0.25  # of the true value. Rounding does not reach that on ordinary input, even in 16 bits


def is_inexact(failure: Measurement) -> bool:
    return bool(failure.having("wrong")) and all(failure.tensors[name].elements for name in failure.faulty)


def _is_gross(failure: Measurement) -> bool:
    tensors = [failure.tensors[name] for name in failure.faulty]
    return any(
        each.nan or (each.error_rms or 0) > GROSS * (each.true_rms or float("inf")) for each in tensors
    )


def explain(failure: Measurement, trials: Trials) -> Explanation | None:
    case = failure.case
    if case.dtype not in SIXTEEN_BITS or not is_inexact(failure):
        return None
    is_ordinary = case.input == Recipe() and case.width > 2
    if (is_ordinary and _is_gross(failure)) or not trials.cures(failure, dtype="fp32", rounded_to=case.dtype):
        return None
    return Explanation("The same values pass in fp32.")


DETECTOR = Detector(KIND, explain)
