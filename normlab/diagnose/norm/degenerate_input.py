"""Takes away the one unusual thing about an input at an edge."""

from typing import Any

from normlab.core.cases import Case
from normlab.core.finding import Kind
from normlab.core.measurement import Measurement
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.trials import CURED_BY, Trials

KIND = Kind(
    "degenerate-input",
    cause="An edge case takes a path that the general formula does not cover.",
    remedy="Never divide by a weight or by a bare variance, and return zeros for dw and db when there are "
    "no rows.",
    names_a_place=True,
)


def probes(trials: Trials) -> list[Case]:
    base = trials.base
    constant_rows = [base.but(constant_row=True, mean=mean) for mean in (0.0, 3.0)]
    return [
        base.but(zero_weight=True),
        *constant_rows,
        base.but(shape=(base.rows, 1)),
        base.but(shape=(0, base.width)),
    ]


def _fails_on_constant_rows(trials: Trials) -> bool:
    return any(trials.run(case).faulty for case in probes(trials) if case.input.constant_row)


def explain(failure: Measurement, trials: Trials) -> Explanation | None:
    case, base = failure.case, trials.base
    edges: list[tuple[bool, str, dict[str, Any]]] = [
        (case.input.zero_weight, "a weight of exactly 0", {"zero_weight": False}),
        (case.input.constant_row, "a constant row", {"constant_row": False}),
        (case.width == 1, "width 1", {"shape": (case.rows, base.width)}),
        # Among thousands of rows of two values in 16 bits, some are constant by chance.
        (case.width == 2 and _fails_on_constant_rows(trials), "a constant row", {"shape": base.shape}),
        (case.rows == 0, "no rows", {"shape": (base.rows, case.width)}),
    ]
    for present, edge, without in edges:
        if present and failure.faulty and trials.cures(failure, **without):
            return Explanation(f"It needs {edge}, and is gone without.")
    return None


def _divides_by_the_weight(trials: Trials) -> bool:
    plain, at_zero = trials.run(trials.base), trials.run(trials.base.but(zero_weight=True))
    spoiled = [name for name in at_zero.faulty if name in plain.gradients]
    return any(at_zero.tensors[name].excess > CURED_BY * plain.tensors[name].excess for name in spoiled)


def _explain_small_weights(failure: Measurement, trials: Trials) -> Explanation | None:
    """Such a backward fails wherever a random weight is small, which would pass for many separate faults."""
    if not failure.faulty or set(failure.faulty) - set(failure.gradients):
        return None
    if not _divides_by_the_weight(trials) or trials.cures(failure, zero_weight=False):
        return None
    # The layout goes too, since an expanded dy and a weight of 1 leave no dx to compare with.
    if not trials.cures(failure, unit_parameters=True, zero_weight=False, layout=None):
        return None
    return Explanation(
        "It is gone with a weight of 1 and a bias of 0, and a weight of 0 spoils the gradients, as when "
        "backward rebuilds x from y."
    )


DETECTOR = Detector(KIND, explain, probes)
OF_SMALL_WEIGHTS = Detector(KIND, _explain_small_weights)
