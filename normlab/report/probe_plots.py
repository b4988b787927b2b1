"""Figures for debugging one kernel: which probes failed, and which elements."""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator

from normlab.core.measurement import Measurement
from normlab.core.variety import Trial
from normlab.report.canvas import Picture, canvas, literal
from normlab.report.results import Results

PASSED, MIXED, FAILED = "#cfe6f4", "#fbd9a5", "#c14a00"
ROW_LENGTH = 125  # in characters
MOST_ROWS, MOST_COLUMNS = 48, 1024  # that a map shows one by one
NOT_FINITE = "#000000"


def _in_order(trial: Trial) -> float:
    return int(trial.value) if trial.value.isdigit() else math.inf


def trials(results: Results) -> Picture | None:
    """A line for each size, tensor or other thing that was varied, with a box for each value that it took."""
    boxes, labels, row = [], {}, 0
    for varied in dict.fromkeys(each.varied for each in results.trials):
        labels[row], left = literal(varied), 0
        for trial in sorted((each for each in results.trials if each.varied == varied), key=_in_order):
            text = textwrap.shorten(trial.value, ROW_LENGTH - 3, placeholder=" …")
            row, left = (row + 1, 0) if left + len(text) + 3 > ROW_LENGTH else (row, left)
            boxes.append((row, left, text, PASSED if not trial.failed else MIXED if trial.passed else FAILED))
            left += len(text) + 3
        row += 1
    if not boxes:
        return None
    note = (
        "Eager probes with a verdict. A size is counted only in probes that changed nothing but sizes, "
        "and a failure only against the sizes that were seen to matter. "
        "Where the example itself fails, only sizes and passes are shown. "
        "A fault that lies in no result, such as an input that is written over, does not show here."
    )
    with canvas("Which probes pass", results.environment, size=(12, 1.5 + 0.27 * row), note=note) as picture:
        axis = picture.axes[0, 0]
        for line, left, text, colour in boxes:
            axis.add_patch(Rectangle((left, line - 0.42), len(text) + 2.5, 0.84, color=colour, lw=0))
            style = {"color": "white", "fontweight": "bold"} if colour == FAILED else {"color": "black"}
            middle = left + len(text) / 2 + 1.25
            axis.text(
                middle, line, literal(text), ha="center", va="center", size=8.5, family="monospace", **style
            )
        axis.set(xlim=(0, ROW_LENGTH), ylim=(row - 0.5, -0.5), xticks=[], frame_on=False)
        axis.set_yticks(list(labels), list(labels.values()))
        axis.grid(False)
        keys = {"all passed": PASSED, "some failed": MIXED, "all failed": FAILED}
        handles = [Patch(color=colour, label=label) for label, colour in keys.items()]
        axis.legend(handles=handles, loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)
    return picture


def _as_rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1] if array.ndim else 1)


def _window(size: int, worst: int, most: int) -> slice:
    first = max(0, min(worst - most // 2, size - most))
    return slice(first, min(size, first + most))


def tile_edges(writers: np.ndarray) -> list[list[tuple[int, int]]]:
    """The sides, as (column, row) points, between elements that different programs store."""
    across = np.argwhere(writers[1:] != writers[:-1]).tolist()
    down = np.argwhere(writers[:, 1:] != writers[:, :-1]).tolist()
    return [[(x, y + 1), (x + 1, y + 1)] for y, x in across] + [[(x + 1, y), (x + 1, y + 1)] for y, x in down]


def absolute_errors(got: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Infinite for a NaN where the true value is a number."""
    with np.errstate(invalid="ignore"):
        is_equal = (got == true) | np.isnan(true)
        return np.nan_to_num(np.where(is_equal, 0, np.abs(got - true)), nan=np.inf, posinf=np.inf)


def element_errors(
    measurement: Measurement,
    name: str,
    got: np.ndarray,
    true: np.ndarray,
    writers: np.ndarray | None,
    environment: dict[str, Any],
) -> Picture:
    """Each element's error. Of a large tensor, it shows the part around the worst one."""
    errors = _as_rows(absolute_errors(got, true))
    worst = np.unravel_index(errors.argmax(), errors.shape)
    rows, columns = map(_window, errors.shape, map(int, worst), (MOST_ROWS, MOST_COLUMNS))
    shown = errors[rows, columns]
    largest = shown[np.isfinite(shown)].max(initial=0) or 1.0
    has_tiles = writers is not None and writers.shape == got.shape
    notes = [
        f"{measurement.case}. Darker is worse, and black is NaN or infinity.",
        f"This is the part of its {len(errors)} x {errors.shape[1]} elements around the worst one."
        * (shown.size < errors.size),
        "Blue lines part the elements that different programs store."
        if has_tiles
        else "No tiles are drawn, since no traced Triton launch stores this tensor.",
    ]
    size = (12, 2.6 + 0.07 * len(shown))
    with canvas(
        f"Where the errors of {name} lie", environment, size=size, note=" ".join(filter(None, notes))
    ) as picture:
        axis, corner = picture.axes[0, 0], (columns.start - 0.5, rows.start - 0.5)
        image = axis.imshow(
            np.maximum(shown, largest * 1e-4),
            norm=LogNorm(largest * 1e-4, largest),
            cmap=colormaps["Oranges"].with_extremes(bad=NOT_FINITE),
            aspect="auto",
            interpolation="nearest",
            extent=(corner[0], columns.stop - 0.5, rows.stop - 0.5, corner[1]),
        )
        if writers is not None and has_tiles and (edges := tile_edges(_as_rows(writers)[rows, columns])):
            axis.add_collection(LineCollection(list(np.add(edges, corner)), colors="#0072b2", linewidths=1.3))
        axis.set(xlabel="last dimension", ylabel="row")
        for ticks in (axis.xaxis, axis.yaxis):
            ticks.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axis.grid(False)
        picture.figure.colorbar(image, ax=axis, label="absolute error").ax.grid(False, which="both")
    return picture
