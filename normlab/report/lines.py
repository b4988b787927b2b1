"""What each event of a trace means, and so the lines that a finding points at."""

from collections.abc import Callable, Iterable

from normlab.core.finding import listed
from normlab.core.tracing import Event, Line, What

MOST_LINES = 5
MOST_BEHIND = 2  # of an event, where others are confirmed too
_OPERATIONS = {
    "fadd": "an addition",
    "fsub": "a subtraction",
    "fneg": "a negation",
    "fmul": "a product",
    "fdiv": "a division",
    "reduce": "a reduction",
    "dot": "a matrix product",
    "fp_trunc": "a cast",
    "extern_elementwise": "a function",
}
_PATTERNS = {
    "factor": "they are {:.3g} times the true values",
    "shift": "they are off by {:.3g}",
    "displaced": "they lie {} elements from their places",
}


def _operation(event: Event) -> str:
    return _OPERATIONS.get(event.fact("operation"), event.fact("operation"))


def _lanes(event: Event) -> str:
    count = event.fact("lanes")
    lanes = "1 masked-off lane counts" if count == 1 else f"{count} masked-off lanes count"
    return f"{lanes} here, as {event.fact('value'):.3g}"


def _unstored(event: Event) -> str:
    share = f"{event.fact('count')} of the {event.fact('of')}" if event.fact("count") else "some"
    return f"{share} elements of {event.fact('tensor')} are never stored"


def _factor(event: Event) -> str:
    factor, (_, operation, slot) = event.fact("factor"), event.fact("tensor")
    if operation in ("fadd", "fsub"):
        term = f"the {'second' if slot else 'first'} term of {_operation(event)}"
    else:
        term = (
            "the stored value"
            if "store" in operation or "atomic" in operation
            else f"the argument of {_operation(event)}"
        )
    how = (
        "negated"
        if abs(factor + 1) < 0.02
        else "left out"
        if abs(factor) < 0.02
        else f"multiplied by {factor:.5g}"
    )
    return f"the result is right if {term} here is {how}"


def _wrote(event: Event) -> str:
    if not event.fact("programs"):
        return f"a store of {event.kernel}, the last launch before the wrong result"
    programs, pattern = event.fact("programs"), event.fact("pattern")
    who = f"program{'s' * (len(programs) > 1)} {listed(map(str, programs), 4)} of {event.kernel}"
    if event.fact("is_input"):
        return f"{who} wrote over {event.fact('result')} here"
    how = f": {_PATTERNS[pattern[0]].format(pattern[1])}" if pattern else ""
    return f"{who} stored the wrong elements of {event.fact('result')} here{how}"


def _text(template: str) -> Callable[[Event], str]:
    return lambda event: template.format(kernel=event.kernel, **dict(event.facts))


_MEANINGS: dict[What, Callable[[Event], str]] = {
    What.STRAY: _text("this {access} leaves its tensor"),
    What.RACE: _text(
        "programs share elements of {tensor} here, with no atomic, and their order changes the result"
    ),
    What.READS_UNWRITTEN: _text("loads elements of {tensor} that nothing has written"),
    What.STRIDED: _text("reaches {tensor}, which is a view with strides {strides} only in the failing case"),
    What.WRAPS: _text("computes an offset into {tensor} in 32 bits, which wraps from 2,147,483,648 elements"),
    What.UNLOADED: _text("{count} of the {of} elements of {tensor} that matter are never loaded"),
    What.UNSTORED: _unstored,
    What.WROTE: _wrote,
    What.NAN: lambda event: f"NaN is first made here, by {_operation(event)}",
    What.INFINITY: lambda event: (
        f"infinity is first made here, by {_operation(event)} in {event.fact('dtype')}"
    ),
    What.CLAMP: _text("a clamp changes a value here"),
    What.FILLER: _lanes,
    What.NARROW: _text("gives a value in {dtype}"),
    What.FACTOR: _factor,
    What.EMPTY_GRID: _text("launches {kernel} with no programs"),
    What.EMPTY_LOOP: _text("this loop has no turn only in the failing case"),
    What.TAKEN: _text("only the failing case takes this branch"),
    What.SKIPPED: _text("only the failing case skips this branch"),
    What.PARTIAL_MASK: _text("this mask is partial only in the failing case"),
    What.REPEATED: _text("this loop repeats only in the failing case"),
}
_UNDONE = {What.CLAMP: "without it", What.FILLER: "without them", What.NARROW: "in fp32"}
_PARTS = {
    "mask": "computes its mask",
    "address": "computes its address",
    "loop": "sets the bounds of its loop",
    "index": "gives the 32-bit index that it grows with",
    "grid": "computes the grid",
    "argument": "makes that argument",
    "access": "also reaches that tensor",
    "other access": "stores to the same elements",
    "operand": "computes an operand of that",
    "term": "computes that term",
    "value": "computes the stored value",
    "test": "computes its condition",
    "filler": "fills those lanes",
    "refiller": "turns their filler into an ordinary number",
}
NEVER_EXERCISED = {
    What.SKIPPED: "took the branch at {}",
    What.TAKEN: "took the else of the branch at {}",
    What.WHOLE_MASK: "had a partial mask at {}",
    What.UNREPEATED: "repeated the loop at {}",
}


def _why(event: Event) -> str:
    why = _MEANINGS[event.what](event)
    if event.is_confirmed and event.what in _UNDONE:
        others = ", here and in lines like it," * bool(event.fact("with_others"))
        why += f"; {_UNDONE[event.what]}{others} the result is right"
    return why


def lines_of(events: Iterable[Event]) -> tuple[Line, ...]:
    """The first event and others of its sort, with what lies behind them. Weaker ones fill any room."""
    events = list(events)
    rivals = [
        each for each in events if (each.what, each.is_confirmed) == (events[0].what, events[0].is_confirmed)
    ][:3]
    found: dict[str, Line] = {}

    def add(event: Event, behind: slice) -> None:
        found.setdefault(event.place.location, Line(event.place.location, event.place.code, _why(event)))
        for part, place in event.behind[behind]:
            found.setdefault(place.location, Line(place.location, place.code, _PARTS[part]))

    for event in rivals[:1]:
        add(event, slice(MOST_BEHIND))
    for behind in (slice(0), slice(None)):
        for event in rivals:
            add(event, behind)
    # After a confirmed cause, a guess would only mislead.
    for event in events if events and not events[0].is_confirmed else ():
        add(event, slice(MOST_BEHIND))
    return tuple(found.values())[:MOST_LINES]


def lines_text(lines: list[dict[str, str]]) -> str:
    """Each line of source, with its reason below it."""
    widest = max((len(line["location"]) for line in lines), default=0)
    return "\n".join(
        f"{line['location']:{widest}}  {line['code']}\n{'':{widest}}  ^ {line['why']}" for line in lines
    )
