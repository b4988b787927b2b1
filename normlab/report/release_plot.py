"""The map of releases as a figure: op by Liger release, with a panel for each torch."""

import pandas as pd
import seaborn as sns
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from normlab.core.modes import REPLAY_NOTE
from normlab.core.outcomes import Outcome
from normlab.report.canvas import Picture, canvas
from normlab.report.release_map import by_torch, completed

# The word in each cell says it too, so colour is never the only sign.
_STYLES: dict[str, tuple[str, str, str]] = {
    Outcome.CORRECT: ("#9fd3f2", "ok", "right"),
    Outcome.NOT_COMPILED: ("#dceefa", "ok*", "right, and kept out of the compiler"),
    Outcome.ANALYSIS_FAILED: ("#f0e442", "ok!", "right, though torch's analysis failed"),
    Outcome.UNEXAMINED: ("#f0e442", "alone", "right alone; its weights were not examined"),
    Outcome.OVERWRITTEN: ("#e8701a", "LOST", "weight overwritten: later steps are wrong"),
    Outcome.AT_RISK: ("#f5b26b", "RISK", "weight at risk: backward may write over it"),
    Outcome.DROPPED: ("#e8701a", "DROP", "kernel dropped: the result is garbage"),
    Outcome.WRONG: ("#cc79a7", "WRONG", "wrong when compiled"),
    Outcome.RAISED: ("#e69f00", "raises", "compiling raises"),
    Outcome.WRONG_IN_EAGER: ("#e5bcd3", "eager", "wrong in eager too"),
    Outcome.NOT_RUN: ("#bbbbbb", "?", "could not run"),
    Outcome.ABSENT: ("#f4f4f4", "-", "absent from this release"),
}


def _grid(table: pd.DataFrame) -> pd.DataFrame:
    """The module and the function share a row where they agree."""
    rows: dict[str, pd.Series] = {}
    for (op, setting), calls in table.groupby(["op", "setting"], sort=False):
        name = f"{op}, {setting}" if setting else str(op)
        entries = {
            entry: each.set_index("liger")["outcome"] for entry, each in calls.groupby("entry", sort=False)
        }
        first, *others = entries.values()
        agree = others and all(first.equals(other) for other in others)
        rows |= {name: first} if agree else {f"{name}: {entry}": each for entry, each in entries.items()}
    return pd.DataFrame(rows).T


def _note(cells: pd.DataFrame) -> str:
    devices = " and ".join(cells["device"].dropna().unique()) if "device" in cells else "no device"
    note = "Each cell is forward and backward under torch.compile"
    note += ", twice, between two other layers. " if (cells["steps"] > 1).all() else ". "
    note += "A row stands for Liger's module and its function, unless it names one. "
    note += f"{REPLAY_NOTE} " * bool((cells["mode"] == "replay").any())
    return note + (
        "CPU run: the real compiler, with Triton kernels interpreted."
        if devices == "cpu"
        else f"On {devices}."
    )


def version_map(cells: pd.DataFrame) -> Picture:
    cells = completed(cells)
    grids = {name: _grid(table) for name, table in by_torch(cells)}
    heights = [len(grid) for grid in grids.values()]
    outcomes = list(_STYLES)
    size = max(10, 3.4 + 0.56 * cells["liger"].nunique()), 1.7 + 0.24 * sum(heights) + 0.75 * len(grids)
    title = "Liger under torch.compile, by op and release"
    with canvas(title, None, (len(grids), 1), size, _note(cells), height_ratios=heights) as picture:
        for axis, (name, grid) in zip(picture.axes.flat, grids.items(), strict=True):
            sns.heatmap(
                grid.map(outcomes.index).astype(int),
                annot=grid.map(lambda outcome: _STYLES[outcome][1]),
                annot_kws={"color": "black", "fontsize": 9},
                fmt="",
                cmap=ListedColormap([colour for colour, _, _ in _STYLES.values()]),
                vmin=-0.5,
                vmax=len(outcomes) - 0.5,
                cbar=False,
                linewidths=1.5,
                xticklabels=True,
                yticklabels=True,
                ax=axis,
            )
            axis.set_title(f"On {name}, with Liger", loc="left", fontweight="bold")
            axis.set(xlabel="", ylabel="")
            axis.tick_params(rotation=0, labeltop=True, labelbottom=False, length=0)
        present = [_STYLES[name] for name in outcomes if name in set(cells["outcome"])]
        patches = [Patch(color=colour, label=f"{word}  {meaning}") for colour, word, meaning in present]
        picture.axes[-1, 0].legend(
            handles=patches, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, frameon=False
        )
    return picture
