"""Timings as sentences."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from normlab.core.finding import listed
from normlab.report import wording


def _mean_share(shares: pd.Series) -> str:
    """Geometric. A width that was not timed leaves no mean, since it may be the slowest."""
    mean = np.exp(np.log(shares.astype(float)).mean(skipna=False))
    return f"{mean:.2f}" if mean > 0 else "an unmeasured share"


def _by_pass(times: pd.DataFrame) -> str:
    best = times.groupby(["pass", "width"], sort=False)["share"].max()
    return listed(f"{_mean_share(best[direction])} {direction}" for direction in times["pass"].unique())


def _by_implementation(times: pd.DataFrame, own: Collection[str]) -> str:
    parts = [f"{_by_pass(times[times['implementation'] == name])} for {wording.name(name)}" for name in own]
    if len(peers := times[~times["implementation"].isin([*own, "two-launch"])]):
        parts.append(f"{_by_pass(peers)} for the best peer at each width")
    return "; ".join(parts)


def speed(times: pd.DataFrame, own: Collection[str]) -> str:
    """From `time_kernels`: for each dtype, the `own` implementations beside the best of the others."""
    widths = times["width"].nunique()
    over = f"over {widths} widths" if widths > 1 else f"at width {times['width'].iloc[0]}"
    by_dtype = times.groupby("dtype", sort=False)
    shares = "; and ".join(f"in {dtype} is {_by_implementation(rows, own)}" for dtype, rows in by_dtype)
    told = f"For {times.attrs.get('op', 'a norm')} {over}, the mean share of the memory ceiling {shares}."
    untimed = listed(map(wording.name, times["implementation"][times["share"].isna()]))
    return f"{told} Timings are missing for {untimed}." if untimed else told


def call_cost(calls: pd.DataFrame) -> str:
    """From `time_calls`."""
    told = []
    for use, rows in calls.dropna(subset="microseconds").groupby("pass"):
        names = rows["implementation"].map(wording.name)
        costs = (f"{cost:.0f} µs with {name}" for name, cost in zip(names, rows["microseconds"], strict=True))
        told.append(f"One small call for {use} takes {listed(costs)}.")
    return " ".join(told)
