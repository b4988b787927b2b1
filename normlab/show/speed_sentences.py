"""Timings as sentences."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from normlab.core.finding import listed
from normlab.show import wording


def _mean_share(shares: pd.Series) -> str:
    """Geometric. A width that was not timed leaves no mean, since it may be the slowest."""
    mean = np.exp(np.log(shares.astype(float)).mean(skipna=False))
    return f"{mean:.2f}" if mean > 0 else "an unmeasured share"


def _by_pass(times: pd.DataFrame) -> str:
    best = times.groupby(["pass", "width"], sort=False)["share"].max()
    return listed(f"{_mean_share(best[direction])} {direction}" for direction in times["pass"].unique())


def speed(times: pd.DataFrame, own: Collection[str]) -> str:
    """From `time_kernels`: for each dtype, the `own` implementations beside the best of the others."""
    told = []
    for dtype, rows in times.groupby("dtype", sort=False):
        parts = [f"{_by_pass(rows[rows['implementation'] == name])} for {wording.name(name)}" for name in own]
        if len(peers := rows[~rows["implementation"].isin([*own, "two-launch"])]):
            parts.append(f"{_by_pass(peers)} for the best peer at each width")
        widths = rows["width"].nunique()
        over = f"over {widths} widths" if widths > 1 else f"at width {rows['width'].iloc[0]}"
        told.append(
            f"For {times.attrs.get('op', 'a norm')} in {dtype} {over}, the mean share of the memory ceiling "
            f"is {'; '.join(parts)}."
        )
    if untimed := listed(map(wording.name, times["implementation"][times["share"].isna()])):
        told.append(f"Timings are missing for {untimed}.")
    return " ".join(told)


def call_cost(calls: pd.DataFrame) -> str:
    """From `time_calls`."""
    told = []
    for use, rows in calls.dropna(subset="microseconds").groupby("pass"):
        names = rows["implementation"].map(wording.name)
        costs = (f"{cost:.0f} µs with {name}" for name, cost in zip(names, rows["microseconds"], strict=True))
        told.append(f"One small call for {use} takes {listed(costs)}.")
    return " ".join(told)
