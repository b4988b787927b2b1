"""Puts what the engine found into words."""

from dataclasses import replace

from normlab.core.cases import SEQUENCES, shape_text
from normlab.core.cures import cure_named
from normlab.core.finding import Finding, listed
from normlab.core.measurement import Measurement
from normlab.core.tracing import Line, What
from normlab.engine.axes import BY_NAME
from normlab.engine.compiled import Pair, pairs_of
from normlab.engine.lab import Lab
from normlab.engine.searching import Fault, Outcome
from normlab.engine.shrinking import Shrunk
from normlab.engine.symptoms import Sign
from normlab.report import dropped, notes, overwriting, raising
from normlab.report.kinds import KEEP_OUT, KINDS, clue_words
from normlab.report.lines import lines_of
from normlab.report.symptoms import places, printed_by, symptom

MOST_OTHERS = 12
_FIRST = {"kernel-dropped": -3, "weight-overwritten": -2, "analysis-failed": -1}


def _edge(lab: Lab, shrunk: Shrunk) -> str:
    assert shrunk.edge and shrunk.passing
    wrong, right = (lab.sizes(case)[shrunk.edge] for case in (shrunk.case, shrunk.passing))
    return f"{lab.size_words(shrunk.edge, wrong)}, where {right} is still right"


def condition(lab: Lab, shrunk: Shrunk) -> str | None:
    """What turns a right call into this wrong one. The case itself shows its dtype."""
    names = [name for name in shrunk.needs if name != "mode" and (name != "dtype" or len(shrunk.needs) == 1)]
    case = shrunk.nearest_usual or shrunk.case
    parts = [BY_NAME[name].describe(lab, case) for name in names if name != "sizes" or not shrunk.edge]
    parts += [_edge(lab, shrunk)] if shrunk.edge else []
    text = ", together with ".join(filter(None, parts))
    return text and text + ", when compiled" * ("mode" in shrunk.needs) or None


def _others(lab: Lab, fault: Fault) -> str:
    """The other layouts, configs and values that fail, which may need fixes of their own."""

    def choices(shrunk: Shrunk) -> list[str]:
        names = [name for name in shrunk.needs if name in ("layout", "config", "values")]
        return [
            shrunk.case.input.layout or "" if name == "layout" else BY_NAME[name].describe(lab, shrunk.case)
            for name in names
        ]

    others = dict.fromkeys(
        each for shrunk in fault.seen_in for each in choices(shrunk) if each not in choices(fault.shrunk)
    )
    changed = {
        name for each in fault.seen_in if each.symptom.sign == Sign.OVERWRITE for name in each.symptom.names
    }
    changed -= set(fault.shrunk.failure.evidence.overwritten)
    told = [f"It also fails with: {'; '.join(list(others)[:MOST_OTHERS])}."] * bool(others)
    return " ".join(told + [f"Other calls changed {listed(sorted(changed))}."] * bool(changed))


def _summary(lab: Lab, fault: Fault) -> str:
    shrunk, failure, words = fault.shrunk, fault.shrunk.failure, clue_words(fault.clue, fault.shrunk)
    is_about_results = shrunk.symptom.sign in (Sign.RESULT, Sign.ERROR)
    if fault.clue.name == "missing":
        return f"With {shrunk.case}, {words}"
    needed = condition(lab, shrunk)
    verb = "shows with" if shrunk.edge or "sizes" in shrunk.needs else "needs"  # other sizes may show it too
    parts = [
        symptom(failure) if is_about_results else f"With {shrunk.case}:",
        words,
        f"It {verb} {needed}." * bool(needed and fault.clue.name not in ("sequence", "stream")),
        places(failure)
        * (is_about_results and (bool(shrunk.case.reference) or fault.clue.kind == "unexplained")),
        _others(lab, fault)
        * (fault.clue.kind != "unrepeatable" and bool(shrunk.needs or not is_about_results)),
        f"The lines were traced at {shape_text(fault.grown.shape)}." if fault.grown else "",
        printed_by(failure),
    ]
    return " ".join(filter(None, parts))


def _finding(lab: Lab, fault: Fault) -> Finding:
    clue, shrunk, kind, lines = fault.clue, fault.shrunk, KINDS[fault.clue.kind], lines_of(fault.events)
    if clue.name == "compiled":
        advice = cure_named(clue.facts["cure"]).advice if clue.facts["cure"] else KEEP_OUT
        kind = replace(kind, remedy=f"{advice} {kind.remedy}")
    if clue.name == "error" and clue.location:
        lines = (Line(clue.location, clue.facts["code"], "the error is raised here"),)
    location = clue.location or (lines[0].location if lines else None)
    return replace(
        Finding.of(kind, _summary(lab, fault), shrunk.case, location, len(fault.seen_in)),
        condition=SEQUENCES.get(clue.facts.get("sequence", "")) or condition(lab, shrunk),
        stage=clue.facts.get("stage"),
        lines=lines,
        passing=shrunk.passing,
    )


def _of_lost_launches(lab: Lab, outcome: Outcome, pairs: list[Pair]) -> list[Finding]:
    found = []
    for finding in dropped.kernel_dropped(pairs) + dropped.analysis_failed(pairs):
        shrunk = outcome.lost_launches.get(finding.location or "")
        is_alike = shrunk and shrunk.case.mode == finding.case.mode
        found.append(
            replace(finding, case=shrunk.case, condition=condition(lab, shrunk))
            if shrunk and is_alike
            else finding
        )
    return found


def _offsets_that_will_wrap(lab: Lab) -> list[Finding]:
    """With few rows, an offset within one row reaches over most of the tensor too."""
    telling = [each for case, each in lab.probes.items() if case.rows > 2 or len(lab.base.shape) == 1]
    found = [
        (each, event)
        for each in telling
        for event in each.evidence.noted(What.WRAPS)
        if 2 * event.fact("span") >= each.case.elements
    ]
    if not found:
        return []
    events = list({event.place: event for _, event in reversed(found)}.values())[::-1]
    tensors, kernels = (
        listed(each)
        for each in zip(*((event.fact("tensor"), event.kernel) for _, event in found), strict=True)
    )
    summary = (
        f"In {kernels}, the offsets into {tensors} are computed in 32 bits. They wrap from a size of "
        "2,147,483,648 elements, counting the gaps in a view."
    )
    kind = replace(KINDS["index-overflow"], severity="note")
    finding = Finding.of(kind, summary, found[0][0].case, events[0].place.location)
    return [replace(finding, lines=lines_of(replace(each, behind=each.behind[:1]) for each in events))]


def findings(lab: Lab, outcome: Outcome, requested: list[Measurement]) -> list[Finding]:
    measured = [*requested, *lab.probes.values()]
    pairs = pairs_of(lab.one, measured)
    found = [_finding(lab, fault) for fault in outcome.faults]
    errors = {
        name
        for fault in outcome.faults
        for each in fault.seen_in
        if each.symptom.sign == Sign.ERROR
        for name in each.symptom.names
    }
    found += _of_lost_launches(lab, outcome, pairs) + overwriting.weight_overwritten(pairs)
    found += raising.refusals([each for each in measured if each.case.mode == "eager"], errors)
    found += raising.compile_errors([compiled for compiled, twin in pairs if not twin.having("raised")])
    found += notes.notes(pairs_of(lab.one, requested)) + notes.precision_notes(requested)
    found += _offsets_that_will_wrap(lab) if all(each.kind != "index-overflow" for each in found) else []
    return sorted(found, key=lambda each: _FIRST.get(each.kind, 0))


def with_allowed(found: list[Finding], allowed: tuple[str, ...]) -> list[Finding]:
    """The last filter. Nothing before it knows what is allowed."""
    found = [replace(each, severity="note") if each.kind in allowed else each for each in found]
    return sorted(found, key=lambda each: each.severity != "fault")
