"""Changes how one operand lies in memory, and keeps its values."""

from normlab.core.cases import Case
from normlab.core.finding import Kind
from normlab.core.measurement import Measurement
from normlab.diagnose.trials import Trials

KIND = Kind(
    "strides-ignored",
    cause="A tensor is taken for dense when it is not.",
    remedy="Pass that operand's strides to the kernel, or call .contiguous() on it first.",
    names_a_place=True,
)
LAYOUTS = ("x transposed", "x sliced", "x stepped", "weight stepped", "bias stepped")
GRADIENT_LAYOUTS = ("dy transposed", "dy sliced", "dy expanded")  # the last is what y.sum() sends back


def probes(trials: Trials) -> list[Case]:
    layouts = LAYOUTS + GRADIENT_LAYOUTS * trials.base.backward
    return [trials.base.but(layout=layout) for layout in layouts]


def explain(failure: Measurement, trials: Trials) -> str | None:
    layout = failure.case.input.layout
    if not layout or not failure.faulty or not trials.cures(failure, layout=None):
        return None
    return f"A dense copy of {layout.split()[0]} cures it."
