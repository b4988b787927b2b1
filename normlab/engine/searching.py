"""The search, phase by phase: generate, shrink, name the kinds, and trace."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from normlab.core.cases import AFTER_OTHER_SIZES, SECOND_BACKWARD, Case
from normlab.core.errors import JobFailed, NotApplicable
from normlab.core.measurement import Measurement, Reason, Role
from normlab.core.tracing import Event, What
from normlab.engine import compiled, coverage, generating
from normlab.engine.axes import AXES, BY_NAME
from normlab.engine.kinds import UNEXPLAINED, Clue, Rule, traced_twin
from normlab.engine.lab import Lab
from normlab.engine.shrinking import Shrunk, is_costly, isolate, likely_steps, minimise
from normlab.engine.symptoms import Sign, Symptom, symptoms
from normlab.worker.jobs import Locate

TRACING_SECONDS = 8.0  # of processor time. Where there are several faults, each gets half
MOST_TRACED_ELEMENTS = 2**18
TELLING_ELEMENTS = 24  # in fewer, too many changes to a term would fit the error
MOST_FORESEEN = 3  # failures
_VAGUE = ("special-case", "unexplained")
_CONCLUSIVE = (What.STRAY, What.RACE, What.UNLOADED, What.UNSTORED)
# The kinds that undoing an event shows, where nothing sharper was known.
_BY_TRACE: dict[What | None, Clue] = {
    What.FILLER: Clue("padding-in-variance", "filler"),
    What.NARROW: Clue("narrow-intermediate", "narrow-line"),
}


@dataclass
class Fault:
    clue: Clue
    shrunk: Shrunk
    seen_in: list[Shrunk]  # every failure that has this cause
    events: tuple[Event, ...] = ()  # from its trace, the likeliest first
    grown: Case | None = None  # what was traced, if the smallest case said too little


@dataclass
class Outcome:
    faults: list[Fault] = field(default_factory=list)
    lost_launches: dict[str, Shrunk] = field(default_factory=dict)  # by their lines
    doubted: list[Measurement] = field(default_factory=list)  # generated cases that failed, and prove nothing


def _expect_shrinking(lab: Lab) -> None:
    """It goes step by step, which leaves workers idle. Where the sizes don't matter, its steps are known."""
    at_usual_sizes = [each for case, each in lab.probes.items() if lab.sizes(case) == lab.sizes(lab.base)]
    unlike: dict[tuple[object, ...], Measurement] = {}
    for failure, symptom in _failures(lab, at_usual_sizes)[:MOST_FORESEEN]:
        changed = (axis.name for axis in AXES if axis.put_back(lab, failure.case) != failure.case)
        lab.expect([traced_twin(failure.case)])
        unlike.setdefault((symptom.sign, *changed), failure)
    for failure in unlike.values():
        steps = lab.expect(likely_steps(lab, failure))
        lab.expect(lab.variant(case, _telling_sizes(lab, case, failure.case)) for case in steps[-1:])
        lab.expect(map(traced_twin, steps))


def generate(lab: Lab) -> None:
    """Each phase waits for its slowest case, so the workers that are done start on what comes later."""
    if not lab.one(lab.base).ran or not lab.profile.has_room_for_probes:
        return
    lab.expect(lab.requested)
    coverage.expect_the_longest_trace(lab, lab.expect(lab.likely_inputs()))
    asked = compiled.pairs_of(lab.one, lab.run(lab.requested))
    lab.probe(generating.one_change_at_a_time(lab) + generating.with_bounds_checked(lab))
    when_compiled = lab.expect(generating.when_compiled(lab, asked))
    lab.try_inputs()
    lab.expect(generating.pairs(lab))
    _expect_shrinking(lab)
    coverage.exercise(lab)
    lab.probe(generating.pairs(lab))
    lab.probe(when_compiled)


def _is_the_targets_error(lab: Lab, measurement: Measurement) -> bool:
    """Forward took this input, so backward has to. Other sizes and layouts may meet a limit of its own."""
    case, row = measurement.case, measurement.tensors[measurement.having("raised")[0]]
    is_usual = case.shape in (lab.base.shape, lab.given.shape) and not case.input.layout
    is_usual &= case.usage.sequence != SECOND_BACKWARD and not case.input.change
    breaks = row.role == Role.GRADIENT and row.reason in (Reason.LIMIT, Reason.BUILD) and is_usual
    never_builds = row.reason == Reason.BUILD and not lab.working
    return (
        case.mode == "eager"
        and not measurement.faulty
        and (row.reason == Reason.BUG or breaks or never_builds or lab.meets_a_hardware_limit(measurement))
    )


def _failures(lab: Lab, measured: list[Measurement]) -> list[tuple[Measurement, Symptom]]:
    """Plain eager ones first. What only the evidence shows is taken once for each place."""
    found, places = [], set[tuple[Sign, str]]()
    for each in sorted(
        measured,
        key=lambda each: (
            each.case.mode != "eager",
            not each.ran,
            len(each.case.usage.words()) - each.case.usage.bounds_checked,
        ),
    ):
        for symptom in symptoms(each):
            if symptom.sign in (Sign.RESULT, Sign.MISSING):
                pairs = compiled.pairs_of(lab.one, [each])
                found += [(each, symptom)] * (not any(map(compiled.is_explained_by_evidence, pairs)))
            elif symptom.sign != Sign.ERROR or _is_the_targets_error(lab, each):
                names = [name for name in symptom.names if (symptom.sign, name) not in places]
                places |= {(symptom.sign, name) for name in names}
                found += [(each, replace(symptom, names=tuple(names)))] * bool(names)
    return found


def _has_all_that(lab: Lab, known: Shrunk, failure: Measurement, symptom: Symptom) -> bool:
    """Whether a failure that is costly to shrink has every choice that an earlier one of its sort needed."""
    is_alike = (known.symptom.sign, known.failure.ran) == (symptom.sign, failure.ran) and is_costly(
        known.failure
    )
    if not is_alike or symptom.sign == Sign.LOST_LAUNCH:
        return False
    return all(BY_NAME[name].put_back(lab, failure.case) != failure.case for name in known.needs)


def _isolated(lab: Lab, failures: list[tuple[Measurement, Symptom]]) -> list[Shrunk]:
    found: list[Shrunk] = []
    for failure, symptom in failures:
        alike = (each for each in found if is_costly(failure) and _has_all_that(lab, each, failure, symptom))
        known = next(alike, None)
        found.append(replace(known, origin=failure) if known else isolate(lab, failure, symptom))
    return found


def _clue(lab: Lab, rules: tuple[Rule, ...], shrunk: Shrunk) -> Clue:
    for rule in rules:
        with suppress(JobFailed):  # the target broke during the experiment, which then proves nothing
            if clue := rule(lab, shrunk):
                return clue
    return UNEXPLAINED


def _causes(shrunk: Shrunk) -> set[str]:
    """What tells two faults of one kind apart. A dtype mostly just makes one visible."""
    named = {
        "sequence": shrunk.case.usage.sequence or "",
        "gradients": f"{shrunk.case.usage.gradient_exponent < 0}",
    }
    return {named.get(name, name) for name in shrunk.needs if name != "dtype" or len(shrunk.needs) == 1}


def _is_the_same(fault: Fault, clue: Clue, shrunk: Shrunk) -> bool:
    known = fault.seen_in[0]
    # Whatever spoils a tensor on plain input spoils it at other sizes and values too, in ways of all kinds.
    is_on_plain_input = not known.needs and known.symptom.sign == shrunk.symptom.sign == Sign.RESULT
    is_only_other_input = not shrunk.needs_any("calls", "layouts", "configs", "") and clue.location is None
    if is_on_plain_input and is_only_other_input and set(shrunk.symptom.names) <= set(known.failure.faulty):
        return True
    if fault.clue.kind != clue.kind or (fault.clue.location != clue.location and clue.kind != "unrepeatable"):
        return False
    if clue.kind == "shared-state":
        sequences = (
            each.facts.get("sequence", own.case.usage.sequence)
            for each, own in ((fault.clue, known), (clue, shrunk))
        )
        return len(set(sequences)) == 1
    return clue.kind != "special-case" or _causes(known) <= _causes(shrunk)


def _as_an_example(shrunk: Shrunk) -> tuple[int, ...]:
    """Sorts a clear and ordinary failure first."""
    case = shrunk.case
    is_unusual = case.width < 3 or not case.rows
    is_faint = shrunk.symptom.sign == Sign.RESULT and not shrunk.failure.is_clearly_wrong
    is_preceded = shrunk.origin.case.usage.sequence == AFTER_OTHER_SIZES  # so its script makes those calls
    return (
        shrunk.symptom.sign == Sign.RESULT,
        is_faint,
        not is_preceded,
        is_unusual,
        case.dtype != "fp32",
        case.elements,
    )


def _group(lab: Lab, rules: tuple[Rule, ...], isolated: list[Shrunk], outcome: Outcome) -> None:
    """One fault for each cause."""
    alike: dict[tuple[object, ...], dict[Case, list[Shrunk]]] = {}
    for shrunk in sorted(
        isolated, key=lambda each: (len(_causes(each)), len(each.needs), *_as_an_example(each))
    ):
        key = (
            shrunk.symptom.sign,
            *_causes(shrunk),
            *(shrunk.symptom.names if shrunk.symptom.sign != Sign.RESULT else ()),
        )
        alike.setdefault(key, {}).setdefault(shrunk.case, []).append(shrunk)
    lab.expect(traced_twin(case) for each in alike.values() for case in list(each)[: lab.most_explained])
    for by_case in alike.values():
        fault = None
        for place, same in enumerate(by_case.values()):
            shrunk, is_asked = same[0], any(each.origin.case in lab.requested for each in same)
            if place >= lab.most_explained and (fault or not is_asked):
                if fault:
                    fault.seen_in += same
                else:
                    outcome.doubted += [each.origin for each in same]
            elif shrunk.symptom.sign == Sign.RESULT and not is_asked and lab.is_doubtful(shrunk.failure):
                outcome.doubted += [each.origin for each in same]
            else:
                clue = _clue(lab, rules, shrunk)
                fault = next((each for each in outcome.faults if _is_the_same(each, clue, shrunk)), None)
                if fault is None:
                    outcome.faults.append(fault := Fault(clue, clue.shown or shrunk, []))
                fault.seen_in += same


def _made_small(lab: Lab, rules: tuple[Rule, ...], fault: Fault) -> Fault:
    """State is spoiled by whatever ran before, so a case that shows it stays as it is."""
    if fault.clue.name in ("varies", "stale", "wraps") or fault.clue.facts.get("sequence"):
        return fault

    def is_of_its_kind(small: Shrunk) -> bool:
        clue = _clue(lab, rules, replace(small, origin=small.failure))
        return (clue.kind, clue.location) == (fault.clue.kind, fault.clue.location)

    small = minimise(lab, fault.shrunk, is_of_its_kind)
    # The example itself may be at the size that fails. To be right at size 1 or 2 says little.
    has_edge = small.edge and small.passing and lab.sizes(small.passing)[small.edge] > 2
    clue = Clue("special-case", "condition") if has_edge and fault.clue == UNEXPLAINED else fault.clue
    return replace(fault, clue=clue, shrunk=small)


def _telling_sizes(lab: Lab, case: Case, first_seen: Case) -> dict[str, int]:
    sizes, usual = lab.sizes(case), lab.sizes(first_seen)
    grown = {name: max(size, min(usual.get(name, size), 2)) for name, size in sizes.items()}
    return grown | {
        name: max(size, min(usual.get(name, size), 16)) for name, size in list(sizes.items())[-1:]
    }


def _is_over_the_limit(failure: Measurement) -> bool:
    """In its RMS error. A trace tells a cure by that, and not by single elements."""
    return any((each.error_rms or 0) > (each.limit_rms or 0) for each in failure.tensors.values())


def _to_trace(lab: Lab, fault: Fault) -> tuple[Case, Case | None]:
    """The smallest failing case with its passing one, grown a little if it says too little."""
    shrunk = fault.shrunk
    if shrunk.case.elements < TELLING_ELEMENTS and lab.varies("sizes"):
        telling = _telling_sizes(lab, shrunk.case, fault.seen_in[0].case)
        grown = {name: size for name, size in telling.items() if name != shrunk.edge}  # they differ in that
        case = lab.variant(shrunk.case, grown)
        is_fainter = case and _is_over_the_limit(shrunk.failure) and not _is_over_the_limit(lab.one(case))
        if case and shrunk.symptom.left_in(lab.one(case)) and not is_fainter:
            passing = shrunk.passing and lab.variant(shrunk.passing, grown)
            return case, passing if lab.passes(passing) else shrunk.passing
    return shrunk.case, shrunk.passing


def _traced(lab: Lab, fault: Fault, seconds: float) -> Fault:
    shrunk = fault.shrunk
    is_traceable = shrunk.case.mode == "eager" and shrunk.case.elements <= MOST_TRACED_ELEMENTS
    if fault.clue.events or not is_traceable or not shrunk.failure.evidence.launches:
        return replace(fault, events=fault.clue.events)
    try:
        case, passing = _to_trace(lab, fault)
        names = shrunk.symptom.names if shrunk.symptom.sign in (Sign.RESULT, Sign.OVERWRITE) else ()
        events = tuple(lab.session.remembered(Locate(case, passing, names, round(seconds))))
    except (JobFailed, NotApplicable):
        return fault
    confirmed = events[0].what if events and events[0].is_confirmed and fault.clue.kind in _VAGUE else None
    clue = _BY_TRACE.get(confirmed, fault.clue)
    return replace(fault, clue=clue, events=events, grown=case if events and case != shrunk.case else None)


def _one_for_each_line(faults: Iterable[Fault]) -> list[Fault]:
    """A fault that nothing but its trace explains is part of an earlier one with the same event."""
    kept: list[Fault] = []
    for fault in faults:
        is_vague = fault.clue.kind in (*_VAGUE, "gradient-formula")
        keys = [
            each.key
            for each in fault.events[:1]
            if (is_vague and each.what in _CONCLUSIVE) or fault.clue == _BY_TRACE.get(each.what)
        ]
        if same := next((each for each in kept if each.events and each.events[0].key in keys), None):
            same.seen_in += fault.seen_in
        else:
            kept.append(fault)
    return kept


def search(lab: Lab, rules: tuple[Rule, ...]) -> Outcome:
    generate(lab)
    twins = [case.in_eager() for case in (*lab.requested, *lab.probes) if case.mode != "eager"]
    measured = [
        *lab.run([lab.base] * bool(lab.probes)),
        *lab.run([*lab.requested, *twins]),
        *lab.probes.values(),
    ]
    isolated = _isolated(lab, _failures(lab, list({each.case: each for each in measured}.values())))
    outcome = Outcome()
    for shrunk in (each for each in isolated if each.symptom.sign == Sign.LOST_LAUNCH):
        outcome.lost_launches |= dict.fromkeys(shrunk.symptom.names, shrunk)
    _group(lab, rules, [each for each in isolated if each.symptom.sign != Sign.LOST_LAUNCH], outcome)
    faults = [_made_small(lab, rules, fault) for fault in outcome.faults]
    seconds = TRACING_SECONDS if len(faults) == 1 else TRACING_SECONDS / 2
    outcome.faults = _one_for_each_line(_traced(lab, fault, seconds) for fault in faults)
    return outcome
