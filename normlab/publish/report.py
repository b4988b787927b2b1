"""Collects what a notebook finds, for its summary and its data file."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from normlab.publish import data
from normlab.show import display
from normlab.show.records import hardware
from normlab.show.results import Results
from normlab.studies import judging

DATA_FILE_VARIABLE = "NORMLAB_DATA_FILE"  # how `render` tells a notebook where to save


class Report:
    """Displays as the line that names the hardware."""

    def __init__(self) -> None:
        self.environment = judging.environment()
        self._results: list[Results] = []
        self._conclusions: dict[str, str] = {}
        self._tables: dict[str, list[dict[Any, Any]]] = {}

    @property
    def has_gpu(self) -> bool:
        return self.environment["device"] != "cpu"

    def add(self, results: Results) -> Results:
        self._results.append(results)
        return results

    def add_table(self, name: str, frame: pd.DataFrame) -> pd.DataFrame:
        self._tables[name] = frame.to_dict("records")
        return frame

    def conclude(self, topic: str, *sentences: str) -> display.Shown:
        """Shows a conclusion and keeps it for the summary. It replaces any earlier one on its topic."""
        self._conclusions[topic] = " ".join(filter(None, sentences))
        return display.paragraph(self._conclusions[topic], strong=True)

    def finish(self, data_file: str | Path | None = None) -> display.Shown:
        """Shows the summary, and saves the data where the caller or `normlab render` asks."""
        conclusions = [text for text in self._conclusions.values() if text]
        if path := data_file or os.environ.get(DATA_FILE_VARIABLE):
            extra = self._tables | {"conclusions": conclusions}
            data.write(Path(path), data.document(judging.environment(), self._results, **extra))
        return display.joined(map(display.paragraph, conclusions))

    def _shown(self) -> display.Shown:
        limits = "" if self.has_gpu else " Races, timings and a GPU's limits cannot show here."
        return display.paragraph(f"{hardware(self.environment)}.{limits}")

    def __repr__(self) -> str:
        return repr(self._shown())

    def _repr_html_(self) -> str:
        return self._shown().html
