"""Text, tables and findings that display well in a notebook and in a terminal. Text stays text."""

import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from typing import Any

import pandas as pd

from normlab.core.cases import shape_text
from normlab.core.privacy import scrub
from normlab.report import wording
from normlab.report.lines import lines_text

MAX_ROWS = 200
LONGEST_UNBROKEN = 20  # characters in a table, or paths and kernels' names push columns off the page


def _html(text: str) -> str:
    # JupyterLab would typeset what lies between two dollar signs, unless they are in separate elements.
    return escape(scrub(text)).replace("$", "<span>$</span>")


def printable(text: str) -> str:
    """Without control characters, which a terminal would obey."""
    return "".join(character if character.isprintable() or character == "\n" else " " for character in text)


@dataclass(frozen=True)
class Shown:
    plain: str
    html: str

    def __repr__(self) -> str:
        return printable(scrub(self.plain))

    def _repr_html_(self) -> str:
        return self.html

    def folded(self, title: str) -> "Shown":
        """On a page or in a notebook, it is hidden until the reader opens the title."""
        return Shown(self.plain, f"<details><summary>{_html(title)}</summary>{self.html}</details>")


def joined(parts: Iterable[Shown]) -> Shown:
    parts = list(parts)
    return Shown("\n\n".join(part.plain for part in parts), "".join(part.html for part in parts))


def paragraph(text: str, strong: bool = False) -> Shown:
    return Shown(
        textwrap.fill(text, 110),
        f"<p><strong>{_html(text)}</strong></p>" if strong else f"<p>{_html(text)}</p>",
    )


def answer(text: str) -> Shown:
    style = "border-left:4px solid #0072b2;padding:.3em .8em;font-size:1.15em"
    return Shown(textwrap.fill(text, 110), f'<p style="{style}"><strong>{_html(text)}</strong></p>')


def bullets(title: str, items: list[str]) -> Shown:
    lines = (textwrap.fill(item, 110, initial_indent="  - ", subsequent_indent="    ") for item in items)
    html = "".join(f"<li>{_html(item)}</li>" for item in items)
    return Shown("\n".join([textwrap.fill(title, 110), *lines]), f"<p>{_html(title)}</p><ul>{html}</ul>")


def code(text: str, title: str = "") -> Shown:
    """Shown in a fixed font. With a title, it is folded away under that."""
    block = Shown(text, f"<pre>{escape(scrub(text))}</pre>")
    return block.folded(title) if title else block


def coloured_lines(rows: list[tuple[str, str]]) -> Shown:
    """In a fixed font, each on its background, or on none."""
    styles = (f"color:#000;background:{colour}" if colour else "" for _, colour in rows)
    html = "".join(
        f'<span style="display:block;{style}">{escape(scrub(text))}</span>'
        for (text, _), style in zip(rows, styles, strict=True)
    )
    return Shown("\n".join(text for text, _ in rows), f'<pre style="white-space:pre-wrap">{html}</pre>')


def section(title: str, *parts: Any) -> None:
    """In a notebook, shows the parts that are not None, under a heading that goes if they all do."""
    from IPython.display import display as show

    if present := [part for part in parts if part is not None]:
        show(Shown(title, f"<h2>{_html(title)}</h2>"))
        show(*(paragraph(part) if isinstance(part, str) else part for part in present))


def cell_text(value: Any) -> str:
    if isinstance(value, tuple | list):
        is_shape = value and all(isinstance(size, int) for size in value)
        return shape_text(tuple(value)) if is_shape else ", ".join(map(str, value)) or "none"
    if value is None or value != value:
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.3g}"
    return str(value)


_GRAVE = "unwritten|crashed|kernel dropped|weight overwritten|weight at risk"


def shade(text: str) -> str:
    """The background of a table's cell that tells of a fault, darker for a graver one. Otherwise ""."""
    if re.search(rf"\b({_GRAVE})(?![\w-])|\bwrong\b.*{wording.GARBAGE}", text):
        return "#f4a582"
    if wrong := re.findall(r"\b(?:wrong|compile raised)\b[^;]*", text):
        return "#fff3c4" if all(wording.SLIGHT in each for each in wrong) else "#fddbc7"
    return ""


def _cell_html(column: str, text: str) -> str:
    marked = f";font-weight:bold;color:#000;background:{colour}" if (colour := shade(text)) else ""
    text = wording.name(text) if column in ("target", "implementation") else text
    has_long_word = any(len(word) > LONGEST_UNBROKEN for word in text.split())
    breaking = ";overflow-wrap:anywhere;min-width:10em" if has_long_word else ""
    style = f"text-align:left{marked}{breaking}"
    return f'<td style="{style}" data-label="{escape(scrub(column))}">{_html(text)}</td>'


def table(frame: pd.DataFrame) -> Shown:
    """Every cell in full, with numbers to three digits."""
    if frame.empty:
        return paragraph("Nothing to list.")
    if any(frame.index.names):
        frame = frame.reset_index()
    cells = frame.head(MAX_ROWS).astype(object).map(cell_text)
    cells.columns = [
        " ".join(map(str, name)).strip() if isinstance(name, tuple) else str(name) for name in cells.columns
    ]
    head = "".join(f'<th style="text-align:left">{_html(name)}</th>' for name in cells.columns)
    rows = ["".join(map(_cell_html, cells.columns, row)) for row in cells.itertuples(index=False)]
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    widths = [max(len(name), cells.iloc[:, i].str.len().max()) for i, name in enumerate(cells.columns)]
    lines = [cells.columns, *cells.itertuples(index=False)]
    plain = "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    shown = Shown(
        plain, f'<table class="labelled"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    )
    return (
        shown if len(frame) <= MAX_ROWS else joined([shown, paragraph(f"{len(frame) - MAX_ROWS} more rows.")])
    )


def finding(record: dict[str, Any]) -> Shown:
    title = f"{record['severity'].capitalize()}: {record['kind']} in {record['target']}"
    title += f", at {record['location']}" if record["location"] else ""
    keys = {"Seen": "summary", "Condition": "condition", "Cause": "cause", "Remedy": "remedy"}
    parts = {name: record[key] for name, key in keys.items() if record.get(key)}
    if passing := record.get("passing"):
        case = "{dtype} input ({input}) in mode {mode}".format(**passing)
        parts = {"Seen": parts.pop("Seen"), "Right with": f"{shape_text(passing['shape'])} {case}"} | parts
    indented = (
        textwrap.fill(
            f"{name}: {text}", 110, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
        )
        for name, text in parts.items()
    )
    body = "".join(f"<br><em>{name}:</em> {_html(text)}" for name, text in parts.items())
    lines = record.get("lines") or []
    listing = lines_text(lines)
    readable = re.sub(
        r"(?m)^(.{300}).+$", r"\1 … (cut here; the saved script is whole)", record.get("script") or ""
    )
    workaround = [f"  Workaround: {record['workaround']}"] if record.get("workaround") else []
    body += f"<br><em>Workaround:</em> <code>{_html(record['workaround'])}</code>" if workaround else ""
    script = code(readable, "A script that reproduces it").html if readable else ""
    colour = "#d55e00" if record["severity"] == "fault" else "#0072b2"
    return Shown(
        "\n".join(
            filter(
                None, [title, next(indented, ""), textwrap.indent(listing, "    "), *indented, *workaround]
            )
        ),
        f'<div style="border-left:4px solid {colour};padding:.1em .8em;margin:.6em 0">'
        f"<p><strong>{_html(title)}</strong>{body}</p>{code(listing).html * bool(lines)}{script}</div>",
    )
