"""From a target's cases to its findings: probe, attribute each failure to one cause, and shrink."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from normlab.core.cases import Case, Formula, Recipe, shape_text
from normlab.core.finding import Finding, Kind, symptom
from normlab.core.measurement import Measurement
from normlab.diagnose import compiling, dropped
from normlab.diagnose.detectors import DETECTORS
from normlab.diagnose.general import input_overwritten, unrepeatable
from normlab.diagnose.norm import convention
from normlab.diagnose.script import reproduction
from normlab.diagnose.shrinking import shrink
from normlab.diagnose.trials import PROBE_SHAPE, Trials
from normlab.session.process import JobFailed
from normlab.session.session import Session

UNEXPLAINED = Kind(
    "unexplained",
    cause="None of the known kinds fits.",
    remedy="Start from the small case, and look at where the errors lie with normlab.tensors(finding.case).",
)
REFUSED = Kind(
    "refused",
    cause="The target does not support this input or mode. Raising is safer than a wrong answer.",
    remedy="None is needed, unless you rely on it.",
    severity="note",
)
CLEARLY = 2  # a shrunk case must be this far past the limit, so that it fails on other hardware too
MAX_CRASHES = 3  # each costs a new worker, and perhaps a whole time limit


@dataclass
class Investigation:
    findings: list[Finding] = field(default_factory=list)
    probes: list[Measurement] = field(default_factory=list)


def _is_suspect(seen: Measurement) -> bool:
    return bool(seen.faulty or seen.evidence.overwritten or seen.having("raised"))


def _explanation(detector: Any, failure: Measurement, trials: Trials) -> str | None:
    try:
        return detector.explain(failure, trials)
    except JobFailed:  # the target broke during the experiment, which then proves nothing
        return None


def _attribute(failure: Measurement, trials: Trials) -> tuple[Any, str] | None:
    for detector in DETECTORS:
        if seen := _explanation(detector, failure, trials):
            return detector, seen
    return None


def _is_clear(seen: Measurement) -> bool:
    return any(seen.tensors[name].excess > CLEARLY or seen.tensors[name].far_off for name in seen.faulty)


def _as_an_example(seen: Measurement) -> tuple[bool, bool, int]:
    """Sorts a clear, ordinary and small failure first."""
    return not _is_clear(seen), seen.case.width < 3 or not seen.case.rows, seen.case.elements


def _clue(failure: Measurement, trials: Trials) -> str:
    plain = trials.base.but(dtype=failure.case.dtype)
    outcome = "passes" if trials.passes(plain, failure.faulty) else "fails too"
    return f"No experiment singled out a cause. Normal input of shape {shape_text(plain.shape)} {outcome}."


def _finding(detector: Any, failures: list[tuple[Measurement, str]], trials: Trials) -> Finding:
    def still_fails(case: Case) -> bool:
        seen = trials.run(case)
        shows = _is_clear(seen) if failure.faulty else _is_suspect(seen)
        return shows and (_attribute(seen, trials) or (None,))[0] is detector

    failure = min((seen for seen, _ in failures), key=_as_an_example)
    # State is spoiled by whatever ran before, and every further crash costs a worker.
    is_fragile = detector is unrepeatable or failure.having("crashed") or failure.case.elements > 2**27
    smallest = failure if is_fragile else trials.run(shrink(failure.case, still_fails))
    shown = _explanation(detector, smallest, trials) if detector else _clue(smallest, trials)
    kind = detector.KIND if detector else UNEXPLAINED
    others = [seen for _, seen in failures if seen != shown and kind.names_a_place]
    opening = symptom(smallest) if smallest.faulty or smallest.having("raised") else f"With {smallest.case}:"
    summary = " ".join(
        [opening, shown or failures[0][1], *(f"In another case: {seen}" for seen in dict.fromkeys(others))]
    )
    return Finding.of(kind, summary, smallest.case, count=len(failures))


def _eager_findings(measurements: list[Measurement], trials: Trials) -> list[Finding]:
    by_cause: dict[Any, list[tuple[Measurement, str]]] = {}
    for failure in filter(_is_suspect, measurements):
        detector, seen = _attribute(failure, trials) or (None, "")
        if detector or failure.faulty:
            by_cause.setdefault(detector, []).append((failure, seen))
        if (
            failure.evidence.overwritten
            and detector is not input_overwritten
            and not failure.having("crashed")
        ):
            by_cause.setdefault(input_overwritten, [])
    unexplained = by_cause.pop(None, [])
    # A tensor that a known cause spoils on plain input is bound to fail controls everywhere else.
    accounted = {
        name
        for each in by_cause.values()
        for seen, _ in each
        if seen.case == trials.base
        for name in seen.faulty
    }
    if trials.base.formula != Formula():  # its backward is seldom the exact derivative of its own formula
        accounted |= {"dx", "dw"}
    if unexplained := [each for each in unexplained if not set(each[0].faulty) <= accounted]:
        by_cause[None] = unexplained
    findings = [_finding(detector, failures, trials) for detector, failures in by_cause.items() if failures]
    if by_cause.get(input_overwritten) == []:  # every case that shows it has another fault as well
        first = next(seen for seen in measurements if seen.evidence.overwritten)
        summary = f"With {first.case}: The call changed {', '.join(first.evidence.overwritten)}."
        findings.append(Finding.of(input_overwritten.KIND, summary, first.case))
    explained = {seen.case for each in by_cause.values() for seen, _ in each}
    return findings + _refusals([seen for seen in measurements if seen.case not in explained])


def _refusals(measurements: list[Measurement]) -> list[Finding]:
    by_reason: dict[str, list[Measurement]] = {}
    for seen in measurements:
        if seen.having("raised") and not seen.faulty:
            by_reason.setdefault(seen.tensors[seen.having("raised")[0]].detail[:40], []).append(seen)
    return [
        Finding.of(REFUSED, symptom(each[0]), each[0].case, count=len(each)) for each in by_reason.values()
    ]


def _compiled_findings(pairs: list[compiling.Pair], eager: list[Finding]) -> list[Finding]:
    findings = compiling.compiler_findings(pairs)
    only_compiled = [
        compiled
        for compiled, twin in pairs
        if compiled.faulty and not twin.faulty and not dropped.dropped_kernels(compiled, twin)
    ]
    # An eager fault near the limit may cross it only when compiled.
    has_cause = any(finding.severity == "fault" for finding in eager)
    if new := [seen for seen in only_compiled if not has_cause or _is_clear(seen)]:
        varies = any(figures.unrepeatable for figures in new[0].tensors.values())
        summary = f"{symptom(new[0])} It is right in eager, and no launch is missing."
        findings.append(
            Finding.of(unrepeatable.KIND if varies else UNEXPLAINED, summary, new[0].case, count=len(new))
        )
    return findings + _refusals([compiled for compiled, twin in pairs if not twin.having("raised")])


def pairs_of(session: Session, measurements: list[Measurement]) -> list[compiling.Pair]:
    compiled = [seen for seen in measurements if seen.case.mode != "eager"]
    return [(seen, session.measure(seen.case.but(mode="eager", memory="poison"))) for seen in compiled]


def _bench_for(
    session: Session, eager: list[Measurement], huge: bool, on_run: Callable[[], Any]
) -> Trials | None:
    working = [seen.case for seen in eager if seen.ran]
    if not working:
        return None
    dtypes = tuple(dict.fromkeys(case.dtype for case in working))
    base = working[0].but(shape=PROBE_SHAPE, input=Recipe(), repeat=False, memory="poison")
    # fp32 shows the smallest departures. A target may insist on its own dtype, or its own width.
    own_width = base.but(shape=(PROBE_SHAPE[0], working[0].width))
    choices = [each.but(dtype=dtype) for each in (base, own_width) for dtype in ("fp32", dtypes[-1])]
    return Trials(
        session,
        next((case for case in choices if session.measure(case.but(repeat=True)).ran), working[0]),
        dtypes,
        huge,
        on_run,
    )


def _run_probes(trials: Trials) -> list[Measurement]:
    probes: list[Measurement] = []
    for case in dict.fromkeys([trials.base, *(case for each in DETECTORS for case in each.probes(trials))]):
        reason = trials.session.too_large(case)
        if sum(bool(seen.having("crashed")) for seen in probes) >= MAX_CRASHES:
            reason = f"{MAX_CRASHES} probes had already crashed"
        probes.append(Measurement.without_result(case, "skipped", reason) if reason else trials.run(case))
    if not trials.session.has_gpu:
        reason = "index limits, like races, show only on a GPU"
        probes.append(
            Measurement.without_result(trials.base.but(shape=(2**16, trials.base.width)), "skipped", reason)
        )
    return probes


def _shrunk_compiled(finding: Finding, trials: Trials) -> Finding:
    """Each try is a compile, so there is just one."""
    small = finding.case.but(shape=(2, 8), input=Recipe())
    found = compiling.compiler_findings(pairs_of(trials.session, [trials.run(small)]))
    return replace(finding, case=small) if any(each.kind == finding.kind for each in found) else finding


def investigate(
    session: Session,
    measurements: list[Measurement],
    huge: bool = False,
    on_run: Callable[[], Any] = lambda: None,
) -> Investigation:
    """`measurements` are those of one target."""
    pairs = pairs_of(session, measurements)
    eager = [seen for seen in measurements if seen.case.mode == "eager"] + [twin for _, twin in pairs]
    eager = list({seen.case: seen for seen in eager}.values())
    trials = _bench_for(session, eager, huge, on_run)
    if trials is None:
        crashed = [seen for seen in eager if seen.faulty]
        unexplained = [
            Finding.of(UNEXPLAINED, symptom(seen), seen.case, count=len(crashed)) for seen in crashed[:1]
        ]
        return Investigation(unexplained + _refusals(eager))

    findings = []
    if other := convention.identify(trials):
        formula, shown = other
        summary = f"{symptom(trials.run(shown))} y fits {convention.in_words(formula, shown)}, to rounding."
        findings.append(
            Finding.of(convention.KIND, summary, shown, count=max(1, sum(bool(m.faulty) for m in eager)))
        )
        trials.base = trials.base.but(formula=formula)
        eager = [trials.run(seen.case.but(formula=formula, repeat=False)) for seen in eager]
    probes = _run_probes(trials) + [trials.run(case) for case in convention.probes(trials)[:-1]]
    findings += _eager_findings(probes + eager, trials)
    for finding in _compiled_findings(pairs, findings):
        is_compilers = finding.kind in (dropped.KERNEL_DROPPED.name, dropped.ANALYSIS_FAILED.name)
        findings = [_shrunk_compiled(finding, trials), *findings] if is_compilers else [*findings, finding]

    def with_script(finding: Finding) -> Finding:
        case = finding.case.but(formula=Formula())
        script = (
            reproduction(finding, session.measure(finding.case), session)
            if finding.severity == "fault"
            else None
        )
        return replace(finding, script=script, case=case)

    return Investigation(
        sorted(map(with_script, findings), key=lambda each: each.severity != "fault"), probes
    )
