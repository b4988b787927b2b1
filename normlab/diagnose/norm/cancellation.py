"""Changes only the rows' mean, in fp32 and at a width that needs no padding."""

from normlab.core.cases import Case
from normlab.core.finding import Kind
from normlab.core.measurement import Measurement
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.trials import Trials

KIND = Kind(
    "cancellation",
    cause="The variance is taken from the raw sum of squares, so a large mean cancels its digits.",
    remedy="Take off the mean first and then square, or use Welford's update.",
)
MEAN = 2000.0


def probes(trials: Trials) -> list[Case]:
    return [trials.base.but(mean=MEAN)] if trials.base.dtype == "fp32" else []


def explain(failure: Measurement, trials: Trials) -> Explanation | None:
    for case in probes(trials):
        far = trials.run(case)
        if (
            not failure.having("wrong")
            or not far.having("wrong")
            or not trials.passes(trials.base, far.faulty)
        ):
            return None
        near = trials.vary(far, mean=MEAN / 20)
        ratios = [max(run.tensors[name].error_ratio or 0 for name in far.faulty) for run in (near, far)]
        grows = any(far.tensors[name].excess > 4 * near.tensors[name].excess for name in far.faulty)
        if grows and trials.cures(failure, mean=0.0, centred=True):
            return Explanation(
                f"It is gone at mean 0. In fp32 the error ratio grows from {ratios[0]:.3g} at mean "
                f"{MEAN / 20:g} to {ratios[1]:.3g} at mean {MEAN:g}."
            )
    return None


DETECTOR = Detector(KIND, explain, probes)
