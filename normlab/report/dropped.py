"""Findings about launches that the compiler lost, or could lose. They rest on its evidence alone."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from normlab.core.cases import Case
from normlab.core.evidence import AnalysedLaunch, AnalysisFailure, Cause
from normlab.core.finding import Finding, Kind, listed
from normlab.core.measurement import Measurement
from normlab.core.tracing import Line
from normlab.engine.compiled import Pair, dropped_launches
from normlab.report.dropped_causes import explain

# Each finding adds its own cause and remedy to these.
KERNEL_DROPPED = Kind(
    "kernel-dropped",
    cause="The compiler took the launch to write nothing that is used and removed it, so the caller gets "
    "an unwritten buffer.",
    remedy="",
)
ANALYSIS_FAILED = Kind(
    "analysis-failed", cause="torch could not work out which tensors the kernel writes.", remedy=""
)

Sighting = tuple[Pair, AnalysedLaunch]


def dropped_kernels(compiled: Measurement, eager: Measurement) -> list[str]:
    return _kernels(dropped_launches(compiled, eager))


def modes_of(pairs: list[Pair]) -> str:
    return listed(list(dict.fromkeys(compiled.case.mode for compiled, _ in pairs)))


def cause_of(launches: list[AnalysedLaunch]) -> Cause:
    """The cause that these launches share, with the culprits of them all."""
    causes = [launch.cause or Cause("unknown") for launch in launches]
    return Cause(causes[0].name, tuple(dict.fromkeys(name for cause in causes for name in cause.culprits)))


def dropped_kind(cause: Cause) -> Kind:
    words = explain(Cause("unknown") if cause.name == "harmless" else cause)
    remedy = f"{words.remedy} {words.upgrading}".strip()
    return replace(KERNEL_DROPPED, cause=f"{KERNEL_DROPPED.cause} {words.why}", remedy=remedy)


def failed_kind(cause: Cause) -> Kind:
    words = explain(cause)
    kind = replace(ANALYSIS_FAILED, cause=f"{ANALYSIS_FAILED.cause} {words.why}", remedy=words.remedy)
    if cause.name == "harmless":
        return replace(kind, severity="note")
    return replace(kind, cause=f"{kind.cause} torch 2.10 and older drop a launch whose analysis fails.")


def _kernels(launches: Iterable[AnalysedLaunch]) -> list[str]:
    return list(dict.fromkeys(launch.kernel for launch in launches))


def _by_cause(sightings: list[Sighting]) -> list[tuple[list[Pair], list[AnalysedLaunch]]]:
    groups: dict[str, list[Sighting]] = {}
    for pair, launch in sightings:
        groups.setdefault(cause_of([launch]).name, []).append((pair, launch))
    return [
        (list({pair[0].case: pair for pair, _ in group}.values()), [launch for _, launch in group])
        for group in groups.values()
    ]


def _swallowed(failure: AnalysisFailure) -> str:
    return f"torch's analysis of {failure.kernel} raised {failure.exception} at `{failure.source_line}`"


def _facts(failure: AnalysisFailure | None) -> dict[str, Any]:
    lines = [Line(failure.location, failure.source_line, "torch's analysis fails here")] if failure else []
    return {"swallowed": failure, "lines": tuple(lines)}


def finding_of_drop(launches: list[AnalysedLaunch], summary: str, case: Case, count: int = 1) -> Finding:
    """For launches with one cause. `summary` says that they were dropped, and what led to it is added."""
    first = launches[0]
    if first.failure:
        summary += f" Before that, {_swallowed(first.failure)}, and torch only logged it."
    else:
        summary += f" torch's analysis of {first.kernel} missed its write to {listed(first.missed)}."
    kind = dropped_kind(cause_of(launches))
    return replace(
        Finding.of(kind, summary, case, first.location, count),
        stage=first.removed_in,
        **_facts(first.failure),
    )


def _dropped_finding(spoiled: list[Pair], launches: list[AnalysedLaunch]) -> Finding:
    compiled, kernels = spoiled[0][0], _kernels(launches)
    summary = f"Eager launches {listed(kernels)}; the program generated in mode {modes_of(spoiled)} does not."
    if partly := [name for name in kernels if name in compiled.evidence.launches]:
        summary += f" It keeps another launch of {listed(partly)}."
    return finding_of_drop(launches, summary, compiled.case, len(spoiled))


def kernel_dropped(pairs: list[Pair]) -> list[Finding]:
    """One finding for each cause."""
    sightings = [(pair, launch) for pair in pairs for launch in dropped_launches(*pair)]
    return [_dropped_finding(*group) for group in _by_cause(sightings)]


def finding_of_failure(launches: list[AnalysedLaunch], modes: str, case: Case, count: int = 1) -> Finding:
    failure = next(launch.failure for launch in launches if launch.failure)
    summary = f"In mode {modes}, {_swallowed(failure)}. torch logged it and went on."
    kind = failed_kind(cause_of(launches))
    return replace(Finding.of(kind, summary, case, failure.location, count), **_facts(failure))


def _failed_finding(spoiled: list[Pair], launches: list[AnalysedLaunch]) -> Finding:
    return finding_of_failure(launches, modes_of(spoiled), spoiled[0][0].case, len(spoiled))


def analysis_failed(pairs: list[Pair]) -> list[Finding]:
    """Where the kernel was dropped as well, that finding tells this part of the story too."""
    told = {(launch.kernel, launch.cause) for pair in pairs for launch in dropped_launches(*pair)}
    sightings = [
        (pair, launch)
        for pair in pairs
        for launch in pair[0].evidence.analysed
        if launch.failure and (launch.kernel, launch.cause) not in told
    ]
    return [_failed_finding(*group) for group in _by_cause(sightings)]
