"""The elements that are furthest off."""

import numpy as np
import pandas as pd

from normlab.core.measurement import Measurement
from normlab.report.results import Results
from normlab.session.limits import MAX_ELEMENTS_BROUGHT_BACK
from normlab.studies.judging import judge, tensors


def _tensor_to_show(results: Results) -> tuple[Measurement, str] | None:
    """The worst one in the first fault's case. Only where there is no fault will the first output do."""
    cases = [finding.case for finding in results.faults] + [each.case for each in results if each.faulty]
    for case in (case for case in cases if case.elements <= MAX_ELEMENTS_BROUGHT_BACK):
        measurement = judge([case]).one()
        faulty = {name: measurement.tensors[name] for name in measurement.faulty}
        if excesses := {name: tensor.excess for name, tensor in faulty.items() if tensor.elements}:
            return measurement, max(excesses, key=excesses.__getitem__)
    sound = [
        each for each in results if each.first.elements and each.case.elements <= MAX_ELEMENTS_BROUGHT_BACK
    ]
    return (sound[0], next(iter(sound[0].tensors))) if sound and not cases else None


def worst_elements(results: Results, count: int = 6) -> pd.DataFrame:
    """Of the tensor at fault, or else of the output. It is empty for a fault that lies in no element."""
    chosen = _tensor_to_show(results)
    if not chosen:
        return pd.DataFrame()
    measurement, name = chosen
    values = tensors(measurement)
    got, true = (values[key].double().numpy() for key in (name, f"{name}_reference"))
    errors = np.where(np.isfinite(true), np.abs(got - true), 0)
    furthest = np.argsort(errors, axis=None)[::-1][:count]  # NaN sorts as the largest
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
