"""Changes the width to a power of two, where no lane lies past the row's end."""

import numpy as np

from normlab.core.cases import Case
from normlab.core.finding import Kind
from normlab.core.measurement import Measurement
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.trials import Trials

KIND = Kind(
    "padding-in-variance",
    cause="Lanes past the end of the row are counted in its statistics.",
    remedy="Zero those lanes again after taking off the mean, with tl.where, and divide by the width, not "
    "by the block size.",
)
BLOCKS = (64, 128, 1024, 4096)  # a kernel may pad to the next power of two, or to a fixed block


def probes(trials: Trials) -> list[Case]:
    return [trials.base.but(shape=(trials.base.rows, width), mean=1.0) for width in (37, 96)]


def _only_statistics_are_off(failure: Measurement, trials: Trials) -> bool:
    """Then each row of y is still a straight line in x, once weight and bias are taken out."""
    tensors = trials.arrays(failure.case)
    x, weight, bias, y, true = (tensors[name] for name in ("x", "weight", "bias", "y", "y_reference"))
    if not np.isfinite(y).all():
        return False
    lines = np.stack([x * weight, np.broadcast_to(weight, x.shape)], -1)
    fitted = lines @ np.linalg.pinv(lines) @ (y - bias)[..., None]
    return bool(np.linalg.norm(fitted[..., 0] + bias - y) < 0.2 * np.linalg.norm(y - true))


def _block_size(trials: Trials) -> int | None:
    """A width that is right while a ragged one just below it is not, on rows that are easy otherwise.

    Other faults also pass by luck at a power of two, but none of them spoils such rows.
    """
    if not any(trials.run(case).having("wrong") for case in probes(trials)):
        return None
    for block in BLOCKS:
        ragged = trials.run(trials.base.but(shape=(trials.base.rows, block * 5 // 8 - 3), mean=1.0))
        if not ragged.having("wrong") or not trials.cures(ragged, shape=(trials.base.rows, block)):
            continue
        if "y" in ragged.faulty:
            return block if _only_statistics_are_off(ragged, trials) else None
        return block if "dx" in ragged.faulty or trials.cures(ragged, mean=0.0, centred=True) else None
    return None


def explain(failure: Measurement, trials: Trials) -> Explanation | None:
    case = failure.case
    if not failure.having("wrong") or not (block := _block_size(trials)):
        return None
    width = max(block, 1 << (case.width - 1).bit_length())
    if case.input.file:  # captured rows can only be cut
        width = 1 << (case.width.bit_length() - 1)
    if not trials.cures(failure, shape=(case.rows, width)):
        return None
    return Explanation(f"It is gone at width {width}, where nothing is padded.")


DETECTOR = Detector(KIND, explain, probes)
