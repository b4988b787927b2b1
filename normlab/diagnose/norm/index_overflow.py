"""Changes only the number of rows, to find the boundary up to which the target is right."""

from normlab.core.cases import Case
from normlab.core.finding import Kind
from normlab.core.measurement import Comparison, Measurement
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.trials import Trials

KIND = Kind(
    "index-overflow",
    cause="An offset is too narrow for the tensor, or the grid is larger than the GPU allows.",
    remedy="Cast the row index to tl.int64 before multiplying, and put the rows on the grid's first axis.",
)
STEP = 4096  # row counts stay multiples of this, so that a lost tail is not taken for a boundary
GRID_LIMIT, OFFSET_LIMIT = 2**16, 2**31
HUGE_WIDTH = 4096
MISPLACED = 0.1  # of the RMS; a value from the wrong address is at least this far off


def probes(trials: Trials) -> list[Case]:
    if not trials.session.has_gpu:
        return []
    many_rows = trials.base.but(shape=(GRID_LIMIT + STEP, trials.base.width))
    huge = trials.base.but(dtype=trials.dtypes[0], shape=(OFFSET_LIMIT // HUGE_WIDTH + STEP, HUGE_WIDTH))
    return [many_rows, huge] if trials.huge else [many_rows]


def _only_loses_digits(tensor: Comparison) -> bool:
    """Such a failure can be rare enough to pass in fewer rows by chance."""
    if tensor.verdict != "wrong" or tensor.nan or tensor.inf or tensor.max_abs is None:
        return False
    return tensor.max_abs < MISPLACED * (tensor.true_rms or 0.0)


def explain(failure: Measurement, trials: Trials) -> Explanation | None:
    case = failure.case
    spoiled = [name for name in failure.faulty + failure.having("raised") if name in ("y", "dx")]
    if not spoiled or failure.tensors[spoiled[0]].detail.startswith(("ValueError", "AssertionError")):
        return None  # a limit that the target states itself is a refusal
    if all(_only_loses_digits(failure.tensors[name]) for name in spoiled):
        return None
    boundaries = {
        f"{OFFSET_LIMIT:,} elements": OFFSET_LIMIT // case.width,
        f"{GRID_LIMIT - 1:,} rows": GRID_LIMIT,
    }
    for boundary, rows in (*boundaries.items(), (f"{GRID_LIMIT // 2 - 1:,} rows", GRID_LIMIT // 2)):
        below = (rows - 1) // STEP * STEP
        if case.rows >= rows and below and trials.passes(case.but(shape=(below, case.width)), tuple(spoiled)):
            return Explanation(f"It is right at {below:,} rows, just short of {boundary}.")
    return None


DETECTOR = Detector(KIND, explain, probes)
