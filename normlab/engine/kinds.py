"""The table of kinds. The first rule that fits a shrunk failure names it, by what it needs and shows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from normlab.core.cases import AFTER_OTHER_SIZES, SIXTEEN_BITS, Case, Recipe
from normlab.core.measurement import Measurement, Reason
from normlab.core.tracing import Event, What
from normlab.engine import compiled
from normlab.engine.axes import repeats
from normlab.engine.lab import Lab
from normlab.engine.shrinking import Shrunk
from normlab.engine.symptoms import Sign

MOST_CHECKED_ELEMENTS = 2**22
OFFSET_LIMIT = 2**31
GROSS = 0.5  # of the true values' size. Rounding does not reach that on ordinary input, even in 16 bits
TINY_SIZE, GROSS_WHEN_TINY = 8, 0.15  # one lost element shows there, and rounding has nothing to add up


@dataclass(frozen=True)
class Clue:
    kind: str
    name: str  # report/kinds.py has the words for each
    facts: dict[str, Any] = field(default_factory=dict)
    location: str | None = None
    events: tuple[Event, ...] = ()  # those that show it, where no further trace is needed
    shown: Shrunk | None = None  # another failure that shows it better


Rule = Callable[[Any, Shrunk], Clue | None]  # it takes the lab of the subject whose table it is in


def _error(lab: Lab, shrunk: Shrunk) -> Clue | None:
    if shrunk.symptom.sign != Sign.ERROR:
        return None
    row = shrunk.failure.tensors[shrunk.failure.having("raised")[0]]
    return Clue("target-error", "error", {"code": row.code}, row.location)


def _wrapped_offset(lab: Lab, shrunk: Shrunk) -> Clue | None:
    """The trace of a small case shows where, so no memory is needed for it."""
    is_reached = shrunk.origin.case in lab.requested and lab.profile_of(lab.given).longest_span > OFFSET_LIMIT
    events = lab.noted(What.WRAPS)
    if not is_reached or not events or (shrunk.case.input != shrunk.origin.case.input):
        return None
    return Clue("index-overflow", "wraps", {}, events[0].place.location, events)


def traced_twin(case: Case) -> Case | None:
    """Unless the case is traced itself, or can't be."""
    is_small = case.elements <= MOST_CHECKED_ELEMENTS and case.mode == "eager"
    return case.but(bounds_checked=True, repeat=False) if is_small and not case.usage.bounds_checked else None


def _checked(lab: Lab, shrunk: Shrunk) -> Measurement:
    traced = traced_twin(shrunk.case)
    return lab.one(traced) if traced else shrunk.failure


def _stray(lab: Lab, shrunk: Shrunk) -> Clue | None:
    """One that the passing cases have too is not what spoils this one, unless it has spread NaN."""
    sign, failure, checked = shrunk.symptom.sign, shrunk.failure, _checked(lab, shrunk)
    strays = checked.evidence.noted(What.STRAY)
    if sign == Sign.STRAY:
        strays = tuple(each for each in strays if each.place.location in shrunk.symptom.names)
    elif sign == Sign.OVERWRITE:
        strays = () if shrunk.symptom.left_in(checked) else strays
    elif shrunk.needs_any("calls", "layouts") and not any(each.nan for each in failure.tensors.values()):
        usual = lab.one(lab.base.but(bounds_checked=True)).evidence.noted(What.STRAY) if strays else ()
        strays = tuple(each for each in strays if each.key not in {event.key for event in usual})
    if not strays or sign == Sign.MISSING:
        return None
    shown = replace(
        shrunk,
        failure=checked,
        symptom=replace(shrunk.symptom, sign=Sign.STRAY, names=(strays[0].place.location,)),
    )
    return Clue("out-of-bounds", "stray", {"strays": strays}, strays[0].place.location, strays, shown)


def _race(lab: Lab, shrunk: Shrunk) -> Clue | None:
    races = shrunk.failure.evidence.noted(What.RACE) if shrunk.symptom.sign == Sign.RACE else ()
    return Clue("unrepeatable", "race", {"race": races[0]}, races[0].place.location, races) if races else None


def _overwrite(lab: Lab, shrunk: Shrunk) -> Clue | None:
    """Gradients can be spoiled by an operand that forward wrote over, unless the op is meant to do that."""
    failure = shrunk.failure
    changed = failure.evidence.overwritten
    is_result = shrunk.symptom.sign == Sign.RESULT and set(failure.having("wrong")) == set(failure.faulty)
    may_follow = is_result and set(failure.faulty) <= set(failure.gradients) and not failure.case.reference
    follows = (
        may_follow
        and changed
        and not shrunk.needs_any("calls", "layouts")
        and lab.one(failure.case.but(no_grad=True)).evidence.overwritten
    )
    if shrunk.symptom.sign != Sign.OVERWRITE and not follows:
        return None
    in_bounds = [name for name in changed if name in _checked(lab, shrunk).evidence.overwritten]
    return Clue("input-overwritten", "overwrite", {"names": in_bounds or changed})


def _miscompiled(lab: Lab, shrunk: Shrunk) -> Clue | None:
    case = shrunk.case
    if "mode" not in shrunk.needs:
        return None
    stage = compiled.first_stage(lab.one, case)
    if shrunk.needs_any("calls", "layouts") and case.usage.sequence != compiled.OTHER_NUMBERS:
        return Clue("special-case", "compiled-condition", {"stage": stage})
    return Clue("miscompiled", "compiled", {"stage": stage, "cure": compiled.cure(lab.one, case, stage)})


def _varies(measurement: Measurement) -> bool:
    return any(tensor.unrepeatable for tensor in measurement.tensors.values())


def _unrepeatable(lab: Lab, shrunk: Shrunk) -> Clue | None:
    """If a plain call varies, any control may pass or fail by luck, so what a failure needs means nothing."""
    if not shrunk.origin.having("wrong") or shrunk.failure.having("unwritten"):
        return None
    plain = [each for each in map(lab.one, repeats(lab, lab.base)) if each.having("wrong")]
    # With a strided operand, a stray read would vary too. On another stream, so does a late launch.
    own = [
        each
        for each in (shrunk.failure, shrunk.origin)
        if not (each.case.input.layout or "stream" in shrunk.needs)
    ]
    if varying := next(filter(_varies, plain + own), None):
        shown = replace(shrunk, failure=varying, needs=())
        return _stray(lab, shown) or Clue("unrepeatable", "varies", shown=shown)
    if plain and plain[0].case.shape == lab.base.shape and lab.cures(plain[0], fresh=True):
        return Clue("unrepeatable", "stale", shown=replace(shrunk, failure=plain[0], needs=()))
    return None


def _by_need(axis: str, kind: str) -> Rule:
    return lambda lab, shrunk: Clue(kind, axis) if axis in shrunk.needs else None


def _missing(lab: Lab, shrunk: Shrunk) -> Clue | None:
    is_missing = shrunk.symptom.sign == Sign.MISSING and not shrunk.needs_any("calls")
    return Clue("gradient-missing", "missing") if is_missing else None


def _of_the_call(lab: Lab, shrunk: Shrunk) -> Clue | None:
    is_only_revealed = shrunk.failure.because(Reason.ROUNDED) == shrunk.failure.faulty  # by fp32 parameters
    is_special = shrunk.needs_any("calls") and shrunk.failure.is_clearly_wrong and not is_only_revealed
    return Clue("special-case", "condition") if is_special else None


def unwritten(lab: Lab, shrunk: Shrunk) -> Clue | None:
    return Clue("unwritten-memory", "unwritten") if shrunk.failure.having("unwritten") else None


def is_inexact(failure: Measurement) -> bool:
    return bool(failure.having("wrong")) and all(failure.tensors[name].elements for name in failure.faulty)


def _is_gross(failure: Measurement, share: float) -> bool:
    tensors = [failure.tensors[name] for name in failure.faulty]
    return any(each.nan or (each.max_abs or 0) > share * (each.true_rms or float("inf")) for each in tensors)


def narrow(lab: Lab, shrunk: Shrunk) -> Clue | None:
    """To pass in fp32 is not enough, since a kernel may have another path for 16 bits, with any bug in it."""
    failure, case = shrunk.failure, shrunk.case
    if case.dtype not in SIXTEEN_BITS or not is_inexact(failure):
        return None
    if case.but(sizes=(), item=None).input == Recipe() and case.width > 2:
        sizes = {name: min(size, TINY_SIZE) for name, size in lab.sizes(case).items()}
        tiny = lab.variant(case, sizes) if case.mode == "eager" else None
        if _is_gross(failure, GROSS) or (tiny and _is_gross(lab.one(tiny), GROSS_WHEN_TINY)):
            return None
    return (
        Clue("narrow-intermediate", "narrow")
        if lab.cures(failure, dtype="fp32", rounded_to=case.dtype)
        else None
    )


def _lasting_state(lab: Lab, shrunk: Shrunk) -> Clue | None:
    """A global cache, or an example's module, outlives the case, so only a new import is a fair control."""
    origin = shrunk.origin
    is_preceded = origin.case.usage.sequence == AFTER_OTHER_SIZES or (origin.case.input.item or 1) > 1
    may_be = is_preceded or ("sizes" in shrunk.needs and origin.case in lab.probes and origin.ran)
    if not may_be or origin.case.mode != "eager" or not lab.cures(origin, sequence=None, fresh=True):
        return None
    again = origin if is_preceded else lab.one(origin.case.but(sequence=AFTER_OTHER_SIZES, fresh=True))
    shown = replace(shrunk, failure=again if again.faulty else origin, needs=())
    return Clue("shared-state", "sequence", {"sequence": AFTER_OTHER_SIZES}, shown=shown)


def _does_not_recur(lab: Lab, shrunk: Shrunk) -> Clue | None:
    """Each worker has its own state of the target, so a control may pass only because it ran later."""
    failure, case = shrunk.failure, shrunk.case
    is_single = case.mode == "eager" and not case.repeat and shrunk.symptom.sign == Sign.RESULT
    if not is_single or not failure.having("wrong") or failure.having("unwritten"):
        return None
    # The traced twin is a second run that is known already, and it mostly settles this.
    reruns = map(lab.one, filter(None, (traced_twin(case), case.but(repeat=True))))
    if not all(shrunk.symptom.cured_in(each, failure) for each in reruns):
        return None
    first = lab.one(lab.base.but(fresh=True, repeat=True))
    if _varies(first):
        return Clue("unrepeatable", "varies", shown=replace(shrunk, failure=first, needs=()))
    if case.usage.sequence or case.usage.side_stream:  # these depend on state or on timing by design
        return None
    return _lasting_state(lab, shrunk) or Clue("unrepeatable", "varies", shown=replace(shrunk, needs=()))


def _gradient_formula(lab: Lab, shrunk: Shrunk) -> Clue | None:
    failure = shrunk.failure
    if (
        set(shrunk.needs) - {"dtype"}
        or not failure.having("wrong")
        or set(failure.faulty) - set(failure.gradients)
    ):
        return None
    outputs = lab.profile.differentiable_outputs
    if len(outputs) > 1:
        outputs = tuple(name for name in outputs if lab.one(failure.case.but(through=name)).faulty)
    return Clue("gradient-formula", "formula", {"outputs": outputs})


def _of_the_input(lab: Lab, shrunk: Shrunk) -> Clue | None:
    is_special = shrunk.needs and not shrunk.failure.because(Reason.MALFORMED)
    return Clue("special-case", "condition") if is_special else None


# Those with the sharpest evidence come first. A subject may put its own between these groups.
FIRST: tuple[Rule, ...] = (
    _error,
    _wrapped_offset,
    _stray,
    _race,
    _miscompiled,
    _overwrite,
    _missing,
    _unrepeatable,
    _does_not_recur,
    _by_need("stream", "stream-ignored"),
    _by_need("sequence", "shared-state"),
)
BY_THE_CALL: tuple[Rule, ...] = (_by_need("layout", "strides-ignored"), _of_the_call)
LAST: tuple[Rule, ...] = (_lasting_state, _gradient_formula, _of_the_input)
GENERAL = (*FIRST, *BY_THE_CALL, unwritten, narrow, *LAST)
UNEXPLAINED = Clue("unexplained", "unexplained")
