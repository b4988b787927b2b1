"""Figures of errors: by size, by place, and as the input gets harder."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from normlab.core.cases import Case, shape_text
from normlab.core.measurement import ABSOLUTE_OCTAVES, FAULTY, SPACING_OCTAVES, Comparison, Measurement
from normlab.core.modes import REPLAY_NOTE
from normlab.report import wording
from normlab.report.canvas import COLOURS, Picture, canvas, legend, line_style, literal, side_by_side
from normlab.report.display import cell_text
from normlab.report.records import CASE_KEYS, case_record
from normlab.report.results import Results

MOST_PANELS = 6
MOST_ROWS = 24
LOWEST_BAR = 0.05  # of a row. Under a pixel, a bar would show in some rows and vanish in others
_UNITS = {
    "absolute": (ABSOLUTE_OCTAVES, "absolute error"),
    "spacings": (SPACING_OCTAVES, "error, in spacings of the dtype"),
}
_SPACINGS_NOTE = (
    "Correct rounding stays left of the dashed line, at half a spacing. "
    "Values near zero have tiny spacings, so a sound result can have a long tail."
)


def label(case: Case) -> str:
    return literal(f"{wording.name(case.name)}, {wording.mode(case.mode)}")


def _distinct(values: list[str]) -> list[str]:
    return list(dict.fromkeys(values))


def _tensor_names(results: Results) -> list[str]:
    """Outputs first."""
    names = _distinct([name for each in results if each.ran for name in each.tensors])
    return names or [each.case.output for each in results][:1] or ["y"]


def _notes(measurements: list[Measurement]) -> str:
    shapes = _distinct([shape_text(measurement.case.shape) for measurement in measurements])
    notes = [f"The largest input is {shapes[0]}."] if len(shapes) == 1 else []
    notes += [REPLAY_NOTE] * any(measurement.case.mode == "replay" for measurement in measurements)
    notes += ["Fresh memory was filled with zeros."] * any(
        measurement.case.memory == "zeros" for measurement in measurements
    )
    absent = _distinct(
        [
            f"{wording.name(measurement.case.name)} in {measurement.case.dtype}"
            for measurement in measurements
            if not measurement.ran
        ]
    )
    notes += [f"Some cases gave no result: {', '.join(absent)}."] * bool(absent)
    return " ".join(notes)


def _row_labels(results: Results) -> dict[Case, str]:
    """Cases share a row only if they differ in dtype alone."""
    cases = [measurement.case for measurement in results]
    records = {case: case_record(case) for case in cases}
    peers: dict[str, list[Case]] = {}
    for case in cases:
        peers.setdefault(label(case), []).append(case)
    installed = wording.torch_release(results.environment)

    def row_label(case: Case) -> str:
        keys = (key for key in CASE_KEYS if key != "dtype")
        telling = [
            key
            for key in keys
            if any(records[peer][key] != records[case][key] for peer in peers[label(case)])
        ]
        name = f"{label(case)} by {installed}" if case.mode == "compiled" else label(case)
        return ", ".join([name, *(literal(f"{key} {cell_text(records[case][key])}") for key in telling)])

    return {case: row_label(case) for case in cases}


def _draw_histogram(axis: Axes, row: int, edges: np.ndarray, counts: np.ndarray, tensor: Comparison) -> None:
    """Rows run downwards, so the bars rise from the bottom of their row."""
    is_faulty = tensor.verdict in FAULTY
    colour, bottom = COLOURS[3 if is_faulty else 0], row + 0.42
    if counts.any():
        heights = np.where(counts > 0, np.maximum(0.84 * counts / counts.max(), LOWEST_BAR), 0)
        axis.stairs(bottom - heights, edges, baseline=bottom, fill=True, color=colour, lw=0)
    if is_faulty or not counts.any():
        word = "exact" if tensor.verdict == "ok" else tensor.verdict
        style: dict[str, Any] = {
            "fontweight": "bold" if is_faulty else "normal",
            "color": "black",
            "va": "center",
        }
        axis.text(0.02, row, word, transform=axis.get_yaxis_transform(), **style)


def histograms(
    results: Results, tensors: tuple[str, ...] | None = None, unit: str = "absolute", title: str = ""
) -> Picture:
    """A panel for each tensor and dtype, and in it a row for each case. `unit` is "absolute" or "spacings".

    By default it shows the first output, and up to two other tensors that are faulty.
    """
    faulty = [name for measurement in results for name in measurement.faulty]
    tensors = tuple(tensors or _distinct([_tensor_names(results)[0], *faulty])[:3])
    octaves, axis_label = _UNITS[unit]
    edges = 2.0 ** np.arange(octaves[0], octaves[1] + 1)
    dtypes = _distinct([measurement.case.dtype for measurement in results])
    labels = _row_labels(results)
    every_row = _distinct(list(labels.values()))
    faulty_rows = {labels[measurement.case] for measurement in results if measurement.faulty}
    kept = sorted(every_row, key=lambda row: row not in faulty_rows)[:MOST_ROWS]
    rows = [row for row in every_row if row in kept]
    notes = [
        "Each row is a histogram of the elements' errors, and further right is worse.",
        _SPACINGS_NOTE * (unit == "spacings"),
        "A thin line marks rare errors. Errors of 0, NaN and infinity are in no bin.",
        f"{len(every_row) - len(rows)} more rows are left out." * (rows != every_row),
        _notes(results.measurements),
    ]
    title = title or f"Error of {', '.join(tensors)} against float64"
    grid, size = (len(tensors), len(dtypes)), (12, 1.35 + len(tensors) * (0.45 + 0.27 * max(len(rows), 3)))
    note = " ".join(filter(None, notes))
    with canvas(title, results.environment, grid, size, note, sharex=True, sharey=True) as picture:
        common, filled = np.zeros((2, len(edges) - 1), dtype=bool)
        for measurement in (each for each in results if labels[each.case] in rows):
            for name in (name for name in tensors if name in measurement.tensors):
                tensor = measurement.tensors[name]
                counts = np.array(
                    getattr(tensor.distribution, unit) if tensor.distribution else [0] * len(filled)
                )
                common |= counts > 0.005 * counts.max()
                filled |= counts > 0
                axis = picture.axes[tensors.index(name), dtypes.index(measurement.case.dtype)]
                _draw_histogram(axis, rows.index(labels[measurement.case]), edges, counts, tensor)
        # The rare small errors may be cut off, but a rare large one may be the fault.
        left = min(edges[:-1][common], default=edges[0])
        right = max(edges[1:][filled], default=edges[-1])
        for (row, column), axis in np.ndenumerate(picture.axes):
            axis.set(xscale="log", xlim=(left, right * 3), ylim=(len(rows) - 0.5, -0.5))
            axis.set(title=literal(f"{tensors[row]}, {dtypes[column]}"), xlabel=axis_label)
            axis.set_yticks(range(len(rows)), [textwrap.shorten(each, 80) for each in rows])
            axis.grid(False, axis="y")
            axis.label_outer()
            if unit == "spacings":
                axis.axvline(0.5, color="black", linewidth=1, linestyle="--")
    return picture


def error_map(results: Results, tensor: str | None = None) -> Picture:
    """Where in a tensor the errors lie. A panel for each case, on one colour scale."""
    tensor = tensor or _tensor_names(results)[0]
    drawn = [
        (measurement, measurement.tensors[tensor].distribution)
        for measurement in results
        if tensor in measurement.tensors
    ]
    tiles = [(measurement.case, spread) for measurement, spread in drawn if spread is not None]
    columns = max(1, min(3, len(tiles)))
    grid = max(1, -(-len(tiles) // columns)), columns
    note = (
        "Each tile is a block of rows and channels. Rounding alone gives about 0.29. "
        f"{_notes(results.measurements)}"
    )
    size = (12, 1.3 + 2.5 * grid[0])
    with canvas(f"Where the errors of {tensor} lie", results.environment, grid, size, note) as picture:
        scale = LogNorm(0.1, max([10.0, *(np.nanmax(spread.tiles) for _, spread in tiles)]), clip=True)
        for axis in picture.axes.flat[len(tiles) :]:
            axis.set_visible(False)
        for axis, (case, spread) in zip(picture.axes.flat, tiles, strict=False):
            extent = (0, spread.width, spread.rows, 0)
            image = axis.imshow(spread.tiles, norm=scale, cmap="viridis", aspect="auto", extent=extent)
            axis.set(title=textwrap.fill(f"{label(case)}, {case.dtype}", 40), xlabel="channel", ylabel="row")
            axis.grid(False)
        if tiles:
            picture.figure.colorbar(image, ax=picture.axes, label="RMS error, in spacings of the dtype")
    return picture


def _input_label(case: Case, usual_width: int) -> str:
    text = case.input_text
    return literal(f"width {case.width}" if case.width != usual_width and text == "normal" else text)


def error_ratios(results: Results, tensors: tuple[str, ...] | None = None, title: str = "") -> Picture:
    """The error ratio for each input, beside the limit past which the verdict is wrong."""
    tensors = tuple(tensors or _tensor_names(results)[:MOST_PANELS])
    usual_width = results.measurements[0].case.width
    inputs = _distinct([_input_label(measurement.case, usual_width) for measurement in results])
    labels = _distinct([label(measurement.case) for measurement in results])
    dtypes = _distinct([measurement.case.dtype for measurement in results])
    points = pd.DataFrame(
        [
            (
                label(measurement.case),
                measurement.case.dtype,
                name,
                inputs.index(_input_label(measurement.case, usual_width)),
            )
            + (np.nan if comparison.nan or comparison.inf else comparison.error_ratio, comparison.limit_ratio)
            + (comparison.verdict,)
            for measurement in results
            for name, comparison in measurement.tensors.items()
            if name in tensors
        ],
        columns=["label", "dtype", "tensor", "place", "ratio", "limit", "verdict"],
    ).astype({"ratio": float, "limit": float})
    points["height"] = points["place"] + side_by_side(points["label"].map(labels.index), len(labels))
    note = (
        "1 is the best that the dtype allows. A result within the limit is still wrong if a few elements are "
        "far off. A missing mark was not run, or is not finite."
    )
    grid, size = (len(dtypes), len(tensors)), (12, 1.4 + len(dtypes) * (0.7 + 0.3 * len(inputs)))
    title = title or "Error ratio as the input gets harder"
    note = f"{note} {_notes(results.measurements)}".strip()
    with canvas(title, results.environment, grid, size, note, sharex="row", sharey=True) as picture:
        for (dtype, tensor), panel in points.groupby(["dtype", "tensor"]):
            axis = picture.axes[dtypes.index(dtype), tensors.index(tensor)]
            limits = panel.groupby("place")["limit"].min()
            axis.barh(
                limits.index, limits, color="#dddddd", height=0.85, linewidth=0, label="within the limit"
            )
            for name, series in panel.groupby("label", sort=False):
                style = line_style(labels.index(name)) | {"linestyle": "none", "markersize": 5}
                axis.plot(series["ratio"], series["height"], label=name, **style)
            if len(wrong := panel[panel["verdict"] == "wrong"]):
                axis.plot(
                    wrong["ratio"], wrong["height"], "ko", ms=11, fillstyle="none", label="judged wrong"
                )
            axis.set_title(literal(f"{tensor}, {dtype}"))
        for dtype, row in zip(dtypes, picture.axes, strict=True):
            ratios, limits = points.loc[points["dtype"] == dtype, ["ratio", "limit"]].max()
            top = np.nanmax([12, ratios, min(limits, 1e6)]) * 1.5
            powers = np.arange(0, np.log10(top), max(1, round(np.log10(top) / 3)))
            for axis in row:
                axis.set(xscale="log", xlim=(0.7, top), ylim=(len(inputs) - 0.5, -0.5))
                axis.xaxis.set(major_locator=FixedLocator(list(10.0**powers)), minor_locator=NullLocator())
                axis.xaxis.set_major_formatter(FuncFormatter(lambda value, _: cell_text(float(value))))
                axis.set_yticks(range(len(inputs)), inputs)
                axis.grid(False, axis="y")
        for axis in picture.axes[-1]:
            axis.set_xlabel("error ratio")
        legend(picture)
    return picture
