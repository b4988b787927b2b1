"""From eager measurements to findings: attribute each failure to one cause, group them, and shrink."""

import re
from dataclasses import dataclass, replace

from normlab.core.cases import Case, shape_text
from normlab.core.errors import JobFailed
from normlab.core.finding import Finding, Kind, symptom
from normlab.core.measurement import Comparison, Measurement
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.detectors import detectors_for
from normlab.diagnose.general import out_of_bounds, special_case
from normlab.diagnose.raising import printed_by
from normlab.diagnose.trials import CURED_BY, Trials, is_clear

UNEXPLAINED = Kind(
    "unexplained",
    cause="None of the known kinds fits.",
    remedy="Start from the case above, and compare its tensors with normlab.tensors(finding.case).",
)
MOST_SHRUNK_ELEMENTS = 2**27
SHRINKING_ROUNDS = 2  # one for the rows and one for the width


@dataclass(frozen=True)
class Sighting:
    measurement: Measurement
    detector: Detector
    explanation: Explanation
    explains_result: bool = True  # False where only the evidence shows the fault

    @property
    def cause(self) -> tuple[str, str]:
        return self.detector.kind.name, self.explanation.group


def places(failure: Measurement) -> str:
    found = [(name, failure.tensors[name].places) for name in failure.faulty if failure.tensors[name].places]
    return f"The far-off elements of {found[0][0]} lie {found[0][1]}." if found else ""


def _clue(failure: Measurement, trials: Trials) -> Explanation | None:
    if not failure.faulty:
        return None
    plain = trials.base.but(dtype=failure.case.dtype)
    outcome = "passes" if trials.passes(plain, failure.faulty) else "fails too"
    control = f"Normal input of shape {shape_text(plain.shape)} {outcome}." if not plain.reference else ""
    return Explanation(f"No experiment singled out a cause. {control} {places(failure)}")


_LAST_RESORT = Detector(UNEXPLAINED, _clue)


def _relative_error(tensor: Comparison) -> float:
    if tensor.nan or tensor.inf or tensor.error_rms is None:
        return float("inf")
    return tensor.error_rms / (tensor.true_rms or 1.0)


def _repeats(failure: Measurement, plain: Measurement) -> bool:
    """Whether the fault on plain input is enough to account for this failure.

    Experiments on it would mislead: one near its limit is cured by any change, and one far past it by none.
    """
    if failure.case == plain.case or not failure.faulty or not set(failure.faulty) <= set(plain.faulty):
        return False
    errors = [
        (_relative_error(failure.tensors[name]), _relative_error(plain.tensors[name]))
        for name in failure.faulty
    ]
    is_same_verdict = all(
        failure.tensors[name].verdict == plain.tensors[name].verdict for name in failure.faulty
    )
    return is_same_verdict and (
        not is_clear(failure) or all(own <= CURED_BY * usual for own, usual in errors)
    )


def _attribute(failure: Measurement, trials: Trials) -> Sighting | None:
    if not failure.faulty and not failure.having("raised"):
        return None
    plain = trials.run(trials.base)
    if _repeats(failure, plain):
        return _attribute(plain, trials)
    for detector in (*detectors_for(trials.profile.detectors), _LAST_RESORT):
        try:
            explanation = detector.explain(failure, trials)
        except JobFailed:  # the target broke during the experiment, which then proves nothing
            continue
        if explanation:
            return Sighting(failure, detector, explanation)
    return None


def sightings_in(measurement: Measurement, trials: Trials) -> list[Sighting]:
    attributed = _attribute(measurement, trials)
    in_bounds = out_of_bounds.without_stray_stores(measurement, trials)
    observed = [
        Sighting(in_bounds, detector, explanation, explains_result=False)
        for detector in detectors_for(trials.profile.detectors)
        if (explanation := detector.observe(in_bounds))
    ]
    if attributed is None:
        return observed
    return [attributed, *(each for each in observed if each.cause != attributed.cause)]


def _as_an_example(sighting: Sighting) -> tuple[int, ...]:
    """Sorts a clear and ordinary failure first, and one that has no other fault."""
    measurement, case = sighting.measurement, sighting.measurement.case
    has_other_fault = bool(measurement.faulty) and not sighting.explains_result
    is_unusual = case.width < 3 or not case.rows or (len(case.shape) == 1 and not case.reference)
    return (
        has_other_fault,
        not is_clear(measurement),
        is_unusual,
        len(case.usage.words()),
        case.dtype != "fp32",
    )


def _at(case: Case, like: Sighting, trials: Trials) -> Sighting | None:
    """The same fault in another case, if it shows as clearly there."""
    measurement = trials.run(case)
    if like.explains_result and like.measurement.faulty and not is_clear(measurement):
        return None
    same = (each for each in sightings_in(measurement, trials) if each.cause == like.cause)
    return next((each for each in same if each.explains_result == like.explains_result), None)


def _smallest(sighting: Sighting, trials: Trials) -> Sighting:
    if sighting.explanation.refine:
        explanation, measurement = sighting.explanation.refine()
        return replace(sighting, measurement=measurement, explanation=explanation)
    too_costly = (
        sighting.measurement.having("crashed") or sighting.measurement.case.elements > MOST_SHRUNK_ELEMENTS
    )
    for _ in range(SHRINKING_ROUNDS if sighting.detector.shrinks and not too_costly else 0):
        candidates = trials.profile_of(sighting.measurement.case).smaller
        sighting = next(filter(None, (_at(case, sighting, trials) for case in candidates)), sighting)
    return sighting


def _finding(sightings: list[Sighting], trials: Trials) -> Finding:
    example = min(sightings, key=lambda each: (*_as_an_example(each), each.measurement.case.elements))
    shown = _smallest(example, trials)
    measurement, explanation, kind = shown.measurement, shown.explanation, shown.detector.kind
    parts = [symptom(measurement) if shown.explains_result else f"With {measurement.case}:", explanation.text]
    if kind.names_a_place:
        others = dict.fromkeys(each.explanation.text for each in sightings)
        said = set(re.findall(r"\w+", explanation.text))
        parts += [f"In another case: {text}" for text in others if set(re.findall(r"\w+", text)) - said][:4]
    if measurement.case.reference and shown.explains_result and kind != UNEXPLAINED:
        parts.append(places(measurement))
    summary = " ".join(" ".join([*parts, printed_by(measurement)]).split())
    finding = Finding.of(kind, summary, measurement.case, explanation.location, len(sightings))
    return replace(finding, condition=explanation.condition)


def eager_findings(sightings: list[Sighting], accounted: set[str], trials: Trials) -> list[Finding]:
    """A tensor in `accounted` is wrong for a known reason, so its vaguer failures are not reported again."""
    by_cause: dict[tuple[str, str], list[Sighting]] = {}
    for sighting in sightings:
        is_vague = sighting.detector.kind.name in (UNEXPLAINED.name, "gradient-formula")
        is_vague |= sighting.detector is special_case.OF_INPUT
        if not (is_vague and set(sighting.measurement.faulty) <= accounted):
            by_cause.setdefault(sighting.cause, []).append(sighting)
    in_order = sorted(by_cause.values(), key=lambda group: group[0].detector.kind == UNEXPLAINED)
    return [_finding(group, trials) for group in in_order]


def spoiled_on_plain_input(sightings: list[Sighting], trials: Trials) -> dict[str, str]:
    """Such a tensor is bound to fail controls everywhere else. Gives the kind that spoils each."""
    return {
        name: each.detector.kind.name
        for each in sightings
        if each.measurement.case == trials.base and each.explains_result
        if each.detector.kind.name not in (UNEXPLAINED.name, "gradient-formula")
        for name in each.measurement.faulty
    }
