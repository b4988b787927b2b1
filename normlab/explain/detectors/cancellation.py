"""Changes only the rows' mean, in fp32 and at a width that needs no padding."""

from normlab.describe.cases import Case
from normlab.describe.measurement import Measurement

from ..bench import Bench
from ..finding import Kind

KIND = Kind(
    "cancellation",
    cause="The variance is taken from the raw sum of squares, so a large mean cancels its digits.",
    remedy="Take off the mean first and then square, or use Welford's update.",
)
MEAN = 2000.0


def probes(bench: Bench) -> list[Case]:
    return [bench.base.but(mean=MEAN)] if bench.base.dtype == "fp32" else []


def explain(failure: Measurement, bench: Bench) -> str | None:
    for case in probes(bench):
        far = bench.run(case)
        if not failure.having("wrong") or not far.having("wrong") or not bench.passes(bench.base, far.faulty):
            return None
        near = bench.vary(far, mean=MEAN / 20)
        ratios = [max(seen.tensors[name].error_ratio or 0 for name in far.faulty) for seen in (near, far)]
        grows = any(far.tensors[name].excess > 4 * near.tensors[name].excess for name in far.faulty)
        if grows and bench.cures(failure, mean=0.0, centred=True):
            return (
                f"It is gone at mean 0. In fp32 the error ratio grows from {ratios[0]:.3g} at mean "
                f"{MEAN / 20:g} to {ratios[1]:.3g} at mean {MEAN:g}."
            )
    return None
