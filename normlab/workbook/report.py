"""Collects what a notebook finds, for its summary and its data file."""

import os
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from normlab.core.errors import UsageError
from normlab.core.finding import listed
from normlab.params import notebook, parameter_cell
from normlab.params.parameters import CellParameters
from normlab.report import display, wording
from normlab.report.records import hardware, strict
from normlab.report.results import Results
from normlab.session.session import shared_session
from normlab.session.sources import listed_aside
from normlab.studies import judging
from normlab.workbook import data
from normlab.workbook.basis import Basis

DATA_FILE_VARIABLE = "NORMLAB_DATA_FILE"  # how `render` tells a notebook where to save
STALE = "Out of date, since"
HOW_TO_SHARE = (
    "To share this, choose File > Save and Export Notebook As > Normlab in JupyterLab. That gives one HTML "
    "file with the answer first. From a terminal, normlab render FILE.ipynb reruns it and makes the page."
)


@dataclass(frozen=True, repr=False)
class Conclusion(display.Shown):
    """An output that can be replaced after its cell has run."""

    summary: dict[str, Any] | None = None  # saved with the output, for a page that is exported from it
    is_marked: bool = False  # as out of date
    display_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def _ipython_display_(self) -> None:
        from IPython.display import display as show

        metadata = {"normlab": self.summary} if self.summary else {}
        show(display.Shown(self.plain, self.html), display_id=self.display_id, metadata=metadata)

    def replace_with(self, text: str) -> None:
        from IPython.display import update_display

        update_display(display.paragraph(text), display_id=self.display_id)


def _as_saved(results: Results) -> Results:
    """The specimens' probes would swamp a data file, and their gaps would pass for the real target's."""
    is_specimen = any(name.startswith(wording.SPECIMEN_PREFIX) for name in results.planted)
    return replace(results, probes=[], call=None) if is_specimen else results


class Report:
    """One run of a notebook, under one set of parameters. Displays as the line that names the hardware."""

    def __init__(self) -> None:
        self.environment = judging.environment()
        self._state = parameter_cell.state(CellParameters)
        self._own_cell = notebook.running_cell()
        self._added: list[tuple[notebook.Cell | None, Results]] = []
        self._answer = ""
        self._conclusions: dict[str, str] = {}
        self._tables: dict[str, list[dict[Any, Any]]] = {}
        self._on_screen: list[Conclusion] = []
        self._bases: list[tuple[notebook.Cell | None, Basis]] = []
        notebook.after_each_cell(self._withdraw_if_outdated)

    @property
    def has_gpu(self) -> bool:
        return self.environment["device"] != "cpu"

    @property
    def _results(self) -> list[Results]:
        return [results for cell, results in self._added if not notebook.was_run_again(cell)]

    @property
    def _current_bases(self) -> list[Basis]:
        return [basis for cell, basis in self._bases if not notebook.was_run_again(cell)]

    def _why_outdated(self) -> str:
        now = parameter_cell.state(CellParameters)
        changed = listed(name for name, was in self._state.items() if now.get(name) != was)
        if changed:
            return f"{changed} changed after the earlier cells ran; choose Run > Run All Cells"
        if notebook.was_run_again(self._own_cell):
            return "the cell that starts the report was run again; choose Run > Run All Cells"
        return ""

    def _why_stale(self) -> str:
        """A notebook may change its kernel on purpose, so this goes before a verdict and is no error."""
        changed = listed((name for basis in self._current_bases for name in basis.changed()), most=4)
        return changed and f"{STALE} {changed} changed after the check:"

    def _refuse_if_outdated(self) -> None:
        if reason := self._why_outdated():
            raise UsageError(reason)

    def _withdraw_if_outdated(self) -> None:
        if self._on_screen and (reason := self._why_outdated()):
            while self._on_screen:
                self._on_screen.pop().replace_with(f"Out of date: {reason}.")
        if self._on_screen and (notice := self._why_stale()):
            for shown in (each for each in self._on_screen if not each.is_marked):
                shown.replace_with(f"{notice} {' '.join(shown.plain.split())}")
            self._on_screen = [replace(each, is_marked=True) for each in self._on_screen]

    def _marked(self, text: str) -> str:
        notice = self._why_stale()
        return f"{notice} {text}" if notice and text and not text.startswith(STALE) else text

    def _show(self, shown: display.Shown, summary: dict[str, Any] | None = None) -> Conclusion:
        self._on_screen.append(Conclusion(shown.plain, shown.html, summary, bool(self._why_stale())))
        return self._on_screen[-1]

    def add(self, results: Results) -> Results:
        self._refuse_if_outdated()
        # From here on the notebook speaks of the code as it now is, so older verdicts keep their notice.
        self._answer = self._marked(self._answer)
        self._conclusions = {topic: self._marked(text) for topic, text in self._conclusions.items()}
        self._bases = [(cell, basis) for cell, basis in self._bases if not basis.changed()]
        self._added.append((notebook.running_cell(), results))
        self._bases.append((notebook.running_cell(), Basis(shared_session().loaded_files)))
        return results

    def add_table(self, name: str, frame: pd.DataFrame) -> pd.DataFrame:
        self._refuse_if_outdated()
        self._tables[name] = frame.to_dict("records")
        return frame

    def answer(self, sentence: str) -> display.Shown:
        """Shows the one sentence that answers the notebook's title. It heads the summary and the pages."""
        self._refuse_if_outdated()
        self._answer = sentence
        return self._show(display.answer(self._marked(sentence)))

    def conclude(self, topic: str, *sentences: str, planted: bool = False) -> display.Shown:
        """Shows a conclusion and keeps it for the summary. It replaces any earlier one on its topic.

        One about a `planted` fault is shown as a demonstration, and stays out of the summary.
        """
        self._refuse_if_outdated()
        text = " ".join(filter(None, sentences))
        if planted:
            return self._show(display.paragraph(text and f"Demonstration: {text}"))
        self._conclusions[topic] = text
        return self._show(display.paragraph(self._marked(text), strong=True))

    def _unused_parameters(self) -> str:
        """A person may have skipped cells. With no front end they have all run, so the name is a mistake."""
        unused = listed(parameter_cell.unused(CellParameters))
        if unused and not any(cell.id for cell in notebook.cells()):
            raise UsageError(f"this notebook does not use {unused}; take it out of the parameter cell")
        return unused and f"No cell that has run uses {unused}, so that had no effect."

    def _planted_targets(self) -> list[str]:
        """A fault that was not planted, in any of the results, makes its target a real finding."""
        real = {
            found.case.name
            for each in self._results
            for found in each.faults
            if found.case.name not in each.planted
        }
        return sorted({name for each in self._results for name in each.planted} - real)

    def finish(self, data_file: str | Path | None = None) -> display.Shown:
        """Shows the summary, and saves the data where the caller or `normlab render` asks."""
        self._refuse_if_outdated()
        answer, *conclusions = map(self._marked, [self._answer, *self._conclusions.values()])
        details = [text for text in (*conclusions, self._unused_parameters()) if text]
        answers = [answer] if answer else []
        summary = {"answer": answer or None, "conclusions": answers + details}
        environment = judging.environment()
        if path := data_file or os.environ.get(DATA_FILE_VARIABLE):
            extra = self._tables | summary | {"planted": self._planted_targets()}
            data.write(Path(path), data.document(environment, map(_as_saved, self._results), **extra))
        parts = [*map(display.answer, answers), *map(display.paragraph, [*details, HOW_TO_SHARE])]
        cells_run = sorted({notebook.digest(cell.source) for cell in notebook.cells()})
        files = {file: state for basis in self._current_bases for file, state in basis.files.items()}
        for_export = {"environment": environment, "cells": cells_run, "files": files and listed_aside(files)}
        return self._show(display.joined(parts), strict(summary | for_export))

    def _shown(self) -> display.Shown:
        limits = "" if self.has_gpu else " Races, timings and a GPU's limits cannot show here."
        return display.paragraph(f"{hardware(self.environment)}.{limits}")

    def __repr__(self) -> str:
        return repr(self._shown())

    def _repr_html_(self) -> str:
        return self._shown().html
