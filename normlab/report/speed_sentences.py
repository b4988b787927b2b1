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


def leads(times: pd.DataFrame, own: str) -> pd.DataFrame:
    """From `time_real_shapes`: for each shape and pass, the best peer's time over that of `own`."""
    keys = ["held_out", "op", "model", "rows", "width", "pass"]
    peers = times[~times["implementation"].isin([own, "two-launch"])].dropna(subset="microseconds")
    best = peers.sort_values("microseconds").drop_duplicates(keys)
    best = best.rename(columns={"implementation": "peer", "microseconds": "peer_microseconds"})
    table = times[times["implementation"] == own][[*keys, "microseconds"]]
    table = table.merge(best[[*keys, "peer", "peer_microseconds"]], how="left")
    table["lead"] = table["peer_microseconds"] / table["microseconds"]
    table.attrs = times.attrs
    return table


def real_shapes(times: pd.DataFrame, own: str) -> str:
    """From `time_real_shapes`. Only the shapes that were held out of the tuning count."""
    table = leads(times, own)
    table = table[table["held_out"]]
    told = [
        f"{_mean_share(rows['lead'])} {direction}, and {rows['lead'].min():.2f} at the worst"
        for direction, rows in table.groupby("pass", sort=False)
    ]
    return (
        f"At {table['model'].nunique()} shapes of real models that were not tuned on, the best peer's time "
        f"over that of {wording.name(own)} is {'; and '.join(told)}."
    )


def call_cost(calls: pd.DataFrame) -> str:
    """From `time_calls`."""
    told = []
    for use, rows in calls.dropna(subset="microseconds").groupby("pass"):
        names = rows["implementation"].map(wording.name)
        costs = (f"{cost:.0f} µs with {name}" for name, cost in zip(names, rows["microseconds"], strict=True))
        told.append(f"One small call for {use} takes {listed(costs)}.")
    return " ".join(told)
