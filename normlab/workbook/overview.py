"""The one table of verdicts that sums up a results folder."""

from typing import Any

import pandas as pd

from normlab.core.cases import EXAMPLE_DTYPES, Recipe
from normlab.core.measurement import VERDICTS
from normlab.report import wording
from normlab.report.tables import MOST_COLUMNS

_PLAIN_INPUTS = (str(Recipe()), str(Recipe(unit_parameters=True)), "example")
VERDICTS_NOTE = (
    "The worst over every shape and input in these runs. An empty cell was not run. "
    f"{wording.UNWRITTEN_NOTE} {wording.GRADES_NOTE}"
)


def _worst(rows: pd.DataFrame) -> str:
    verdict = max(rows["verdict"], key=_gravity)
    grades = set(rows["grade"][rows["verdict"] == "wrong"])
    if verdict == "wrong" and wording.GARBAGE in grades:
        return f"wrong ({wording.GARBAGE})"
    return f"wrong ({wording.SLIGHT})" if verdict == "wrong" and grades == {wording.SLIGHT} else verdict


def _cell(rows: pd.DataFrame) -> str:
    """Each tensor under its worst verdict. A bare ok covers the gradients too."""
    names = sorted(rows["tensor"].unique(), key=lambda name: name not in ("y", "output"))
    worst = {name: _worst(rows[rows["tensor"] == name]) for name in names}
    if set(worst.values()) == {"ok"} and len(worst) > 1:
        return "ok"
    return "; ".join(
        f"{', '.join(name for name in worst if worst[name] == verdict)} {verdict}"
        for verdict in dict.fromkeys(worst.values())
    )


def _gravity(verdict: str) -> int:
    return -1 if verdict == "skipped" else VERDICTS.index(verdict)


def verdict_table(measurements: list[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """Its header and rows. Hard inputs stand apart, or a mode that never met them would look like a cure."""
    frame = pd.DataFrame(row | {"grade": wording.grade(row)} for row in measurements)
    if frame.empty:
        return [], []
    is_many = frame.groupby("target")["tensor"].transform("nunique") > MOST_COLUMNS
    frame["tensor"] = frame["tensor"].mask(is_many, frame.get("role", "tensor"))
    frame["input"] = frame["input"].isin(_PLAIN_INPUTS).map({True: "normal", False: "hard or real"})
    frame["mode"] = frame["mode"].map(wording.mode)
    frame["target"] = frame["target"].map(wording.name)
    frame["target"] += frame["op"].map(lambda op: "" if op == "layer_norm" else f" ({wording.op_name(op)})")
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
