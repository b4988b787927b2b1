"""The detectors of faults that show in eager mode, in the order in which they are asked."""

from normlab.diagnose.detector import Detector
from normlab.diagnose.general import (
    gradient_formula,
    input_overwritten,
    narrow_intermediate,
    out_of_bounds,
    shared_state,
    special_case,
    stream_ignored,
    strides_ignored,
    target_error,
    unrepeatable,
    unwritten_memory,
)
from normlab.diagnose.norm import (
    cancellation,
    degenerate_input,
    gradient_reduction,
    index_overflow,
    padding_in_variance,
)
from normlab.diagnose.norm import narrow_intermediate as narrow_statistics

# A failure goes to the first that explains it, so those with the sharpest experiments come first.
_ORDER = (
    (target_error.DETECTOR, ""),
    (out_of_bounds.DETECTOR, ""),
    (stream_ignored.DETECTOR, ""),
    (unrepeatable.DETECTOR, ""),
    (shared_state.DETECTOR, ""),
    (strides_ignored.DETECTOR, ""),
    (input_overwritten.DETECTOR, ""),
    (special_case.OF_USAGE, ""),
    (degenerate_input.OF_SMALL_WEIGHTS, "norm"),
    (index_overflow.DETECTOR, "norm"),
    (unwritten_memory.DETECTOR, ""),
    (padding_in_variance.DETECTOR, "norm"),
    (cancellation.DETECTOR, "norm"),
    (narrow_intermediate.DETECTOR, ""),
    (narrow_statistics.DETECTOR, "norm"),
    (gradient_reduction.DETECTOR, "norm"),
    (degenerate_input.DETECTOR, "norm"),
    (shared_state.OF_LASTING_STATE, ""),  # late, since importing anew is slow
    (gradient_formula.DETECTOR, ""),
    (special_case.OF_INPUT, ""),
)


def detectors_for(family: str) -> list[Detector]:
    """The general ones, with those of the family that an op's profile names."""
    return [detector for detector, needs in _ORDER if needs in ("", family)]
