"""Changes what fresh memory holds. Every measurement does that, so there are no probes."""

from normlab.core.finding import Kind
from normlab.core.measurement import Measurement
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.trials import Trials

KIND = Kind(
    "unwritten-memory",
    cause="Part of an output, or of a buffer of partial sums, is never written.",
    remedy="Make the grid and the masks cover every element (round up with triton.cdiv), and zero any "
    "buffer that some programs may leave alone.",
)


def explain(failure: Measurement, trials: Trials) -> Explanation | None:
    if not failure.having("unwritten"):
        return None
    if not failure.case.elements and trials.profile.detectors:
        return None  # having no rows is an edge with a detector of its own
    return Explanation("The result changes with what fresh memory holds.")


DETECTOR = Detector(KIND, explain)
