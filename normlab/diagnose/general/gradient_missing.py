"""Finds the gradients that never come back.

This comes before the detectors, which then leave those gradients out. Otherwise every control would fail.
"""

from normlab.core.finding import Finding, Kind, listed
from normlab.core.measurement import Reason
from normlab.diagnose.trials import Trials

KIND = Kind(
    "gradient-missing",
    cause="The backward returns None for an input that the result depends on, so that input silently never "
    "trains.",
    remedy="Return that gradient.",
)
_IF_MEANT = " If the input is a constant, set requires_grad in the example on only the tensors that train."


def settle(trials: Trials) -> list[Finding]:
    plain = trials.run(trials.base)
    missing = plain.because(Reason.MISSING)
    if not missing:
        return []
    trials.settled.update(missing)
    others = [name for name in plain.gradients if name not in missing]
    summary = f"With {plain.case}, nothing comes back for {listed(missing)}"
    summary += (
        f", though it does for {listed(others)}." if others else ", though the output requires gradients."
    )
    kind = Kind(KIND.name, KIND.cause, KIND.remedy + _IF_MEANT * bool(plain.case.reference))
    return [Finding.of(kind, summary, plain.case)]
