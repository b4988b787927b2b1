"""The paths through a kernel that no traced case took, and the sizes that may take them."""

from collections.abc import Callable, Iterable, Iterator

from normlab.core.cases import Case
from normlab.core.tracing import Event, What
from normlab.engine.lab import Lab

MOST_TRACED, AT_ONCE = 8, 4
MOST_ELEMENTS = 2**15  # of a case that is traced for this alone
MOST_ROWS = 300
# An event, and the one whose absence at that line means that a path was never taken.
_COUNTERPARTS = {
    What.SKIPPED: What.TAKEN,
    What.TAKEN: What.SKIPPED,
    What.WHOLE_MASK: What.PARTIAL_MASK,
    What.UNREPEATED: What.REPEATED,
}


def unexercised(lab: Lab) -> list[Event]:
    seen = {event.key: event for each in lab.probes.values() for event in each.evidence.events}
    return [
        event
        for (what, *rest), event in seen.items()
        if what in _COUNTERPARTS and (_COUNTERPARTS[what], *rest) not in seen
        if what != What.TAKEN or event.fact("has_else")
    ]


def _at_constants(lab: Lab) -> Iterator[Case | None]:
    """Each size at and just past the numbers that an untaken branch compares with."""
    for number in dict.fromkeys(
        number for event in unexercised(lab) for number in event.fact("numbers") or ()
    ):
        for name in lab.sizes(lab.base):
            least = {other: min(size, 3) for other, size in lab.sizes(lab.base).items()}
            for size in (number, number + 1):
                yield lab.variant(lab.base, least | {name: size}) or lab.variant(lab.base, {name: size})


def _can_be_traced(case: Case) -> bool:
    return 0 < case.elements <= MOST_ELEMENTS and case.rows <= MOST_ROWS


def _extremes(lab: Lab, choose: Callable[..., Case]) -> list[Case]:
    """One for each size, of the passing probes that only have other sizes."""
    plain = [
        case
        for case, each in lab.probes.items()
        if each.is_right and each.evidence.launches and _can_be_traced(case)
        if case.but(shape=lab.base.shape, sizes=lab.base.input.sizes) == lab.base
    ]
    names = reversed(lab.sizes(lab.base)) if plain else ()
    return [choose(plain, key=lambda case: lab.sizes(case)[name]) for name in names]  # noqa: B023


def _needs_more_traces(lab: Lab) -> bool:
    """A branch on a constant alone, such as a flag, is not worth a trace for each size."""
    return any(not event.fact("is_constant") or event.fact("numbers") for event in unexercised(lab))


def _traced(cases: Iterable[Case]) -> list[Case]:
    return [case.but(bounds_checked=True) for case in dict.fromkeys(cases)]


def _worth_tracing(lab: Lab, chosen: Iterable[Case] = ()) -> list[Case]:
    """The largest always are, since a race shows only where a size is shared among several programs."""
    others = [*_extremes(lab, min), *chosen] if _needs_more_traces(lab) else []
    return _traced([*_extremes(lab, max), *others])


def expect_the_longest_trace(lab: Lab, likely: list[Case]) -> None:
    """It would be the last probe to end."""
    if lab.one(lab.base).evidence.launches:
        lab.expect(_traced(sorted(filter(_can_be_traced, likely), key=lambda case: case.rows)[-1:]))


def start_early(lab: Lab) -> None:
    """A trace takes seconds, in which other probes can run."""
    lab.expect(_worth_tracing(lab)[:AT_ONCE])


def exercise(lab: Lab) -> None:
    if not lab.varies("sizes"):
        return
    chosen = [case for case in _at_constants(lab) if case and case.elements <= 2**20][: 3 * MOST_TRACED]
    lab.probe(chosen)
    for first in range(0, MOST_TRACED, AT_ONCE):
        traced = _worth_tracing(lab, (case for case in chosen if case.rows <= MOST_ROWS))
        lab.probe(traced[first : first + AT_ONCE])
