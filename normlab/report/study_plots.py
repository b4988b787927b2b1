"""Figures for the studies that are not about single errors: training, speed and depth."""

import itertools

import numpy as np
import pandas as pd

from normlab.core.modes import REPLAY_NOTE
from normlab.report import wording
from normlab.report.canvas import COLOURS, Picture, canvas, legend, line_style, literal, side_by_side
from normlab.report.speed_sentences import leads

_USUAL_IMPLEMENTATIONS = ("triton", "torch", "inductor", "liger", "cudnn", "two-launch")


def loss_curves(losses: pd.DataFrame) -> Picture:
    note = "Linear, LayerNorm, linear, trained with SGD on one batch. Fresh memory held zeros."
    note += f" {REPLAY_NOTE}" * bool((losses["mode"] == "replay").any())
    # Curves that agree would hide each other, so each has a panel.
    curves = losses.groupby(["target", "mode", "remedy"], sort=False)
    columns = min(4, len(curves))
    grid = -(-len(curves) // columns), columns
    title, size = "Training loss of a small model", (11, 1 + 2.6 * grid[0])
    with canvas(title, losses.attrs["environment"], grid, size, note, sharex=True, sharey=True) as picture:
        for axis in picture.axes.flat[len(curves) :]:
            axis.set_visible(False)
        for axis, ((target, mode, remedy), curve) in zip(picture.axes.flat, curves, strict=False):
            axis.plot(curve["step"], curve["loss"], color=COLOURS[0], marker=".")
            heading = "\n".join(filter(None, [wording.name(target), wording.mode(mode), remedy]))
            axis.set(title=literal(heading), xlabel="step", yscale="log")
            weight = f"mean weight at the end: {curve['mean_weight'].iloc[-1]:.2f}"
            axis.text(0.97, 0.97, weight, transform=axis.transAxes, ha="right", va="top", fontsize=9)
        picture.axes[0, 0].set_ylabel("mean squared error")
    return picture


def _style_numbers(names: list[str]) -> dict[str, int]:
    """A usual implementation looks the same in every figure, whichever others are there."""
    usual = {name: number for number, name in enumerate(_USUAL_IMPLEMENTATIONS) if name in names}
    free = (number for number in itertools.count() if number not in usual.values())
    return {name: usual[name] if name in usual else next(free) for name in names}


def share_of_ceiling(times: pd.DataFrame) -> Picture:
    widths, dtypes = sorted(times["width"].unique()), list(times["dtype"].unique())
    names = list(times["implementation"].unique())
    styles = _style_numbers(names)
    note = (
        "1.0 is the speed of an elementwise op that moves the same bytes. Medians of CUDA-graph replays over "
        f"about {times['elements'].max():,} elements. "
        "A gap is a result that was wrong or could not run."
    )
    title = f"Speed of {times.attrs.get('op', 'a norm')}, as a share of the memory ceiling"
    size = (12, 1.2 + 4.6 * len(dtypes))
    grid = 2 * len(dtypes), 1  # at full width, there is room for every mark
    with canvas(title, times.attrs["environment"], grid, size, note, sharex=True, sharey=True) as picture:
        for (dtype, direction, implementation), series in times.groupby(
            ["dtype", "pass", "implementation"], sort=False
        ):
            axis = picture.axes[2 * dtypes.index(dtype) + ("forward", "backward").index(direction), 0]
            series = series.sort_values("width")
            places = series["width"].map(widths.index)
            axis.plot(
                places,
                series["share"],
                label=literal(wording.name(implementation)),
                linewidth=0.8,
                markersize=4.5,
                **line_style(styles[implementation]),
            )
            axis.set(title=f"{direction}, {dtype}", xlabel="width", ylabel="share of ceiling")
            axis.set_xticks(range(len(widths)), widths, rotation=45 * (len(widths) > 12))
            axis.label_outer()
            axis.set_ylim(0, np.nanmax([1.0, *times["share"]]) + 0.05)
        legend(picture)
    return picture


def real_shapes(times: pd.DataFrame, own: str) -> Picture:
    """From `time_real_shapes`."""
    table = leads(times, own)
    note = (
        "Past 1, it is faster than every peer. Beside each bar are its time and the best peer. Pale bars are "
        "shapes that the launch settings were tuned on. Medians of CUDA-graph replays."
    )
    title, size = f"The best peer's time over that of {wording.name(own)}", (13, 1.5 + 0.14 * len(table))
    with canvas(title, times.attrs["environment"], (1, 2), size, note, sharey=True, sharex=True) as picture:
        for axis, (direction, rows) in zip(picture.axes[0], table.groupby("pass", sort=False), strict=True):
            names = [literal(f"{row.model}: {row.op}, {row.rows}x{row.width}") for row in rows.itertuples()]
            colours = [(COLOURS[0], 1.0 if is_held_out else 0.4) for is_held_out in rows["held_out"]]
            bars = axis.barh(names, rows["lead"].fillna(0), color=colours)
            times_and_peers = zip(rows["microseconds"], rows["peer"].fillna("no peer"), strict=True)
            labels = [literal(f"{time:.1f} µs, {wording.name(peer)}") for time, peer in times_and_peers]
            axis.bar_label(bars, labels, padding=3, fontsize=8, bbox={"color": "white", "pad": 0.5})
            axis.axvline(1, color="black", linewidth=1)
            axis.grid(False, axis="y")
            axis.set(title=direction, ylim=(len(rows) - 0.5, -0.5))
            axis.tick_params(axis="y", labelsize=8)
            axis.margins(x=0.25)
    return picture


def call_cost(times: pd.DataFrame) -> Picture:
    note = (
        f"Wall time per call at {times['rows'].iloc[0]}x{times['width'].iloc[0]}, where the host is the "
        "limit. Bars are medians over several turns, and lines run from the fastest turn to the slowest."
    )
    with canvas(
        "The cost of one call", times.attrs["environment"], (1, 2), (11, 3.4), note, sharey=True
    ) as picture:
        for axis, (use, series) in zip(picture.axes[0], times.groupby("pass", sort=False), strict=False):
            middle = series["microseconds"]
            spread = middle - series["fastest"], series["slowest"] - middle
            bars = axis.barh(
                series["implementation"].map(wording.name).map(literal), middle, xerr=spread, color=COLOURS[5]
            )
            axis.grid(False, axis="y")
            axis.bar_label(bars, middle.map("{:.1f}".format), padding=3)
            axis.set(title=use, xlabel="microseconds", ylim=(len(series) - 0.5, -0.5))
            axis.margins(x=0.15)
    return picture


def errors_by_depth(errors: pd.DataFrame) -> Picture:
    """From `layer_errors`."""
    layers = errors.drop_duplicates("layer").sort_values("depth")
    modes = list(errors["mode"].unique())
    note = (
        "Each layer runs alone, on the inputs that it has in eager. The error is the RMS over the true "
        "value's, for the worst tensor. Marks are set side by side, and an exact result has none. "
        f"{REPLAY_NOTE * ('replay' in modes)}"
    )
    with canvas(
        "Error at each layer, by depth", errors.attrs["environment"], (1, 2), (12, 4.6), note, sharey=True
    ) as picture:
        for axis, direction in zip(picture.axes[0], ("forward", "backward"), strict=True):
            panel = errors[(errors["pass"] == direction) & (errors["relative_error"] > 0)]
            places = panel["depth"] + side_by_side(panel["mode"].map(modes.index), len(modes))
            for mode, series in panel.groupby("mode", sort=False):
                axis.plot(
                    places[series.index],
                    series["relative_error"],
                    label=wording.mode(mode),
                    **line_style(modes.index(mode)) | {"linestyle": "none"},
                )
            if len(faulty := panel[panel["faulty"]]):
                axis.plot(
                    places[faulty.index],
                    faulty["relative_error"],
                    "ko",
                    ms=13,
                    fillstyle="none",
                    label="at fault",
                )
            shown = layers.iloc[:: max(1, len(layers) // 12)]
            axis.set_xticks(shown["depth"], shown["layer"].map(literal), rotation=35, ha="right")
            axis.set(title=direction, yscale="log" if len(panel) else "linear")
        picture.axes[0, 0].set_ylabel("relative error")
        legend(picture)
    return picture
