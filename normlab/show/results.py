"""What `judge` and `check` give back."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd

from normlab.core.errors import UsageError
from normlab.core.finding import Finding, listed
from normlab.core.measurement import Measurement
from normlab.show import display, tables
from normlab.show.records import case_record, finding_record, measurement_records


@dataclass
class Results:
    measurements: list[Measurement]
    findings: list[Finding]
    environment: dict[str, Any]
    probes: list[Measurement] = field(default_factory=list)  # the small extra cases of `check`

    @cached_property
    def table(self) -> pd.DataFrame:
        """Tidy: a row for each tensor of each case."""
        return pd.DataFrame(measurement_records(self.measurements))

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "fault"]

    def __iter__(self) -> Iterator[Measurement]:
        return iter(self.measurements)

    def where(self, **wanted: Any) -> "Results":
        """The cases whose fields, such as target, mode or dtype, have these values."""

        def matches(seen: Measurement) -> bool:
            return all(
                value in (getattr(seen.case, key), case_record(seen.case)[key])
                for key, value in wanted.items()
            )

        return replace(self, measurements=list(filter(matches, self.measurements)), findings=[], probes=[])

    def one(self, **wanted: Any) -> Measurement:
        found = self.where(**wanted).measurements
        if len(found) != 1:
            raise UsageError(f"{len(found)} cases match {wanted}; name fields that pick exactly one")
        return found[0]

    @property
    def unchecked(self) -> str:
        """Why there is no verdict on the target as a whole, if there is none."""
        working = [seen for seen in self if seen.ran]
        if not working:
            return f"The target ran on no case: {self.measurements[0].tensors['y'].detail}."
        if all("dx" in seen.having("raised") for seen in working):
            return f"The backward ran on no case: {working[0].tensors['dx'].detail}."
        return ""

    def _gaps(self) -> str:
        """What an all-clear does not cover."""
        judged = {seen.case.mode for seen in self if seen.having("ok") or seen.faulty}
        modes = list(dict.fromkeys(seen.case.mode for seen in self if seen.case.mode not in judged))
        gaps = [f"Nothing could be judged in mode {listed(modes)}."] if modes else []
        if self.environment["device"] == "cpu" and not any(seen.evidence.launches for seen in self):
            gaps.append("No Triton kernel was launched, so this says nothing of what runs on a GPU.")
        return self.unchecked or " ".join(gaps)

    def headline(self) -> str:
        """The faults in a sentence or two."""
        told = [
            f"{finding.kind}{f' at {finding.location}' if finding.location else ''}. {finding.summary}"
            for finding in self.faults
        ]
        failing = sum(bool(seen.faulty) for seen in self)
        if not told and failing:
            return f"{failing} of {len(self.measurements)} cases are faulty; check names the cause."
        all_clear = [] if told or self.unchecked else ["No fault was found."]
        return " ".join([*(f"Fault: {text}" for text in told), *all_clear, self._gaps()]).strip()

    def verdicts(self) -> display.Shown:
        return display.table(tables.verdicts(self.table))

    def evidence(self) -> display.Shown:
        return display.table(tables.evidence(self.measurements))

    def explanation(self) -> display.Shown:
        parts = [display.finding(finding_record(finding)) for finding in self.findings]
        if self.probes:
            skipped = [
                seen.tensors["y"].detail for seen in self.probes if seen.tensors["y"].verdict == "skipped"
            ]
            text = f"{len(self.probes) - len(skipped)} small probes ran as well."
            text += "".join(f" Skipped: {reason}." for reason in dict.fromkeys(skipped))
            verdict = self._gaps() if self.faults else self.headline()
            parts.append(display.paragraph(f"{verdict} {text}".strip()))
        return display.joined(parts)

    def _shown(self) -> display.Shown:
        legend = display.paragraph(
            "In brackets is the error ratio against float64, where 1 is the best possible."
        )
        return display.joined([self.verdicts(), legend, self.explanation()])

    def __repr__(self) -> str:
        return repr(self._shown())

    def _repr_html_(self) -> str:
        return self._shown().html
