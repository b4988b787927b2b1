"""Changes nothing: calls again, or calls a freshly imported target."""

from normlab.core.cases import Case
from normlab.core.finding import Kind
from normlab.core.measurement import Measurement
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.trials import Trials

KIND = Kind(
    "unrepeatable",
    cause="A race, residue from autotuning, or a cache that outlives its input.",
    remedy="Zero accumulators before every launch (reset_to_zero under autotune), give each output one "
    "writer, and cache nothing that depends on a tensor's values.",
)


def probes(trials: Trials) -> list[Case]:
    again = trials.base.but(repeat=True, autotune=True)
    # Other values at a known shape find a stale cache. A new shape makes an autotuner tune again.
    return [
        again,
        again.but(seed=again.seed + 1),
        *(case.but(repeat=True, autotune=True) for case in trials.profile.ragged[:1]),
    ]


def explain(failure: Measurement, trials: Trials) -> Explanation | None:
    if not failure.having("wrong") or failure.having("unwritten"):
        return None
    # With a strided operand, a stray read of memory that the target does not own would vary too.
    if not failure.case.input.layout and any(tensor.unrepeatable for tensor in failure.tensors.values()):
        return Explanation("The same call, made again, differs by more than rounding.")
    # Importing anew is slow, and state would spoil plain input as well as any other.
    plain = [run for run in map(trials.run, probes(trials)) if run.having("wrong")]
    if any(tensor.unrepeatable for run in plain for tensor in run.tensors.values()):
        return Explanation("A plain call, made again, differs by more than rounding.")
    if plain and trials.cures(plain[0], fresh=True):
        return Explanation(
            "A freshly imported target gets plain input right, and one that has been called before does not."
        )
    return None


DETECTOR = Detector(KIND, explain, probes, shrinks=False)  # state is spoiled by whatever ran before
