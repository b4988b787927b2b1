"""Sums up a compiled call and its eager twin in one outcome, for a cell of the map of releases."""

from collections.abc import Iterable
from typing import Any

from normlab.core.finding import listed
from normlab.core.measurement import Measurement, Reason, Role
from normlab.core.outcomes import Outcome
from normlab.engine.compiled import (
    Pair,
    dropped_launches,
    loses_a_weight,
    newly_overwritten,
    spoiled_by_compiling,
)
from normlab.report.dropped import dropped_kernels
from normlab.report.overwriting import described, gravest

Summary = dict[str, Any]


def summary(outcome: Outcome, detail: str = "", passes: Iterable[str] = (), location: str = "") -> Summary:
    return {"outcome": outcome.value, "detail": detail, "pass": listed(passes), "location": location}


def _of_tensors(outcome: Outcome, measurement: Measurement, names: tuple[str, ...]) -> Summary:
    first = measurement.tensors[names[0]]
    passes = ("backward" if measurement.tensors[name].role == Role.GRADIENT else "forward" for name in names)
    detail = f"{names[0]}: {first.detail}" if first.verdict in ("wrong", "unwritten") else first.detail
    return summary(outcome, detail, passes, first.location or "")


def _unjudged(measurement: Measurement) -> tuple[str, ...]:
    unjudged = measurement.having("skipped", "crashed")
    return tuple(name for name in unjudged if name not in measurement.because(Reason.NOT_COMPILED))


def _kept_from_the_compiler(pair: Pair) -> str:
    compiled, eager = pair
    traced = {launch.kernel for launch in compiled.evidence.analysed}
    untraced = listed(kernel for kernel in eager.evidence.launches if kernel not in traced)
    why = next(iter(compiled.evidence.graph_breaks), "no reason was given")
    return untraced and f"{untraced} stayed out of the compiler: {why}"


def _of_weights(pair: Pair, swallowed: list[str]) -> Summary:
    changed, donations = newly_overwritten(pair), gravest(pair[0].evidence.donations)
    detail = "; ".join([listed(changed or map(described, donations)), *swallowed])
    location = next((each.launch.location for each in donations if each.launch), "")
    return summary(Outcome.OVERWRITTEN if changed else Outcome.AT_RISK, detail, ["backward"], location)


def _outcome(pair: Pair) -> Summary:
    compiled, eager = pair
    failures = compiled.evidence.analysis_failures
    swallowed = list(dict.fromkeys(f"{each.location}: {each.exception}" for each in failures))
    if dropped := dropped_launches(compiled, eager):
        kernels = dropped_kernels(compiled, eager)
        passes = ["forward" if set(kernels) & set(eager.evidence.forward_launches) else "backward"]
        return summary(
            Outcome.DROPPED, "; ".join([", ".join(kernels), *swallowed]), passes, dropped[0].location
        )
    if names := eager.having("raised") + _unjudged(eager):
        return _of_tensors(Outcome.NOT_RUN, eager, names)
    if not eager.evidence.launches:
        return summary(Outcome.NOT_RUN, "it launches no Triton kernel on this device")
    if names := _unjudged(compiled):
        return _of_tensors(Outcome.NOT_RUN, compiled, names)
    if loses_a_weight(pair):
        return _of_weights(pair, swallowed)
    if names := spoiled_by_compiling(pair):
        return _of_tensors(Outcome.WRONG, compiled, names)
    if names := compiled.having("raised"):
        return _of_tensors(Outcome.RAISED, compiled, names)
    if names := eager.faulty:
        return _of_tensors(Outcome.WRONG_IN_EAGER, eager, names)
    if failures:
        return summary(Outcome.ANALYSIS_FAILED, "; ".join(swallowed), location=failures[0].location)
    outcome = Outcome.CORRECT if compiled.evidence.lowered else Outcome.NOT_COMPILED
    return summary(outcome, _kept_from_the_compiler(pair))


def outcome_of(pair: Pair) -> Summary:
    failures = pair[0].evidence.analysis_failures
    return _outcome(pair) | {"swallowed": failures[0].record if failures else None}
