"""A closer look at a check's first fault. Each view is None where it has nothing to show."""

import linecache
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from normlab.core.cases import Case
from normlab.core.errors import JobFailed, NotApplicable, UsageError
from normlab.core.finding import Finding
from normlab.core.measurement import Measurement
from normlab.core.privacy import public_path
from normlab.params import notebook
from normlab.report import display, probe_plots, source, tables
from normlab.report.canvas import Picture
from normlab.report.error_plots import histograms
from normlab.report.results import Results
from normlab.session.limits import MAX_ELEMENTS_BROUGHT_BACK
from normlab.session.session import shared_session
from normlab.studies.judging import judge
from normlab.worker.jobs import Writers

TRACING_SECONDS = 10.0
MOST_TRACED_ELEMENTS = 2**20


def _failing_tensor(cases: list[Case]) -> tuple[Measurement, str] | None:
    """The worst one in the first of the cases that has a faulty tensor."""
    for case in (case for case in cases if case.elements <= MAX_ELEMENTS_BROUGHT_BACK):
        measurement = judge([case]).one()
        faulty = {name: measurement.tensors[name] for name in measurement.faulty}
        if excesses := {name: tensor.excess for name, tensor in faulty.items() if tensor.elements}:
            return measurement, max(excesses, key=excesses.__getitem__)
    return None


def _failing_cases(results: Results) -> list[Case]:
    return [finding.case for finding in results.faults] + [each.case for each in results if each.faulty]


def _first_output(results: Results) -> tuple[Measurement, str] | None:
    fits = (
        each for each in results if each.first.elements and each.case.elements <= MAX_ELEMENTS_BROUGHT_BACK
    )
    return next(((each, next(iter(each.tensors))) for each in fits), None)


def _tensor_to_show(results: Results) -> tuple[Measurement, str] | None:
    """Only where there is no fault will the first output do."""
    cases = _failing_cases(results)
    return _failing_tensor(cases) if cases else _first_output(results)


def tensors(source: Results | Finding | Measurement | Case) -> dict[str, Any]:
    """A case's inputs and results as CPU tensors, and `y_reference` and so on in float64.

    Of results, it is the first fault's case that has a wrong tensor, or else the first that ran. With neither
    within the limit on elements, there are none.
    """
    import torch

    if isinstance(source, Results):
        if not (chosen := _tensor_to_show(source) or _first_output(source)):
            return {}
        source = chosen[0]
    case = source.case if isinstance(source, Finding | Measurement) else source
    if not isinstance(case, Case):
        raise UsageError("tensors takes results, a finding, a measurement or a case")
    shared_session().prepare([case])
    arrays = shared_session().tensors(case)
    return {
        name: torch.from_numpy(array.values).to(getattr(torch, array.dtype)) for name, array in arrays.items()
    }


def _values(measurement: Measurement, name: str) -> tuple[np.ndarray, np.ndarray] | None:
    arrays = shared_session().tensors(measurement.case)
    names = name, f"{name}_reference"
    if not all(each in arrays for each in names):
        return None
    got, true = (arrays[each].values for each in names)
    got, true = (each.astype(np.promote_types(each.dtype, float)) for each in (got, true))
    return (got, true) if got.shape == true.shape else None


def worst_elements(results: Results, count: int = 6) -> pd.DataFrame:
    """Of the tensor at fault, or else of the output. It is empty for a fault that lies in no element."""
    chosen = _tensor_to_show(results)
    if not chosen or not (values := _values(*chosen)):
        return pd.DataFrame()
    (measurement, name), (got, true) = chosen, values
    errors = probe_plots.absolute_errors(got, true)
    furthest = np.argsort(errors, axis=None)[::-1][:count]
    places = [np.unravel_index(index, errors.shape) for index in furthest]
    return pd.DataFrame(
        {
            "case": str(measurement.case),
            "element": f"{name}[{', '.join(map(str, place))}]",
            "value": f"{got[place]:.8g}",
            "true value": f"{true[place]:.8g}",
            "error": errors[place],
        }
        for place in places
    )


def nearest_cases(results: Results) -> display.Shown | None:
    """For each fault, the smallest case that shows it, and below that the nearest one that is right."""
    rows = []
    for finding in results.faults:
        if finding.passing:
            failing, passing = judge([finding.case]), judge([finding.passing])
            unseen = f", but {finding.kind}" * failing.one().is_right  # a stray load need spoil no result
            rows.append(
                (finding.kind, "smallest failing", finding.case, tables.summed_up(failing.table) + unseen)
            )
            rows.append((finding.kind, "nearest passing", finding.passing, tables.summed_up(passing.table)))
    return (
        display.table(pd.DataFrame(rows, columns=["fault", "case", "called with", "result"]))
        if rows
        else None
    )


def _texts_of(file: str) -> list[str]:
    if file == "notebook_cell.py":
        return [cell.source for cell in reversed(notebook.cells())]
    namesakes = [each for each in shared_session().loaded_files if each.endswith(file.rpartition("/")[2])]
    linecache.checkcache()
    return ["".join(linecache.getlines(each)) for each in namesakes if public_path(each) == file]


def marked_source(results: Results) -> display.Shown | None:
    """The functions that have a suspect line, or a path that no case took."""
    suspects = [line for finding in results.faults for line in finding.lines]
    listings = source.marked(suspects, results.unreached, _texts_of)
    shown = display.joined([display.paragraph(source.LEGEND), *listings])
    return None if not listings else shown if suspects else shown.folded("The paths that were not taken")


def _most_telling(results: Results) -> tuple[Measurement, str] | None:
    """The smallest case seldom shows a pattern, so the user's own comes first, and then a larger probe."""
    fitting = [
        each.case
        for each in results.probes
        if each.faulty
        and each.case.rows <= probe_plots.MOST_ROWS
        and each.case.width <= probe_plots.MOST_COLUMNS
    ]
    fitting.sort(key=lambda case: (len(case.input.words() + case.usage.words()), -case.elements))
    return _failing_tensor(
        [each.case for each in results if each.faulty] + fitting[:1] + _failing_cases(results)
    )


def fault_histograms(results: Results) -> Picture:
    """The errors of the cases that were asked for, and of a failing probe if those are all right."""
    shown, chosen = list(results), _most_telling(results)
    if chosen and not any(each.faulty for each in results):
        # A probe may leave out a backward that the target lacks, which is not worth a label.
        shown.append(replace(chosen[0], case=chosen[0].case.but(backward=shown[0].case.backward)))
    return histograms(replace(results, measurements=shown), unit="spacings")


def fault_map(results: Results) -> Picture | None:
    """Where a failing case's errors lie, under the tiles that the kernel's programs store."""
    chosen = _most_telling(results)
    if not chosen or not (values := _values(*chosen)):
        return None
    (measurement, name), writers = chosen, None
    if measurement.case.elements <= MOST_TRACED_ELEMENTS:
        with suppress(JobFailed, NotApplicable):
            writers = shared_session().remembered(Writers(measurement.case.in_eager(), name, TRACING_SECONDS))
    return probe_plots.element_errors(measurement, name, *values, writers, results.environment)
