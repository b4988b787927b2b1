"""From a target's cases to its findings, phase by phase."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from normlab.core.cases import IN_A_MODEL, OTHER_NUMBERS, Case
from normlab.core.errors import USE_A_REFERENCE, JobFailed, UsageError
from normlab.core.finding import Finding, listed, symptom
from normlab.core.measurement import Measurement, Reason
from normlab.core.profile import Profile
from normlab.core.variety import Search
from normlab.diagnose import compiling, crossing, dropped, eager, gaps, miscompiled, overwriting, raising
from normlab.diagnose.detectors import detectors_for
from normlab.diagnose.dropped import Pair
from normlab.diagnose.general import gradient_missing, out_of_bounds
from normlab.diagnose.generated import Generated, generate, lab_for, with_smallest_case
from normlab.diagnose.known_faults import KnownFaults
from normlab.diagnose.norm import convention
from normlab.diagnose.script import reproducer
from normlab.diagnose.trials import Trials
from normlab.session.session import Session
from normlab.worker.jobs import Describe


@dataclass
class Investigation:
    findings: list[Finding] = field(default_factory=list)
    probes: list[Measurement] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    profile: Profile | None = None  # None for a target that could not even be set up
    measurements: list[Measurement] = field(default_factory=list)
    generated: Generated = field(default_factory=Generated)


def pairs_of(session: Session, measurements: list[Measurement]) -> list[Pair]:
    compiled = [each for each in measurements if each.case.mode != "eager"]
    return [(each, session.measure(each.case.in_eager())) for each in compiled]


def _profile(session: Session, case: Case) -> Profile | None:
    try:
        return session.remembered(Describe(case))
    except JobFailed:
        return None


def _base(session: Session, working: list[Case], profile: Profile) -> Case:
    """The first of the op's small cases that the target runs."""
    first = [case for case in working if case.input == working[0].input]
    profile = _profile(session, next((case for case in first if case.dtype == "fp32"), first[-1])) or profile
    candidates = (case.but(repeat=False, memory="poison", autotune=False) for case in profile.bases)
    # Two calls, so that what is wrong in the very first one only is on record.
    return next(
        (case for case in candidates if session.measure(case.but(repeat=True, autotune=True)).ran), working[0]
    )


def _without_eager_result(measurements: list[Measurement]) -> list[Finding]:
    """Nothing can be varied, but a wrong result or a crash is still a fault."""
    failures = [each for each in measurements if each.faulty]
    summaries = (
        f"{symptom(each)} {eager.places(each)} {raising.printed_by(each)}".strip() for each in failures
    )
    findings = [
        Finding.of(eager.UNEXPLAINED, summary, failure.case, count=len(failures))
        for failure, summary in zip(failures[:1], summaries, strict=False)
    ]
    in_eager = [each for each in measurements if each.case.mode == "eager"]
    return findings + raising.raised_findings(in_eager, raising.eager_kind)


def _strays_behind(crashes: list[Measurement], session: Session) -> list[Finding]:
    """A target that crashes on every case may do so by leaving its tensors."""
    checked = [session.measure(each.case.but(bounds_checked=True)) for each in crashes[:1]]
    return [
        Finding.of(
            out_of_bounds.KIND, f"{symptom(crashes[0])} {stray.text}", each.case, stray.location, len(crashes)
        )
        for each in checked
        if (stray := out_of_bounds.observe(each))
    ]


def _admitted(cases: list[Case], trials: Trials) -> list[Case]:
    return [case for case in cases if trials.search.admits(case, trials.base)]


def _generated(findings: list[Finding], trials: Trials) -> Generated:
    """It may add to the first of `findings`. Cases that start from a wrong one would tell nothing."""
    lab = lab_for(trials)
    if any(each.kind == "unrepeatable" for each in findings):
        return Generated(gaps=["Its results do not repeat, so no cases were generated."])
    if not trials.run(trials.base).faulty:
        found = generate(lab, trials.dtypes)
        known = {(each.kind, each.location) for each in findings if each.location}
        return replace(
            found, findings=[each for each in found.findings if (each.kind, each.location) not in known]
        )
    findings[:1] = [with_smallest_case(each, lab) for each in findings[:1]]
    hidden = "The example itself fails, which may hide faults at other sizes and values."
    return Generated(gaps=[hidden] * bool(trials.base.reference))


def _eager_probes(trials: Trials) -> list[Measurement]:
    if not trials.profile.has_room_for_probes:
        return trials.run_probes([trials.base])
    cases = list(trials.bases)
    cases += [
        case for detector in detectors_for(trials.profile.detectors) for case in detector.probes(trials)
    ]
    if trials.profile.detectors == "norm":
        cases += convention.probes(trials)
    cases = _admitted(cases, trials)
    # Those that look for state run in one worker. The slowest of the rest go first, to share out evenly.
    stateful = [case for case in cases if case.repeat and not case.usage.side_stream]
    for case in stateful:
        trials.run(case)
    first_round = trials.run_probes(sorted(cases, key=lambda case: -case.elements))
    cases += crossing.probes(first_round, trials) if "calls" in trials.search.axes else []
    return trials.run_probes(cases)


def _sound_modes(pairs: list[Pair]) -> Iterator[str]:
    """Those in which the plain cases compile and are right."""
    for mode in dict.fromkeys(compiled.case.mode for compiled, _ in pairs):
        own = [pair for pair in pairs if pair[0].case.mode == mode and pair[1].ran]
        compiles = any(compiled.evidence.graphs and compiled.ran for compiled, _ in own)
        if compiles and not any(map(miscompiled.spoiled_by_compiling, own)):
            yield mode


def _compiled_probes(asked: list[Pair], passing: set[Case], trials: Trials) -> list[Case]:
    """Replay loses every launch that the installed torch does, but it is the latter that reuses memory."""
    modes = sorted(_sound_modes(asked), key=lambda mode: mode != "replay")
    if not modes or not trials.profile.has_room_for_probes:
        return []
    installed = next((mode for mode in modes if mode != "replay"), modes[0])
    in_a_model = [trials.base.but(dtype=dtype, sequence=IN_A_MODEL) for dtype in trials.dtypes]
    in_a_model = [case for case in _admitted(in_a_model, trials) if case.backward]
    with_other_numbers = _admitted(
        [trials.base.but(sequence=OTHER_NUMBERS)] * trials.profile.has_numbers, trials
    )
    return [
        *_admitted(miscompiled.probes(modes[0], passing, trials), trials),
        *(case.but(mode=installed) for case in in_a_model + with_other_numbers if trials.run(case).ran),
    ]


def _dropped_finding(finding: Finding, trials: Trials) -> Finding:
    """With its condition, or else in a smaller case. Each try is a compile, so there is just one."""
    if finding.case.usage != trials.base.usage or finding.case.input.layout:
        factor = miscompiled.condition_of(trials.run(finding.case), trials)
        return replace(finding, condition=factor.condition if factor else None)
    tiny = trials.profile_of(finding.case.in_eager()).tiny
    if tiny is None:
        return finding
    tiny = tiny.but(mode=finding.case.mode)
    found = compiling.compiler_findings(pairs_of(trials.session, [trials.run(tiny)]))
    is_same = any((each.kind, each.location) == (finding.kind, finding.location) for each in found)
    return replace(finding, case=tiny) if is_same else finding


def _compiled_findings(
    asked: list[Pair], probed: list[Pair], known: KnownFaults, trials: Trials
) -> list[Finding]:
    pairs = asked + probed
    lost = dropped.kernel_dropped(pairs) + dropped.analysis_failed(pairs)
    raised = [compiled for compiled, twin in pairs if not twin.having("raised")]
    return [
        *(_dropped_finding(finding, trials) for finding in lost),
        *overwriting.weight_overwritten(
            [pair for pair in pairs if not known.may_write_anywhere(pair, trials)]
        ),
        *miscompiled.miscompiled(pairs, known, trials),
        *compiling.notes(asked),
        *raising.raised_findings(raised, raising.compiled_kind),
    ]


def _probe_and_explain(requested: list[Case], trials: Trials, allowed: tuple[str, ...]) -> Investigation:
    session = trials.session
    findings = []
    if trials.profile.detectors == "norm":
        spoiled = sum(bool(session.measure(case).faulty) for case in requested if case.mode == "eager")
        findings += convention.settle(trials, spoiled)
    findings += gradient_missing.settle(trials)
    if trials.base.formula and convention.KIND.name not in allowed:
        # Where that formula is a slip, the gradients seldom follow it. Where it is meant, they must.
        runs = map(trials.run, convention.probes(trials))
        trials.settled.update(name for run in list(runs) for name in run.faulty if name in run.gradients)

    # From here on, a target that follows another formula is judged by that one.
    requested = [case.but(formula=trials.base.formula) for case in requested]
    eager_cases = list(dict.fromkeys(case.in_eager() for case in requested))
    probes = _eager_probes(trials)
    measured = [trials.unsettled(each) for each in probes] + [trials.run(case) for case in eager_cases]
    sightings = [each for measurement in measured for each in eager.sightings_in(measurement, trials)]
    spoiled_by = eager.spoiled_on_plain_input(sightings, trials)
    accounted = set(spoiled_by)
    if trials.base.formula and convention.KIND.name not in allowed:
        accounted.update(trials.run(trials.base).gradients)
    findings += eager.eager_findings(sightings, accounted, trials)
    generated = _generated(findings, trials)
    findings += generated.findings
    explained = {each.measurement.case for each in sightings if each.explains_result}
    findings += raising.raised_findings(
        [each for each in measured if each.case not in explained], raising.eager_kind
    )

    def paired(cases: list[Case]) -> list[Pair]:
        return [
            (trials.unsettled(each), trials.run(each.case.in_eager())) for each in trials.run_probes(cases)
        ]

    asked = paired([case for case in requested if case.mode != "eager"])
    passing = {each.case for each in measured if each.is_right}
    probed = paired(_compiled_probes(asked, passing, trials))
    compiled = _compiled_findings(asked, probed, KnownFaults.among(findings, sightings, allowed), trials)

    probes += [session.measure(each.case) for each, _ in probed]
    left_out = gaps.of_probes(probes)
    if hidden := [name for name, kind in spoiled_by.items() if kind in allowed]:
        left_out.append(
            f"An allowed fault spoils {listed(hidden)} on plain input, and may hide another there."
        )
    first = {"kernel-dropped": -3, overwriting.KIND.name: -2, "analysis-failed": -1}
    lost_first = sorted(findings + compiled, key=lambda each: first.get(each.kind, 0))
    return Investigation(lost_first, probes, left_out + generated.gaps, generated=generated)


def _without_a_launch(measurement: Measurement, kernels: tuple[str, ...]) -> Measurement:
    """What a fallback gets right says nothing of the kernel."""
    detail = f"right, but the target never launched {listed(kernels, 2)}, as behind a fallback to torch"
    idle = {
        name: replace(each, verdict="skipped", detail=detail, reason=Reason.NO_LAUNCH)
        for name, each in measurement.tensors.items()
        if each.verdict == "ok" or each.reason == Reason.NOT_COMPILED
    }
    return replace(measurement, tensors=measurement.tensors | idle)


def _finished(finding: Finding, session: Session, allowed: tuple[str, ...]) -> Finding:
    if finding.severity != "fault":
        return finding
    severity = "note" if finding.kind in allowed else "fault"
    return replace(finding, severity=severity, script=reproducer(finding, session))


def investigate(
    session: Session,
    cases: list[Case],
    allowed: tuple[str, ...] = (),
    huge: bool = False,
    on_run: Callable[[], Any] = lambda: None,
    search: Search | None = None,
) -> Investigation:
    """`cases` are those of one target and one op."""
    in_eager = session.measure_all(dict.fromkeys(case.in_eager() for case in cases), True, on_run)
    if all(each.because(Reason.NOT_APPLICABLE) for each in in_eager):
        raise UsageError(in_eager[0].first.detail)
    working = [each.case for each in in_eager if each.ran]
    profile = _profile(session, working[0] if working else in_eager[0].case)
    if (
        profile
        and not profile.is_recognised
        and all(each.having("raised") and not each.ran for each in in_eager)
    ):
        raise UsageError(
            f"called as a norm, it raised {in_eager[0].first.detail}; if it is none, {USE_A_REFERENCE}"
        )
    if profile is None or not working:
        strays = _strays_behind([each for each in in_eager if each.having("crashed")], session)
        found = Investigation(
            strays or _without_eager_result(in_eager + session.measure_all(cases, True, on_run))
        )
    else:
        dtypes = tuple(
            dict.fromkeys(case.dtype for case in working if case.input.item == working[0].input.item)
        )
        trials = Trials(session, _base(session, working, profile), dtypes, huge, on_run, search or Search())
        found = _probe_and_explain(cases, trials, allowed)
        found.gaps, found.profile = [*profile.gaps, *found.gaps], profile
    found.measurements = session.measure_all(cases, True, on_run)
    if profile and profile.kernels and not any(each.evidence.launches for each in in_eager):
        found.measurements = [_without_a_launch(each, profile.kernels) for each in found.measurements]
    everything = found.measurements + found.probes
    if not any(finding.severity == "fault" for finding in found.findings):
        # However the phases went, a wrong result must never pass.
        found.findings += _without_eager_result([each for each in everything if each.faulty])
    found.probes += found.generated.probes
    found.findings += compiling.precision_notes(found.measurements)
    finished = [_finished(finding, session, allowed) for finding in found.findings]
    found.findings = sorted(finished, key=lambda each: each.severity != "fault")
    return found
