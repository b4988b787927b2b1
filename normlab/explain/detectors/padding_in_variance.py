"""Changes the width to a power of two, where no lane lies past the row's end."""

import numpy as np

from normlab.describe.cases import Case
from normlab.describe.measurement import Measurement

from ..bench import Bench
from ..finding import Kind

KIND = Kind(
    "padding-in-variance",
    cause="Lanes past the end of the row are counted in its statistics.",
    remedy="Zero those lanes again after taking off the mean, with tl.where, and divide by the width, not "
    "by the block size.",
)
BLOCKS = (64, 128, 1024, 4096)  # a kernel may pad to the next power of two, or to a fixed block


def probes(bench: Bench) -> list[Case]:
    return [bench.base.but(shape=(bench.base.rows, width), mean=1.0) for width in (37, 96)]


def _only_statistics_are_off(failure: Measurement, bench: Bench) -> bool:
    """Then each row of y is still a straight line in x, once weight and bias are taken out."""
    tensors = bench.lab.arrays(failure.case)
    x, weight, bias, y, true = (tensors[name] for name in ("x", "weight", "bias", "y", "y_reference"))
    if not np.isfinite(y).all():
        return False
    lines = np.stack([x * weight, np.broadcast_to(weight, x.shape)], -1)
    fitted = lines @ np.linalg.pinv(lines) @ (y - bias)[..., None]
    return bool(np.linalg.norm(fitted[..., 0] + bias - y) < 0.2 * np.linalg.norm(y - true))


def _block_size(bench: Bench) -> int | None:
    """A width that is right while a ragged one just below it is not, on rows that are easy otherwise.

    Other faults also pass by luck at a power of two, but none of them spoils such rows.
    """
    if not any(bench.run(case).having("wrong") for case in probes(bench)):
        return None
    for block in BLOCKS:
        ragged = bench.run(bench.base.but(shape=(bench.base.rows, block * 5 // 8 - 3), mean=1.0))
        if not ragged.having("wrong") or not bench.cures(ragged, shape=(bench.base.rows, block)):
            continue
        if "y" in ragged.faulty:
            return block if _only_statistics_are_off(ragged, bench) else None
        return block if "dx" in ragged.faulty or bench.cures(ragged, mean=0.0, centred=True) else None
    return None


def explain(failure: Measurement, bench: Bench) -> str | None:
    case = failure.case
    if not failure.having("wrong") or not (block := _block_size(bench)):
        return None
    width = max(block, 1 << (case.width - 1).bit_length())
    if case.input.file:  # captured rows can only be cut
        width = 1 << (case.width.bit_length() - 1)
    if not bench.cures(failure, shape=(case.rows, width)):
        return None
    return f"It is gone at width {width}, where nothing is padded."
