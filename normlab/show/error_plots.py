"""Figures of errors: by size, by place, and as the input gets harder."""

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.colors import LogNorm
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from normlab.core.cases import Case, shape_text
from normlab.core.measurement import ABSOLUTE_OCTAVES, SPACING_OCTAVES, Measurement
from normlab.core.modes import REPLAY_NOTE
from normlab.show.canvas import Picture, canvas, legend, line_style, literal
from normlab.show.display import cell_text
from normlab.show.results import Results

MOST_PANELS = 6
_UNITS = {
    "absolute": (ABSOLUTE_OCTAVES, "absolute error"),
    "spacings": (SPACING_OCTAVES, "error, in spacings of the dtype"),
}


def label(case: Case) -> str:
    return literal(f"{case.name}, {case.mode}")


def _distinct(values: list[str]) -> list[str]:
    return list(dict.fromkeys(values))


def _tensor_names(results: Results) -> list[str]:
    """Outputs first."""
    names = _distinct([name for each in results if each.ran for name in each.tensors])
    return names or [each.case.output for each in results][:1] or ["y"]


def _notes(measurements: list[Measurement]) -> str:
    shapes = _distinct([shape_text(measurement.case.shape) for measurement in measurements])
    notes = [f"Shape {shapes[0]}."] if len(shapes) == 1 else []
    notes += [REPLAY_NOTE] * any(measurement.case.mode == "replay" for measurement in measurements)
    notes += ["Fresh memory was filled with zeros."] * any(
        measurement.case.memory == "zeros" for measurement in measurements
    )
    absent = _distinct(
        [
            f"{measurement.case.name} in {measurement.case.dtype}"
            for measurement in measurements
            if not measurement.ran
        ]
    )
    notes += [f"Some cases gave no result: {', '.join(absent)}."] * bool(absent)
    return " ".join(notes)


def histograms(
    results: Results, tensors: tuple[str, ...] | None = None, unit: str = "absolute", title: str = ""
) -> Picture:
    """A panel for each tensor and dtype, all on the same bins. `unit` is "absolute" or "spacings"."""
    tensors = tuple(tensors or _tensor_names(results)[:1])
    octaves, axis_label = _UNITS[unit]
    edges = 2.0 ** np.arange(octaves[0], octaves[1] + 1)
    dtypes = _distinct([measurement.case.dtype for measurement in results])
    labels = _distinct([label(measurement.case) for measurement in results])
    note = (
        "Curves that agree overlap. Errors of 0, NaN and infinity are in no bin. "
        f"{_notes(results.measurements)}"
    )
    if unit == "spacings":
        note = f"Correct rounding stays left of the grey line, at half a spacing. {note}"
    title = title or f"Error of {', '.join(tensors)} against float64"
    grid, size = (len(tensors), len(dtypes)), (12, 1.7 + 2.2 * len(tensors))
    with canvas(title, results.environment, grid, size, note, sharex=True, sharey=True) as picture:
        used = np.zeros(len(edges) - 1, dtype=bool)
        for measurement in results:
            for name, comparison in measurement.tensors.items():
                if name not in tensors or comparison.distribution is None:
                    continue
                shares = 100 * np.array(getattr(comparison.distribution, unit)) / comparison.elements
                used |= shares > 0.05
                index = labels.index(label(measurement.case))
                sns.histplot(
                    x=np.sqrt(edges[:-1] * edges[1:]),
                    weights=shares,
                    bins=edges.tolist(),
                    element="step",
                    fill=comparison.verdict == "unwritten",
                    alpha=0.35 if comparison.verdict == "unwritten" else 1,
                    label=labels[index] + " (unwritten)" * (comparison.verdict == "unwritten"),
                    linewidth=max(1.2, 3.4 - 0.45 * index),  # thinner on top, so that equal curves all show
                    ax=picture.axes[tensors.index(name), dtypes.index(measurement.case.dtype)],
                    **line_style(index, marker=False),
                )
        span = np.flatnonzero(used) if used.any() else np.array([0, len(used) - 1])
        for (row, column), axis in np.ndenumerate(picture.axes):
            axis.set(xscale="log", xlim=(edges[max(span[0], 1)], edges[span[-1] + 1] * 3))
            axis.set(
                title=literal(f"{tensors[row]}, {dtypes[column]}"), xlabel=axis_label, ylabel="% of elements"
            )
            axis.label_outer()
            if not axis.has_data():
                axis.text(0.5, 0.5, "no result", transform=axis.transAxes, ha="center", fontsize=13)
            if unit == "spacings":
                axis.axvline(0.5, color="grey", linewidth=1)
        legend(picture)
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
            axis.set(title=f"{label(case)}, {case.dtype}", xlabel="channel", ylabel="row")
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
    shares = (points["label"].map(labels.index) + 0.5) / len(labels)
    points["height"] = points["place"] + 0.6 * (shares - 0.5)
    note = (
        "1 is the best that the dtype allows. A result within the limit is still wrong if a few elements are "
        "far off. A missing mark was not run, or is not finite."
    )
    grid, size = (len(dtypes), len(tensors)), (12, 1.4 + len(dtypes) * (0.7 + 0.24 * len(inputs)))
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
