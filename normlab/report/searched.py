"""What a search tried, and what it leaves open."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from normlab.core.cases import Case, shape_text
from normlab.core.finding import listed
from normlab.core.measurement import Reason
from normlab.core.tracing import Line, What
from normlab.core.variety import AXES, Trial
from normlab.engine import coverage
from normlab.engine.axes import config_words
from normlab.engine.lab import Lab
from normlab.engine.searching import Outcome
from normlab.engine.symptoms import Sign
from normlab.report.lines import NEVER_EXERCISED

MOST_SIZES, MOST_PLACES = 12, 4


def tried(lab: Lab) -> str:
    ran = [case for case, each in lab.probes.items() if each.ran]
    parts = []
    for name in lab.sizes(lab.base):
        sizes = sorted({lab.sizes(case)[name] for case in ran})
        shown = sizes if len(sizes) <= MOST_SIZES else [*sizes[: MOST_SIZES - 3], "…", *sizes[-2:]]
        parts += [f"{name} = {', '.join(map(str, shown))}"] * (len(sizes) > 1)
    changes, tensors = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for name, change in dict.fromkeys(case.input.change for case in ran if case.input.change):
        changes[name].append(change)
    for name, own in changes.items():
        tensors[listed(own)].append(name)
    parts += [f"{listed(names)} {own}" for own, names in tensors.items()]
    recipes = dict.fromkeys(str(case.but(layout=None).input) for case in ran if not case.reference)
    parts += [f"values with {' / '.join(recipe for recipe in recipes if recipe != 'normal')}"] * (
        len(recipes) > 1
    )
    if numbers := listed(case.input.number[0] for case in ran if case.input.number):
        parts.append(f"other values of {numbers}")
    if configs := {config_words(lab, case) for case in ran if case.usage.config is not None}:
        parts.append(f"{len(configs)} autotune configs")
    return f"Tried: {'; '.join(parts)}." if parts else ""


def _varied(lab: Lab, case: Case) -> Iterator[tuple[str, str]]:
    """A size counts only where nothing else was changed, or a bad value would make it look guilty."""
    recipe = case.input
    if case.usage.config is not None:
        yield "autotune config", config_words(lab, case)
    elif recipe.layout:
        yield "layout", recipe.layout
    elif recipe.change:
        yield recipe.change
    elif recipe.number:
        yield recipe.number[0], f"{recipe.number[1]:g}"
    elif calls := case.but(bounds_checked=False).usage.words():
        yield "call", ", ".join(calls)
    elif (values := case.but(sizes=()).input) != lab.base.but(sizes=()).input:
        yield "values", str(values)
    else:
        yield from ((name, str(size)) for name, size in lab.sizes(case).items())


def _guilty_sizes(lab: Lab, failed: dict[Case, bool]) -> set[str]:
    """Those in which alone some failing case differs from a passing one. With no such pair, any may be."""
    sizes = {
        case: lab.sizes(case).items()
        for case in failed
        if next(_varied(lab, case), ("",))[0] in lab.sizes(case)
    }
    changes = (
        sizes[wrong] - sizes[right]
        for wrong in sizes
        if failed[wrong]
        for right in sizes
        if not failed[right]
    )
    return {name for change in changes if len(change) == 1 for name, _ in change} or set(lab.sizes(lab.base))


def trials(lab: Lab, outcome: Outcome) -> tuple[Trial, ...]:
    """Of the eager probes that have a verdict."""
    doubted = {each.case for each in outcome.doubted}
    counts: dict[tuple[str, str], Counter[bool]] = defaultdict(Counter)
    plain = lab.base.but(repeat=False)
    resized = {
        case: each
        for case, each in lab.controls.items()
        if case.but(shape=plain.shape, sizes=plain.input.sizes, repeat=False, backward=plain.backward)
        == plain
    }
    is_sound = lab.one(lab.base).is_right  # or else every probe of the same size fails with it
    failed = {}
    for case, each in (lab.probes | resized).items():
        is_faulty = bool(each.faulty or each.evidence.noted(What.STRAY) or each.evidence.noted(What.RACE))
        if (
            case.mode == "eager"
            and case not in doubted
            and (is_faulty or each.having("ok") and each.is_right)
        ):
            failed[case] = is_faulty
    guilty = _guilty_sizes(lab, failed)
    for case, is_faulty in failed.items():
        for key in _varied(lab, case):
            if not is_faulty or key[0] in guilty or (is_sound and key[0] not in lab.sizes(case)):
                counts[key][is_faulty] += 1
    return tuple(Trial(*key, passed=count[False], failed=count[True]) for key, count in counts.items())


def unreached(lab: Lab) -> tuple[Line, ...]:
    return tuple(
        Line(
            each.place.location,
            each.place.code,
            f"no traced case {NEVER_EXERCISED[each.what].format('this line')}",
        )
        for each in coverage.unexercised(lab)
    )


def _of_probes(lab: Lab) -> list[str]:
    probes = list(lab.probes.values())
    gaps = [gap for each in probes if each.case.usage.bounds_checked for gap in each.evidence.gaps]
    if raised := [each for each in probes if each.having("raised")]:
        gaps.append(
            f"The target refused {len(raised)} of the {len(probes)} probes, so those calls were not judged."
        )
    if weak := [each for each in probes if each.because(Reason.WEAK)]:
        gaps.append(
            f"In {len(weak)} of the {len(probes)} probes, rounding left some tensor without a verdict."
        )
    skipped: dict[str, list[str]] = {}
    for each in (each for each in probes if each.first.verdict == "skipped" and not each.ran):
        skipped.setdefault(each.first.detail.rstrip("."), []).append(str(each.case))
    for why, (first, *others) in skipped.items():
        gaps.append(
            f"The probe with {first}{f', and {len(others)} more,' * bool(others)} was skipped: {why}."
        )
    return gaps


def _of_variety(lab: Lab, is_sound: bool) -> list[str]:
    unasked = [axis for axis in AXES if not lab.varies(axis)]
    gaps = [f"It was not asked to vary {listed(unasked)}."] * bool(unasked)
    if lab.working and not lab.profile.has_room_for_probes:
        return [*gaps, "The example leaves no memory for probes, so only the plain call was judged."]
    if not lab.base.reference or not is_sound:
        return gaps
    ran = [case for case, each in lab.probes.items() if each.ran]
    if lab.varies("sizes") and not any(case.input.sizes for case in ran):
        gaps.append(
            f"No other size than {shape_text(lab.base.shape)} could be tried. Name the sizes in the example."
        )
    elif lab.varies("sizes") and {case.shape[0] for case in ran} == {1}:
        gaps.append("The first dimension was always 1. To vary it, name the sizes in the example.")
    if lab.varies("values") and not any(case.input.change for case in ran):
        gaps.append("No other values could be tried.")
    if {each.dtype for each in lab.requested} == {"fp32"}:
        gaps.append("No 16-bit input was asked for, so its rounding and overflow were not judged.")
    return gaps


def _of_paths(lab: Lab) -> list[str]:
    """Those that depend on run-time values come first, since a flag's other branch is seldom a surprise."""
    events = sorted(coverage.unexercised(lab), key=lambda event: bool(event.fact("is_constant")))
    told = [
        words.format(listed(places, MOST_PLACES))
        for what, words in NEVER_EXERCISED.items()
        if (places := [event.place.location for event in events if event.what == what])
    ]
    return [f"No traced case {each}." for each in told]


def gaps(lab: Lab, outcome: Outcome) -> list[str]:
    plain = [each.seen_in[0] for each in outcome.faults if not set(each.seen_in[0].needs) - {"dtype"}]
    spoiled = listed(
        name
        for each in plain
        if each.symptom.sign == Sign.RESULT
        and each.case.mode == "eager"
        and each.failure.ran
        and each.failure.case.formula == lab.base.formula
        for name in each.failure.faulty
    )
    found = [f"A fault spoils {spoiled} on plain input, and may hide others there."] * bool(spoiled)
    for first in outcome.doubted[:1]:
        found.append(
            f"No verdict was reached on {len(outcome.doubted)} of the generated cases, such as "
            f"{first.case}. They failed on one seed only, within the example's own limit, or only with "
            "torch's fused attention."
        )
    is_sound = lab.one(lab.base).is_right
    return [*lab.profile.gaps, *found, *_of_probes(lab), *_of_variety(lab, is_sound), *_of_paths(lab)]
