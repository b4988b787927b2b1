"""Reads the cells of the map of releases: which torch releases agree, and how its rows are named."""

import itertools
from collections.abc import Iterable, Sequence

import pandas as pd

from normlab.core.finding import listed
from normlab.core.outcomes import CELL_DEFAULTS, Outcome
from normlab.report.wording import OLD_TORCH

CALL = ["op", "setting", "entry"]
LONGEST_LIST = 3  # of releases in a row; more become "first to last"


def completed(cells: pd.DataFrame) -> pd.DataFrame:
    """With the keys that older data files lack, and `stack`, the torch as a reader would name it."""
    cells = pd.DataFrame([CELL_DEFAULTS | dict(row.dropna()) for _, row in cells.iterrows()])
    # One step of an op alone cannot show what a failed analysis does to its weights.
    is_unexamined = (cells["steps"] == 1) & (cells["outcome"] == Outcome.ANALYSIS_FAILED)
    cells["outcome"] = cells["outcome"].mask(is_unexamined, Outcome.UNEXAMINED.value)
    return cells.assign(stack=cells["torch"].where(cells["mode"] != "replay", "replay"))


def spans(chosen: Iterable[str], tried: Sequence[str]) -> str:
    chosen, parts = set(chosen), []
    for is_chosen, group in itertools.groupby(tried, key=chosen.__contains__):
        run = list(group) * is_chosen
        parts += [f"{run[0]} to {run[-1]}"] if len(run) > LONGEST_LIST else run
    return listed(parts)


def torch_names(stacks: Iterable[str], cells: pd.DataFrame) -> str:
    stacks = list(stacks)
    real = [stack for stack in cells["stack"].unique() if stack != "replay"]
    names = [f"torch {spans(stacks, real)}"] * bool(set(stacks) & set(real))
    return listed(names + [f"{OLD_TORCH} (in replay)"] * ("replay" in stacks))


def by_torch(cells: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Torch releases that have the same cells with the same outcomes share a name and a table."""
    groups: dict[tuple[object, ...], list[pd.DataFrame]] = {}
    for _, table in cells.groupby("stack", sort=False):
        content = table[[*CALL, "liger", "outcome"]].itertuples(index=False, name=None)
        groups.setdefault(tuple(content), []).append(table)
    return [
        (torch_names((table["stack"].iloc[0] for table in tables), cells), tables[0])
        for tables in groups.values()
    ]


def qualifier(some: pd.DataFrame, whole: pd.DataFrame) -> str:
    """What sets some of an op's calls apart from all of them."""
    parts = []
    if set(some["setting"]) != set(whole["setting"]):
        parts.append(listed(some["setting"]))
    if set(some["entry"]) != set(whole["entry"]):
        parts.append(listed(some["entry"]))
    return f" ({', '.join(parts)} only)" if parts else ""
