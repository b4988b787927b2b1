"""Changes only the other calls that are made around the one that is judged."""

from normlab.core.cases import OVERLAPPING, UPDATED, Case
from normlab.core.finding import Kind
from normlab.core.measurement import Measurement
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.trials import Trials

KIND = Kind(
    "shared-state",
    cause="Calls disturb each other, through a reused buffer, tensors saved outside ctx, or a cached copy of "
    "an input.",
    remedy="Allocate outputs in each call, keep what backward needs in ctx.save_for_backward, and read the "
    "parameters afresh every time.",
)
_SEQUENCES = {
    OVERLAPPING: "Three forwards run on different values, as in a model of three layers, and then their "
    "backwards. The middle call is wrong, though it is right alone.",
    UPDATED: "A call is made, its tensors are updated in place, as by an optimiser, and it is made "
    "again. The "
    "second call is wrong, though it is right on new tensors.",
}


def probes(trials: Trials) -> list[Case]:
    cases = [base.but(sequence=sequence) for base in trials.bases for sequence in _SEQUENCES]
    # Caches are often for inference only.
    return cases + [case.but(no_grad=True) for case in cases if case.backward]


def explain(failure: Measurement, trials: Trials) -> Explanation | None:
    sequence = failure.case.usage.sequence
    if sequence not in _SEQUENCES or not failure.faulty or not trials.cures(failure, sequence=None):
        return None
    return Explanation(_SEQUENCES[sequence], sequence, group=sequence)


DETECTOR = Detector(KIND, explain, probes)
