"""What `judge` and `check` give back."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd

from normlab.core.errors import UsageError
from normlab.core.finding import Finding, listed
from normlab.core.measurement import Measurement
from normlab.core.tested import untested
from normlab.core.tracing import Line
from normlab.core.variety import Trial
from normlab.params.notebook import planted_kinds
from normlab.report import display, gaps, tables, wording
from normlab.report.records import case_record, finding_record, measurement_records
from normlab.report.symptoms import symptom


@dataclass
class Results:
    measurements: list[Measurement]
    findings: list[Finding]
    environment: dict[str, Any]
    probes: list[Measurement] = field(default_factory=list)  # the small extra cases of `check`
    call: str | None = None  # how `check` called the target
    allowed: tuple[str, ...] = ()  # the kinds of fault that count as notes
    requires_gradients: bool = False
    strict: bool = True  # whether `assert_ok` fails on a requested case that has no verdict
    tried: str = ""  # the sizes, values and configs that were generated, as a sentence
    trials: tuple[Trial, ...] = ()  # the same, with how many probes passed and failed
    unreached: tuple[Line, ...] = ()  # the paths through its kernels that no traced case took
    scope: str = ""  # how much of a model was compiled, as a sentence
    further_gaps: list[str] = field(default_factory=list)  # those that the measurements do not show

    @cached_property
    def table(self) -> pd.DataFrame:
        """Tidy: a row for each tensor of each case."""
        return pd.DataFrame(measurement_records(self.measurements))

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "fault"]

    @property
    def planted(self) -> list[str]:
        """The demonstrations: specimens, and a cell's kernel that has just the faults that it marks."""

        def is_planted(name: str) -> bool:
            kinds = {finding.kind for finding in self.faults if finding.case.name == name}
            return name.startswith(wording.SPECIMEN_PREFIX) or bool(kinds and kinds == planted_kinds(name))

        return list(filter(is_planted, dict.fromkeys(each.case.name for each in self)))

    def __iter__(self) -> Iterator[Measurement]:
        return iter(self.measurements)

    def where(self, **wanted: Any) -> "Results":
        """The cases whose fields, such as target, mode or dtype, have these values."""

        def matches(measurement: Measurement) -> bool:
            return all(
                value in (getattr(measurement.case, key), case_record(measurement.case)[key])
                for key, value in wanted.items()
            )

        return replace(
            self, measurements=list(filter(matches, self.measurements)), findings=[], probes=[], allowed=()
        )

    def failing(self) -> "Results":
        """The cases that are faulty, or that raised."""
        failing = [each for each in self if each.faulty or each.having("raised")]
        return replace(self.where(), measurements=failing)

    def one(self, **wanted: Any) -> Measurement:
        found = self.where(**wanted).measurements
        if len(found) != 1:
            raise UsageError(f"{len(found)} cases match {wanted}; name fields that pick exactly one")
        return found[0]

    @property
    def unchecked(self) -> str:
        """Why there is no verdict on the target as a whole, if there is none."""
        working = [each for each in self if each.ran]
        if not working:
            return (
                f"The target ran on no case: {self.measurements[0].first.detail}."
                if self.measurements
                else ""
            )
        raised = [[name for name in each.gradients if name in each.having("raised")] for each in working]
        if all(raised):
            return f"The backward ran on no case: {working[0].tensors[raised[0][0]].detail}."
        return ""

    @property
    def unjudged(self) -> list[str]:
        """The gaps that a strict check does not accept: requested modes, dtypes and gradients."""
        return gaps.unjudged(self.measurements, self.requires_gradients)

    @property
    def gaps(self) -> list[str]:
        """A sentence for each thing that was not judged."""
        own = gaps.of_cases(self.measurements, self.environment["device"] != "cpu", self.requires_gradients)
        return list(dict.fromkeys(untested(self.environment) + own + self.further_gaps))

    @property
    def _allowed_faults(self) -> list[str]:
        return [finding.kind for finding in self.findings if finding.kind in self.allowed]

    def verdict(self, name: str = "") -> str:
        """In a sentence or two."""
        if self.faults:
            count = f"{len(self.faults)} faults were" if len(self.faults) > 1 else "A fault was"
            return f"{count} found{f' in {name}' * bool(name)}: {listed(each.kind for each in self.faults)}."
        failing = sum(bool(each.faulty) for each in self)
        no_fault = f"No fault was found in {name}" if name else "No fault was found"
        if self.unchecked:
            return self.unchecked
        if self.unjudged and not failing:
            return f"Part of {name or 'it'} has no verdict, and the rest has no fault."
        if self._allowed_faults:
            return f"{no_fault} besides {listed(self._allowed_faults)}, which is allowed."
        if failing:
            return f"{failing} of {len(self.measurements)} cases are faulty; check names the cause."
        return f"{no_fault}. {self.scope}".strip() if self.measurements else "There are no cases."

    def headline(self) -> str:
        """The faults, or that there are none, and then what was left out."""
        told = [
            f"Fault: {finding.kind}{f' at {finding.location}' if finding.location else ''}. {finding.summary}"
            for finding in self.faults
        ]
        if told:
            return " ".join([*told, *self.unjudged])
        return " ".join([self.verdict(), *([] if self.unchecked else self.gaps)])

    def assert_ok(self) -> None:
        """For a test. It fails on a fault, and where a requested mode, dtype or gradient went unjudged."""
        __tracebackhide__ = True
        problems = [repr(display.finding(finding_record(finding))) for finding in self.faults]
        if not problems and not self._allowed_faults:
            problems = [symptom(each) for each in self if each.faulty]
        problems += self.unjudged if self.strict or self.unchecked else []
        problems += [] if self.measurements or self.call else [self.verdict()]
        if problems:
            raise AssertionError("\n\n".join(problems))

    def verdicts(self) -> display.Shown:
        return display.table(tables.verdicts(self.table))

    def evidence(self) -> display.Shown:
        return display.table(tables.evidence(self.measurements))

    def _strength(self) -> str:
        passed = [row for each in self for row in each.tensors.values() if row.verdict == "ok"]
        weakest = max((row.sensitivity or 0 for row in passed), default=0)
        return f"An error of {weakest:.2g} of its size would have failed any tensor that passed." * bool(
            weakest
        )

    def _findings(self) -> list[display.Shown]:
        """A target may refuse inputs in many places, so those take one line."""
        refusals = [each for each in self.findings if each.kind == "refused"]
        parts = [display.finding(finding_record(each)) for each in self.findings if each.kind != "refused"]
        if refusals:
            count = sum(each.cases_spoiled for each in refusals)
            told = f"Note: refused {count} case{'s' * (count > 1)}, which is no fault. {refusals[0].summary}"
            told += f" It refuses in {len(refusals)} ways in all." * (len(refusals) > 1)
            parts.append(display.paragraph(told))
        return parts

    def _opening(self) -> list[display.Shown]:
        if self.call is None:
            return []
        return [
            display.paragraph(
                " ".join([self.verdict(), *[self.unchecked] * bool(self.faults)]).strip(), strong=True
            )
        ]

    def _left_out(self) -> list[display.Shown]:
        if self.call is None or self.unchecked:
            return []
        ran = 0 if self.scope else sum(each.ran for each in self.probes)
        told = " ".join(
            filter(
                None,
                [
                    self._strength(),
                    f"{ran} probes ran as well." * bool(ran),
                    self.scope * bool(self.faults),
                    self.tried,
                ],
            )
        )
        return [*[display.paragraph(told)] * bool(told), display.bullets("This was left out:", self.gaps)]

    def explanation(self) -> display.Shown:
        return display.joined([*self._opening(), *self._findings(), *self._left_out()])

    def _shown(self) -> display.Shown:
        legend = display.paragraph(wording.legend(measurement_records(self)))
        call = [display.paragraph(f"Called as {self.call}.")] if self.call else []
        return display.joined(
            [*self._opening(), *self._findings(), *call, self.verdicts(), legend, *self._left_out()]
        )

    def __repr__(self) -> str:
        return repr(self._shown())

    def _repr_html_(self) -> str:
        return self._shown().html
