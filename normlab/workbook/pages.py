"""Writes the pages: one for each notebook, a folder's index and README, and the list of folders."""

import base64
import re
import textwrap
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import nbformat
import pandas as pd
from jinja2 import Environment, FileSystemLoader, select_autoescape
from markupsafe import Markup
from nbconvert.filters import markdown2html_mistune
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from normlab.core.errors import UsageError
from normlab.core.files import write_whole
from normlab.core.finding import listed
from normlab.core.modes import REPLAY_NOTE
from normlab.report import display
from normlab.report.records import hardware
from normlab.workbook import data
from normlab.workbook.folder import PREVIOUS, Folder
from normlab.workbook.headline import headline
from normlab.workbook.overview import VERDICTS_NOTE, verdict_table

LIST_MARK = "<!-- Written by normlab render. -->"
_TO_THE_INDEX_ABOVE = '<!doctype html><meta http-equiv="refresh" content="0; url=../index.html">\n'


def markdown_text(value: Any) -> str:
    """As text on one line, whatever it holds."""
    text = " ".join(str(value).split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|$~#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", text)


def _parameter_text(name: str, value: Any) -> str:
    """A table's cell would take any list of whole numbers, such as the widths, for a shape."""
    is_list = isinstance(value, list) and name != "shape"
    return display.cell_text(list(map(str, value)) if is_list else value) or "none"


def _label(run: dict[str, Any]) -> str:
    """What tells one run of a notebook from another."""
    given = "; ".join(f"{name} = {_parameter_text(name, value)}" for name, value in run["parameters"].items())
    return textwrap.shorten(f"{run['name']}: {given}" if given else run["name"], 200, placeholder=" …")


def _commits(runs: list[dict[str, Any]]) -> str:
    return listed(str(run["commit"]) for run in runs if run.get("commit"))


_JINJA = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=select_autoescape(["html.j2"]),
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_JINJA.filters |= {
    "text": markdown_text,
    "link": quote,
    "hardware": hardware,
    "label": _label,
    "commits": _commits,
    "shade": display.shade,
    "table": lambda table: Markup(display.table(pd.DataFrame(table[1], columns=table[0])).html),
    "markdown": lambda source: Markup(markdown2html_mistune(source)),
    "python": lambda source: Markup(highlight(source, PythonLexer(), HtmlFormatter())),
}
_JINJA.globals["code_style"] = Markup(HtmlFormatter().get_style_defs(".highlight"))


def title_of(notebook: Any) -> str | None:
    headings = (re.match(r"# (.+)", cell.source) for cell in notebook.cells if cell.cell_type == "markdown")
    return next((heading[1] for heading in headings if heading), None)


def key_figure(notebook: Any) -> dict[str, str] | None:
    """The first figure of the cell tagged key-figure, or else the first of all."""
    for cell in sorted(notebook.cells, key=lambda cell: "key-figure" not in cell.metadata.get("tags", [])):
        for output in cell.get("outputs", []):
            if png := output.get("data", {}).get("image/png"):
                return {"png": png, "alt": output.metadata.get("image/png", {}).get("alt", "A figure")}
    return None


def notebook_page(notebook: Any, run: dict[str, Any], content: dict[str, Any]) -> str:
    template = _JINJA.get_template("notebook.html.j2")
    figure = None if run["error"] else key_figure(notebook)
    return template.render(
        cells=notebook.cells, run=run, content=content, title=run["title"], key_figure=figure
    )


def put_findings_first(notebook: Any, run: dict[str, Any], content: dict[str, Any]) -> None:
    """For those who read the notebook itself, as on GitHub."""
    summary = _JINJA.get_template("summary.md.j2").render(run=run, content=content)
    notebook.cells.insert(min(1, len(notebook.cells)), nbformat.v4.new_markdown_cell(summary, id="findings"))


def _described(folder: Folder, run: dict[str, Any]) -> dict[str, Any]:
    content, figure = {}, folder.path / f"{run['name']}.png"
    if run["status"] == "ok":
        try:
            content = data.read(folder.path / f"{run['name']}.json")
        except UsageError as error:
            run = run | {"status": "failed", "error": str(error)}
    png = base64.b64encode(figure.read_bytes()).decode() if figure.exists() else None
    has_previous = (folder.path / PREVIOUS / f"{run['name']}.html").exists()
    return run | {"content": content, "png": png, "has_previous": has_previous}


def _folders_beside(folder: Path) -> list[str]:
    """Only within a folder called results: elsewhere, the neighbours may be meant for other readers."""
    manifests = folder.parent.glob(f"*/{data.MANIFEST}") if folder.parent.name == "results" else ()
    return sorted(each.parent.name for each in manifests if each.parent != folder)


def write_index(folder: Folder) -> None:
    runs = [_described(folder, run) for _, run in sorted(folder.runs.items())]
    measurements = [row for run in runs for row in data.unplanted(run["content"], "measurements")]
    unfinished = (run["name"] for run in runs if run["status"] != "ok" or run.get("overdue"))
    titles = Counter(run["title"] for run in runs)
    context = {
        "title": f"Results: {folder.path.resolve().name}",
        "runs": runs,
        "repeated_titles": {title for title, count in titles.items() if count > 1},
        "verdicts": verdict_table(measurements),
        "verdicts_note": VERDICTS_NOTE,
        "headline": headline(runs, folder.path),
        "unfinished": listed(unfinished, most=4),
        "replay_note": REPLAY_NOTE if any(row["mode"] == "replay" for row in measurements) else "",
        "environments": list({hardware(run["environment"]): run["environment"] for run in runs}.values()),
        "others": _folders_beside(folder.path.resolve()),
        "commands": list(dict.fromkeys(run["command"] for run in runs)),
    }
    write_whole(folder.path / "index.html", _JINJA.get_template("index.html.j2").render(context))
    write_whole(folder.path / "README.md", _JINJA.get_template("readme.md.j2").render(context))
    if (folder.path / PREVIOUS).is_dir():  # its pages link to an index beside them
        write_whole(folder.path / PREVIOUS / "index.html", _TO_THE_INDEX_ABOVE)
    _write_folder_list(folder.path.resolve().parent)


def _write_folder_list(parent: Path) -> None:
    """Only in a folder called results, and never over a README that someone wrote."""
    readme = parent / "README.md"
    if parent.name != "results" or (readme.exists() and LIST_MARK not in readme.read_text()):
        return
    folders = []
    for manifest in sorted(parent.glob(f"*/{data.MANIFEST}")):
        with suppress(UsageError):
            if runs := data.read(manifest)["runs"]:
                statuses = Counter(run["status"] for run in runs)
                folders.append({"name": manifest.parent.name, "runs": runs, "statuses": statuses})
    write_whole(readme, _JINJA.get_template("folders.md.j2").render(folders=folders, mark=LIST_MARK))
