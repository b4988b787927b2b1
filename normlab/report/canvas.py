"""What every figure shares: its look, the name of its hardware, and its alternative text."""

import base64
import io
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from PIL import Image

from normlab.report.records import hardware

# Okabe and Ito's colours, which the colour-blind can tell apart. Line styles and markers differ too.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000", "#999999")
DASHES = ("-", "--", ":", "-.")
MARKERS = "osD^vPX*"
_STYLE = sns.axes_style("whitegrid") | sns.plotting_context("notebook", font_scale=0.9)


@dataclass
class Picture:
    """A matplotlib figure that displays with alternative text."""

    figure: Figure
    alt: str
    axes: Any

    def png(self) -> bytes:
        buffer = io.BytesIO()
        with mpl.rc_context(_STYLE):
            self.figure.savefig(
                buffer, format="png", dpi=110, bbox_inches="tight", metadata={"Software": None}
            )
        # A results folder holds each figure several times, and a palette makes it a third of the size.
        small = io.BytesIO()
        Image.open(buffer).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(
            small, "png", optimize=True
        )
        return small.getvalue()

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        data = {"image/png": base64.b64encode(self.png()).decode(), "text/plain": self.alt}
        return data, {"image/png": {"alt": self.alt}}


def literal(text: str) -> str:
    """matplotlib would typeset what lies between two dollar signs, and hide a label that starts with _."""
    return text.replace("$", r"\$").lstrip("_")


@contextmanager
def canvas(
    title: str,
    environment: dict[str, Any] | None,
    grid: tuple[int, int] = (1, 1),
    size: tuple[float, float] = (11, 4),
    note: str = "",
    **sharing: Any,
) -> Iterator[Picture]:
    with mpl.rc_context(_STYLE):
        footer = textwrap.fill(
            " ".join([note, f"{hardware(environment)}." if environment else ""]).strip(), 150
        )
        margin = (0.17 * len(footer.splitlines()) + 0.08) / size[1]
        figure = Figure(figsize=size, layout=ConstrainedLayoutEngine(rect=(0, margin, 1, 1 - margin)))
        figure.suptitle(literal(title), fontweight="bold", fontsize=13)
        figure.text(0.005, 0.005, literal(footer), fontsize=9, color="#444444", va="bottom")
        yield Picture(figure, f"{title}. {note}".strip(), figure.subplots(*grid, squeeze=False, **sharing))


def legend(picture: Picture) -> None:
    """One for the whole figure, to the right of its panels."""
    entries: dict[str, Any] = {}
    for axis in picture.axes.flat:
        handles, labels = axis.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if entries:
        picture.figure.legend(entries.values(), entries.keys(), loc="outside right center", frameon=False)


def side_by_side(index: Any, count: int) -> Any:
    """The offset of one series from its tick, so that equal values do not hide each other."""
    return 0.6 * ((index + 0.5) / count - 0.5)


def line_style(index: int, marker: bool = True) -> dict[str, Any]:
    style = {"color": COLOURS[index % len(COLOURS)], "linestyle": DASHES[index % len(DASHES)]}
    return style | {"marker": MARKERS[index % len(MARKERS)]} if marker else style
