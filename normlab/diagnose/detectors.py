"""One unit for each kind of fault that shows in eager mode. A unit has:

KIND                     its name, cause and remedy
probes(trials)            the small cases that expose the kind
explain(failure, trials)  a controlled experiment on any failure: what it showed, or None if it is another kind
"""

from normlab.diagnose.general import input_overwritten, strides_ignored, unrepeatable, unwritten_memory
from normlab.diagnose.norm import (
    cancellation,
    degenerate_input,
    gradient_reduction,
    index_overflow,
    narrow_intermediate,
    padding_in_variance,
)

# A failure goes to the first unit that explains it, so those with the sharpest experiments come first.
DETECTORS = (
    unrepeatable,
    strides_ignored,
    index_overflow,
    unwritten_memory,
    input_overwritten,
    padding_in_variance,
    cancellation,
    narrow_intermediate,
    gradient_reduction,
    degenerate_input,
)
