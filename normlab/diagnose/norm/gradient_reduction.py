"""Changes only the rows, where y and dx are right and the sums over rows are not."""

import numpy as np

from normlab.core.cases import Case
from normlab.core.finding import Kind
from normlab.core.measurement import Measurement
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.trials import Trials

KIND = Kind(
    "gradient-reduction",
    cause="Rows are lost, or counted twice, when dw and db are summed.",
    remedy="Check the last, partial block of rows, the number of partial sums that are added up, and that "
    "every leading dimension is flattened.",
)


def probes(trials: Trials) -> list[Case]:
    shapes = [(1025, 32), (3, 5, trials.base.width)]
    return [trials.base.but(shape=shape) for shape in shapes] if trials.base.backward else []


def _times_counted(failure: Measurement, trials: Trials) -> np.ndarray | None:
    """With fewer rows than columns, each row's count can be solved for."""
    tensors, name = trials.arrays(failure.case), failure.faulty[-1]
    if not np.isfinite(tensors[name]).all():
        return None
    x_hat = (tensors["y_reference"] - tensors["bias"]) / tensors["weight"]
    terms = tensors["dy"] * (x_hat if name == "dw" else 1)
    counts = np.linalg.lstsq(terms.T, tensors[name])[0]
    left, error = (
        np.linalg.norm(tensors[name] - fit) for fit in (counts @ terms, tensors[f"{name}_reference"])
    )
    return counts if left < 0.1 * error else None


def explain(failure: Measurement, trials: Trials) -> Explanation | None:
    case = failure.case
    if (
        not failure.faulty
        or not set(failure.having("wrong")) == set(failure.faulty) <= {"dw", "db"}
        or not case.rows
    ):
        return None
    plain = trials.run(trials.base)
    if set(plain.faulty) & set(failure.faulty) and (counts := _times_counted(plain, trials)) is not None:
        shown = ", ".join(f"{round(count, 2) + 0:g}" for count in counts)
        return Explanation(f"y is right. The sum over {len(counts)} rows counts them {shown} times.")
    for rows in (case.rows, 64, trials.base.rows, 1):
        if case.input.file and rows > case.rows:
            continue
        if (rows, case.width) != case.shape and trials.cures(failure, shape=(rows, case.width)):
            return Explanation(f"y is right, and so are the sums at shape {rows}x{case.width}.")
    return None


DETECTOR = Detector(KIND, explain, probes)
