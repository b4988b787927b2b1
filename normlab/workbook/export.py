"""JupyterLab's File > Save and Export Notebook As > Normlab: a notebook as it stands, as one page."""

from datetime import UTC, datetime
from typing import Any

from nbconvert.exporters import Exporter

from normlab.core.finding import listed
from normlab.params.notebook import digest
from normlab.session.sources import edited_since


def _summary(notebook: Any) -> dict[str, Any]:
    outputs = (output for cell in reversed(notebook.cells) for output in cell.get("outputs", []))
    summaries = (output.get("metadata", {}).get("normlab") for output in outputs)
    return next(filter(None, summaries), {})


def _problem(notebook: Any, summary: dict[str, Any]) -> str | None:
    """Why the summary cannot be trusted, if it cannot."""
    code = [cell for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]
    advice = "Choose Run > Run All Cells, and export it again."
    if errors := [output for cell in code for output in cell.outputs if output.output_type == "error"]:
        return f"a cell raised {errors[0].ename}. {advice}"
    if not summary:
        return f"it has no current summary from report.finish(). {advice}"
    if any(digest(cell.source) not in summary["cells"] for cell in code):
        return f"a cell was skipped, or edited after it ran. {advice}"
    if edited := listed(edited_since(summary.get("files") or ""), most=4):
        return f"{edited} changed after the check. {advice}"
    return None


class PageExporter(Exporter):
    export_from_notebook = "Normlab"
    output_mimetype = "text/html"

    def _file_extension_default(self) -> str:
        return ".html"

    def from_notebook_node(self, nb: Any, resources: Any = None, **options: Any) -> Any:
        # JupyterLab imports every exporter as it starts, and these take seconds.
        from normlab.workbook import execution, pages

        notebook, resources = super().from_notebook_node(nb, resources, **options)
        summary = _summary(notebook)
        run = {
            "title": pages.title_of(notebook) or resources["metadata"]["name"],
            "environment": summary.get("environment"),
            "finished": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
            "error": _problem(notebook, summary),
        }
        return pages.notebook_page(execution.tidied(notebook), run, summary), resources
