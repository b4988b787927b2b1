"""Changes what fresh memory holds. Every measurement does that, so only the shapes are added here."""

from normlab.core.cases import Case
from normlab.core.finding import Kind
from normlab.core.measurement import Measurement
from normlab.diagnose.trials import Trials

KIND = Kind(
    "unwritten-memory",
    cause="Part of an output, or of a buffer of partial sums, is never written.",
    remedy="Make the grid and the masks cover every element (round up with triton.cdiv), and zero any "
    "buffer that some programs may leave alone.",
)


def probes(trials: Trials) -> list[Case]:
    width = trials.base.width
    return [trials.base.but(shape=shape) for shape in ((1, width), (7, width), (37, width), (3, 5003))]


def explain(failure: Measurement, trials: Trials) -> str | None:
    if not failure.having("unwritten"):
        return None
    if not failure.case.rows and not any(trials.run(case).having("unwritten") for case in probes(trials)):
        return None  # only with no rows, which is an edge of its own
    return "The result changes with what fresh memory holds."
