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


def probes(bench: Bench) -> list[Case]:
    return [bench.base.but(shape=(bench.base.rows, width), mean=1.0) for width in (37, 96)]


def _width_without_padding(case: Case) -> tuple[int, int]:
    is_captured = case.input.file is not None  # then it can only be cut
    return case.rows, 1 << (case.width.bit_length() - 1 if is_captured else (case.width - 1).bit_length())


def _only_statistics_are_off(failure: Measurement, bench: Bench) -> bool:
    """Then each row of y is still a straight line in x, once weight and bias are taken out."""
    tensors = bench.lab.arrays(failure.case)
    x, weight, bias, y, true = (tensors[name] for name in ("x", "weight", "bias", "y", "y_reference"))
    if not np.isfinite(y).all():
        return False
    lines = np.stack([x * weight, np.broadcast_to(weight, x.shape)], -1)
    fitted = lines @ np.linalg.pinv(lines) @ (y - bias)[..., None]
    return bool(np.linalg.norm(fitted[..., 0] + bias - y) < 0.2 * np.linalg.norm(y - true))


def explain(failure: Measurement, bench: Bench) -> str | None:
    def is_padding(seen: Measurement) -> bool:
        return bool(seen.having("wrong")) and bench.cures(seen, shape=_width_without_padding(seen.case))

    # Other faults also pass by luck at a power of two, but none of them spoils these easy rows.
    easy = next((seen for case in probes(bench) if is_padding(seen := bench.run(case))), None)
    if easy is None or ("y" in easy.faulty and not _only_statistics_are_off(easy, bench)):
        return None
    if not {"y", "dx"} & set(easy.faulty) and not bench.cures(easy, mean=0.0, centred=True):
        return None
    if not is_padding(failure) and failure.case.width > 1:
        return None
    return f"It is gone at width {_width_without_padding(failure.case)[1]}, where nothing is padded."
