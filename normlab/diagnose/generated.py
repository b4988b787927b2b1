"""Puts the engine to work on an example, and words what it finds."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from normlab.core.cases import SIXTEEN_BITS, Case, shape_text
from normlab.core.errors import JobFailed, NotApplicable, unknown
from normlab.core.finding import Finding, Kind, listed, symptom
from normlab.core.measurement import Measurement, Reason
from normlab.core.variety import Space
from normlab.diagnose import eager, raising
from normlab.diagnose.general import narrow_intermediate, out_of_bounds, special_case, unwritten_memory
from normlab.diagnose.trials import Trials
from normlab.engine import generating
from normlab.engine.lab import Lab
from normlab.engine.searching import Failure, search
from normlab.engine.shrinking import Shrunk, shrink
from normlab.worker.jobs import Explore, Vary

MOST_LISTED = 12


@dataclass
class Generated:
    findings: list[Finding] = field(default_factory=list)
    probes: list[Measurement] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    tried: str = ""


def lab_for(trials: Trials) -> Lab:
    session, base = trials.session, trials.base
    is_asked = bool({"sizes", "values"} & set(trials.search.axes))
    is_varied = is_asked and bool(base.reference) and trials.profile.has_room_for_probes
    space = Space()
    with suppress(JobFailed, NotApplicable):  # a reference can die of sizes that it does not check
        space = session.remembered(Explore(base)) if is_varied else space
    for name in trials.search.sizes.keys() - space.sizes.keys():
        raise unknown("size", name, space.sizes)

    # A norm's sizes and values are among its probes.
    axes = tuple(axis for axis in trials.search.axes if base.reference or axis == "configs")

    def shaped(case: Case) -> Case | None:
        try:
            return session.remembered(Vary(case)) if is_varied else case
        except (JobFailed, NotApplicable):
            return None

    return Lab(
        lambda cases: list(map(trials.unsettled, trials.run_probes(cases))),
        shaped,
        base,
        space,
        replace(trials.search, axes=axes),
    )


def _config(measurement: Measurement) -> str:
    return listed(
        f"{kernel} with {taken}" for kernel, count, taken in measurement.evidence.configs if count > 1
    )


def _choices(lab: Lab, case: Case) -> dict[str, str]:
    choices = {name: f"{name} = {size}" for name, size in lab.sizes(case).items()}
    choices |= {"values": " ".join(case.input.change)} if case.input.change else {}
    choices |= {"number": "{} = {:g}".format(*case.input.number)} if case.input.number else {}
    choices |= {"gradients": "upstream gradients with an offset"} if case.usage.gradient_offset else {}
    return choices | ({"config": _config(lab.ran[case])} if case.usage.config is not None else {})


def _condition(lab: Lab, shrunk: Shrunk) -> str | None:
    """What sets the failing case apart from its passing neighbour."""
    if not shrunk.passing:
        return None
    failing, passing = _choices(lab, shrunk.failing), _choices(lab, shrunk.passing)
    name = next(name for name in failing if failing[name] != passing.get(name))
    return f"{failing[name]}, where {passing[name]} is right" if name in passing else failing[name]


def _smallest(lab: Lab, shrunk: Shrunk) -> str:
    choices, condition = _choices(lab, shrunk.failing), _condition(lab, shrunk)
    sizes = listed(choices[name] for name in lab.space.sizes)
    text = f"The smallest failing case has {sizes}." * bool(sizes)
    return f"{text} It needs {condition}." if condition else f"{text} No case near it passes." * bool(choices)


def _kind(lab: Lab, failure: Measurement) -> tuple[Kind, str, str | None]:
    """By what the evidence of this one case shows. Gives the kind, that evidence, and a line."""
    case = failure.case
    is_checked = case.elements <= out_of_bounds.MOST_CHECKED_ELEMENTS
    for checked in lab.run([case.but(bounds_checked=True)] * is_checked):
        if stray := out_of_bounds.observe(checked):
            return out_of_bounds.KIND, stray.text, stray.location
    if failure.having("unwritten"):
        return unwritten_memory.KIND, "The result changes with what fresh memory holds.", None
    # Where only a size or a config matters, the 16-bit path may just as well be another branch.
    if (
        case.dtype in SIXTEEN_BITS
        and case.input.change
        and lab.passes(case.but(dtype="fp32", rounded_to=case.dtype))
    ):
        return narrow_intermediate.KIND, "The same values pass in fp32.", None
    return special_case.KIND, "", None


def _also(lab: Lab, failure: Failure) -> str:
    """The other configs and values that fail, which may need fixes of their own."""
    shown = _choices(lab, failure.shrunk.failing)
    choices = [_choices(lab, case) for case in failure.cases]
    others = [
        each[key]
        for each in choices
        for key in ("config", "values")
        if each.get(key, shown.get(key)) != shown.get(key)
    ]
    return f"It also fails with: {'; '.join(list(dict.fromkeys(others))[:MOST_LISTED])}." if others else ""


def _finding(lab: Lab, failure: Failure) -> Finding:
    measurement = lab.ran[failure.shrunk.failing]
    kind, evidence, location = _kind(lab, measurement)
    case = measurement.case.but(bounds_checked=True) if location else measurement.case
    smallest = (
        _smallest(lab, failure.shrunk) if measurement.faulty and not measurement.evidence.strays else ""
    )
    parts = [symptom(measurement), evidence, smallest, eager.places(measurement), _also(lab, failure)]
    finding = Finding.of(kind, " ".join(filter(None, parts)), case, location, len(failure.cases))
    return replace(finding, condition=_condition(lab, failure.shrunk))


def _tried(lab: Lab) -> str:
    ran = [each for each in lab.ran.values() if each.ran]
    parts = []
    for name in lab.space.sizes:
        sizes = sorted({lab.sizes(each.case)[name] for each in ran})
        shown = sizes if len(sizes) <= MOST_LISTED else [*sizes[: MOST_LISTED - 3], "…", *sizes[-2:]]
        parts += [f"{name} = {', '.join(map(str, shown))}"] * (len(sizes) > 1)
    changes = [each.case.input.change for each in ran if each.case.input.change]
    if changes:
        parts.append(f"{listed(name for name, _ in changes)} {listed(change for _, change in changes)}")
    if numbers := listed(each.case.input.number[0] for each in ran if each.case.input.number):
        parts.append(f"other values of {numbers}")
    if configs := {_config(each) for each in ran if each.case.usage.config is not None}:
        parts.append(f"{len(configs)} autotune configs")
    return f"Tried: {'; '.join(parts)}." if parts else ""


def _gaps(lab: Lab) -> list[str]:
    gaps, axes = [], lab.search.axes
    refused = [each for each in lab.ran.values() if each.having("raised") and not each.because(Reason.BUG)]
    for first in refused[:1]:
        why = first.tensors[first.having("raised")[0]].detail
        gaps.append(
            f"The target refused {len(refused)} of {len(lab.ran)} generated cases, "
            f"such as {first.case}: {why}."
        )
    ran = [each.case for each in lab.ran.values() if each.ran]
    if lab.base.reference and "sizes" in axes and not any(case.input.sizes for case in ran):
        gaps.append(
            f"No other size than {shape_text(lab.base.shape)} could be tried. Name the sizes in the example."
        )
    if lab.base.reference and "values" in axes and not any(case.input.change for case in ran):
        gaps.append("No other values could be tried.")
    return gaps


def with_smallest_case(finding: Finding, lab: Lab) -> Finding:
    """For a fault that the example itself shows."""
    start = generating.ground(lab)
    start = start if lab.fails(start) else lab.base
    if not lab.space.sizes or start.elements > generating.MOST_ELEMENTS or not lab.fails(start):
        return finding
    return replace(finding, summary=f"{finding.summary} {_smallest(lab, shrink(lab, start))}")


def generate(lab: Lab, dtypes: tuple[str, ...]) -> Generated:
    findings = [_finding(lab, failure) for failure in search(lab, dtypes)]
    bugs = [each for each in lab.ran.values() if each.because(Reason.BUG)]
    findings += raising.raised_findings(bugs, raising.eager_kind)
    probes = [each for each in lab.ran.values() if each.ran and each.case != lab.base]
    doubtful = [] if findings else [each for each in probes if each.faulty]
    gaps = [
        f"No verdict was reached on {len(doubtful)} of the generated cases, such as {first.case}. "
        "They failed on one seed only, within the example's own limit, or only with torch's fused attention."
        for first in doubtful[:1]
    ]
    return Generated(
        findings, [each for each in probes if each not in doubtful], _gaps(lab) + gaps, _tried(lab)
    )
