"""Changes how one operand lies in memory, and keeps its values."""

from normlab.describe.cases import Case
from normlab.describe.measurement import Measurement

from ..bench import Bench
from ..finding import Kind

KIND = Kind(
    "strides-ignored",
    cause="A tensor is taken for dense when it is not.",
    remedy="Pass that operand's strides to the kernel, or call .contiguous() on it first.",
    names_a_place=True,
)
LAYOUTS = ("x transposed", "x sliced", "x stepped", "weight stepped", "bias stepped")
GRADIENT_LAYOUTS = ("dy transposed", "dy sliced", "dy expanded")  # the last is what y.sum() sends back


def probes(bench: Bench) -> list[Case]:
    layouts = LAYOUTS + GRADIENT_LAYOUTS * bench.base.backward
    return [bench.base.but(layout=layout) for layout in layouts]


def explain(failure: Measurement, bench: Bench) -> str | None:
    layout = failure.case.input.layout
    if not layout or not failure.faulty or not bench.cures(failure, layout=None):
        return None
    return f"A dense copy of {layout.split()[0]} cures it."
