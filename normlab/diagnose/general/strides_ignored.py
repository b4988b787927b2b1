"""Changes how one operand lies in memory, and keeps its values."""

from normlab.core.cases import Case
from normlab.core.finding import Kind
from normlab.core.measurement import Measurement
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.trials import Trials

KIND = Kind(
    "strides-ignored",
    cause="A tensor is taken for dense when it is not.",
    remedy="Pass that operand's strides to the kernel, or call .contiguous() on it first. A "
    "dimension of size 1 "
    "may have any stride even then, and a view may start anywhere in its storage.",
    names_a_place=True,
)


def probes(trials: Trials) -> list[Case]:
    return [base.but(layout=layout) for base in trials.bases for layout in trials.profile.layouts]


def explain(failure: Measurement, trials: Trials) -> Explanation | None:
    layout = failure.case.input.layout
    if not layout or not failure.faulty or not trials.cures(failure, layout=None):
        return None
    return Explanation(f"A dense copy of {layout.rpartition(' ')[0]} cures it.")


DETECTOR = Detector(KIND, explain, probes)
