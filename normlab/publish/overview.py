"""The one table of verdicts that sums up a results folder."""

from typing import Any

import pandas as pd

from normlab.core.cases import EXAMPLE_DTYPES, Recipe
from normlab.core.measurement import VERDICTS
from normlab.show.tables import MOST_COLUMNS

_PLAIN_INPUTS = (str(Recipe()), str(Recipe(unit_parameters=True)), "example")


def _cell(rows: pd.DataFrame) -> str:
    """Each tensor under its worst verdict. A bare ok covers the gradients too."""
    worst = rows.groupby("tensor", sort=False)["verdict"].agg(lambda verdicts: max(verdicts, key=_gravity))
    worst = worst.sort_index(key=lambda names: ~names.isin(("y", "output")), kind="stable")
    if set(worst) == {"ok"} and len(worst) > 1:
        return "ok"
    return "; ".join(
        f"{', '.join(name for name in worst.index if worst[name] == verdict)} {verdict}"
        for verdict in dict.fromkeys(worst)
    )


def _gravity(verdict: str) -> int:
    return -1 if verdict == "skipped" else VERDICTS.index(verdict)


def verdict_table(measurements: list[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """Its header and rows. Hard inputs stand apart, or a mode that never met them would look like a cure."""
    # Specimens are faulty on purpose, and their own pages show them.
    frame = pd.DataFrame(row for row in measurements if not row["target"].startswith("layernorm_specimens."))
    if frame.empty:
        return [], []
    is_many = frame.groupby("target")["tensor"].transform("nunique") > MOST_COLUMNS
    frame["tensor"] = frame["tensor"].mask(is_many, frame.get("role", "tensor"))
    frame["input"] = frame["input"].isin(_PLAIN_INPUTS).map({True: "normal", False: "hard or real"})
    frame["target"] += frame["op"].map(lambda op: "" if op == "layer_norm" else f" ({op})")
    keys, dtypes = (
        ["target", "mode", "input"],
        [dtype for dtype in EXAMPLE_DTYPES if dtype in set(frame["dtype"])],
    )
    rows = [
        [*map(str, key), *(_cell(group[group["dtype"] == dtype]) for dtype in dtypes)]
        for key, group in frame.groupby(keys, sort=False)
    ]
    targets = list(frame["target"].unique())
    return [*keys, *dtypes], sorted(rows, key=lambda row: (targets.index(row[0]), row[2] != "normal"))
