"""The one experiment: put a choice back, and see whether the failure goes. Then make the sizes small."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from normlab.core.cases import Case
from normlab.core.measurement import Measurement
from normlab.engine.axes import AXES, BY_NAME
from normlab.engine.lab import Lab
from normlab.engine.symptoms import Sign, Symptom

MOST_TRIES = 40
MOST_NEIGHBOURS = 16
TRIES_AT_ONCE = 6
MOST_ELEMENTS = 2**23  # of a case that is tried on the way down


@dataclass(frozen=True)
class Shrunk:
    failure: Measurement
    symptom: Symptom
    needs: tuple[str, ...]  # the axes without which it passes
    origin: Measurement  # the failure that was first seen
    passing: Case | None = None  # one step away
    edge: str | None = None  # the size in which `passing` differs, if it does
    nearest_usual: Case | None = None  # with no edge: it fails too, with each size put back that can be

    @property
    def case(self) -> Case:
        return self.failure.case

    def needs_any(self, *groups: str) -> bool:
        return any(BY_NAME[name].group in groups for name in self.needs)


def isolate(lab: Lab, origin: Measurement, symptom: Symptom) -> Shrunk:
    """A choice whose absence proves nothing, as when the target then refuses, stays and is not blamed."""
    failure, needs = origin, []
    for axis in AXES if lab.one(lab.base).ran else ():
        case = axis.put_back(lab, failure.case)
        if case in (None, failure.case) or not (axis.is_worth_a_compile or failure.case.mode == "eager"):
            continue
        assert case is not None
        control = lab.one(case)
        if cured := symptom.cured_in(control, failure):
            needs.append(axis.name)
            symptom = cured
            simpler = map(lab.one, axis.simpler(lab, failure.case) if case.mode == "eager" else ())
            failure = next((each for each in simpler if symptom.left_in(each) == symptom), failure)
        elif (left := symptom.left_in(control)) and control.ran == failure.ran:
            failure, symptom = control, left
    if needs and failure is not origin:  # a choice that was needed may not be any more
        return replace(isolate(lab, failure, symptom), origin=origin)
    return Shrunk(failure, symptom, tuple(needs), origin)


def _smaller_sizes(size: int) -> list[int]:
    """A fault mostly starts just past a power of two. Size 1, where much degenerates, comes last."""
    past_powers = [2**exponent + 1 for exponent in range(1, size.bit_length())]
    tried = dict.fromkeys([2, *past_powers[:3], *past_powers[3::2], 6, 48, size // 2, 1])
    return [each for each in tried if 0 < each < size]


def _smaller(lab: Lab, case: Case) -> Iterator[Case | None]:
    for name, size in lab.sizes(case).items():
        sizes = lab.search.sizes.get(name) or _smaller_sizes(size)
        yield from (
            lab.variant(case, {name: each}) for each in sizes if lab.least_size.get(name, 1) <= each < size
        )


def _side_by_side(lab: Lab, tries: Iterable[Case | None]) -> Iterator[Case]:
    """Two tries are mostly enough. Where they are not, idle workers start on the next few."""
    cases = filter(None, tries)
    yield from itertools.islice(cases, 2)
    while group := lab.expect(itertools.islice(cases, TRIES_AT_ONCE)):
        yield from group


def _neighbours(lab: Lab, case: Case) -> Iterator[Case]:
    sizes, usual = lab.sizes(case), lab.sizes(lab.base)
    steps = {
        name: [size - 1, size + 1, 1 << max(size.bit_length() - 1, 0), 1 << size.bit_length(), usual[name]]
        for name, size in sizes.items()
    }
    for nearest in zip(*steps.values(), strict=True):
        for name, size in zip(steps, nearest, strict=True):
            is_other = lab.least_size.get(name, 1) <= size != sizes[name]
            if is_other and (found := lab.variant(case, {name: size})):
                yield found


def _control(lab: Lab, shrunk: Shrunk, failure: Measurement) -> Case | None:
    """The failure with the first thing that it needs put back, other than its sizes, if that cures it."""
    name = next((name for name in shrunk.needs if name not in ("sizes", "dtype")), None)
    case = BY_NAME[name].put_back(lab, failure.case) if name else None
    return case if case and shrunk.symptom.cured_in(lab.one(case), failure) else None


def _shows(lab: Lab, shrunk: Shrunk, case: Case | None) -> bool:
    """As clearly, and for the same reason."""
    if case is None or case.elements > MOST_ELEMENTS:
        return False
    seen, was = lab.one(case), shrunk.failure
    if not shrunk.symptom.left_in(seen) or seen.ran != was.ran:
        return False
    if shrunk.symptom.sign == Sign.RESULT:
        is_fainter = was.is_clearly_wrong and not seen.is_clearly_wrong
        if (
            is_fainter
            or bool(seen.having("unwritten")) != bool(was.having("unwritten"))
            or lab.is_doubtful(seen)
        ):
            return False
    return set(shrunk.needs) <= {"sizes", "dtype"} or _control(lab, shrunk, seen) is not None


def _at_threshold(lab: Lab, case: Case, name: str, shows: Callable[[Case], bool]) -> Case:
    """Bisects a size that is still large."""
    right, wrong = lab.sizes(case)[name] // 2, lab.sizes(case)[name]
    while wrong > right + 1 and wrong > 8:
        middle = wrong - 1 if (wrong - 1).bit_count() == 1 else (right + wrong) // 2
        smaller = lab.variant(case, {name: middle})
        if smaller and shows(smaller):
            case, wrong = smaller, middle
        else:
            right = middle
    return case


def is_costly(failure: Measurement) -> bool:
    """Each try would take a compile, or perhaps a new worker."""
    return failure.case.mode != "eager" or bool(failure.having("crashed"))


def with_control(lab: Lab, shrunk: Shrunk) -> Shrunk:
    """With a passing case that takes no search."""
    passing = _control(lab, shrunk, shrunk.failure)
    if passing is None and shrunk.needs:
        passing = BY_NAME[shrunk.needs[0]].put_back(lab, shrunk.case)
    is_right = passing and shrunk.symptom.cured_in(lab.one(passing), shrunk.failure)
    return replace(shrunk, passing=passing if is_right else None)


def _is_resized(lab: Lab, failure: Measurement) -> bool:
    return not is_costly(failure) and lab.varies("sizes") and lab.one(lab.base).ran


def likely_steps(lab: Lab, failure: Measurement) -> Iterator[Case]:
    """Those of `minimise`, if each size goes down to 2, or else each to 1. Most faults allow that."""
    for least in (2, 1) if _is_resized(lab, failure) else ():
        case = failure.case
        for name, size in lab.sizes(case).items():
            sizes = [each for each in (2, 1) if lab.least_size.get(name, 1) <= each < size]
            steps = {each: lab.variant(case, {name: each}) for each in sizes}
            yield from filter(None, steps.values())
            case = steps.get(least) or case


def minimise(lab: Lab, shrunk: Shrunk, is_of_its_kind: Callable[[Shrunk], bool]) -> Shrunk:
    """At its smallest sizes, and beside its nearest passing case."""
    case, tried = shrunk.case, set[Case]()
    if not _is_resized(lab, shrunk.failure):
        return with_control(lab, shrunk)

    def shows(candidate: Case) -> bool:
        return _shows(lab, shrunk, candidate) and is_of_its_kind(replace(shrunk, failure=lab.one(candidate)))

    def is_still_failing(candidate: Case) -> bool:
        if candidate in tried or len(tried) >= MOST_TRIES:
            return False
        tried.add(candidate)
        return shows(candidate)

    while smaller := next(filter(is_still_failing, _side_by_side(lab, _smaller(lab, case))), None):
        case = smaller
    for name in lab.sizes(case) if "sizes" in shrunk.needs or not shrunk.needs else ():
        case = _at_threshold(lab, case, name, shows)
    small = with_control(lab, replace(shrunk, failure=lab.one(case)))
    near = _neighbours(lab, case) if "sizes" in shrunk.needs or not small.passing else iter(())
    for other in _side_by_side(lab, itertools.islice(near, MOST_NEIGHBOURS)):
        name = next(name for name, size in lab.sizes(other).items() if size != lab.sizes(case)[name])
        # A few elements may be right by luck, so it must also pass with the other sizes as they were.
        fuller = lab.variant(shrunk.case, {name: lab.sizes(other)[name]}) or other
        if other.elements <= MOST_ELEMENTS and all(
            lab.passes(each) and not shrunk.symptom.left_in(lab.one(each))
            for each in (other, fuller)
            if each.elements <= MOST_ELEMENTS
        ):
            return replace(small, passing=other, edge=name)
    if "sizes" in shrunk.needs:
        for name, usual in lab.sizes(lab.base).items():
            if (nearer := lab.variant(case, {name: usual})) and shows(nearer):
                case = nearer
        return replace(small, nearest_usual=case)
    return small
