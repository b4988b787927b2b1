"""Checks eager launches of Triton kernels by interpreting them: for strays, for races, and for a trace.

On the CPU a launch is interpreted anyway. On a GPU it is first interpreted on copies of its storages.
"""

import itertools
import math
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from normlab.core.errors import CannotEmulate
from normlab.core.tracing import Event, Place, What
from normlab.emulation import call_sites, interpreter
from normlab.emulation.addresses import Memory
from normlab.emulation.ledger import Conflict, Ledger, bytes_of
from normlab.emulation.rewriting import OutOfTime
from normlab.emulation.tracing import Tracer, Undo
from normlab.hooks.launching import Launch, Proceed, around, on_any_binary

# Every deadline of a trace is in processor time, so that a busy machine does not change what it finds.
SECONDS_FOR_A_KERNEL = 2.0  # on a GPU
_MOST_BYTES_COPIED = 2**30
_LONGEST_LATER_AXIS = 65535  # CUDA's limit
_TOO_SLOW = "Interpreting it took too long, so only some of its programs were run."


@dataclass
class Traced:
    """One launch."""

    tracer: Tracer
    ledger: Ledger


@dataclass
class Trace:
    is_detailed: bool = False  # every operation is followed, and not only the accesses
    stands_in: bool = False  # for the GPU: what the interpreter computes is the result
    undo: Undo | None = None
    deadline: float = math.inf  # when it stands in
    events: dict[tuple[Any, ...], Event] = field(default_factory=dict)  # by their keys, in order of time
    unchecked: list[str] = field(default_factory=list)
    launches: list[Traced] = field(default_factory=list)  # when it stands in
    stored: "weakref.WeakKeyDictionary[Any, Event]" = field(default_factory=weakref.WeakKeyDictionary)

    def add(self, event: Event) -> None:
        self.events.setdefault((*event.key, event.fact("access")), event)

    def noted(self, *whats: What) -> list[Event]:
        return [event for event in self.events.values() if event.what in whats]

    def leave_out(self, kernel: str, reason: str) -> None:
        sentence = f"The bounds of {kernel} were not fully checked. {reason}"
        if sentence not in self.unchecked:
            self.unchecked.append(sentence)


@dataclass
class _Interpreted:
    """A launch, which can be interpreted more than once."""

    kernel: Any
    arguments: Mapping[str, Any]
    signature: Mapping[str, str]
    sizes: list[int]
    deadline: float = math.inf

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        found = {name: interpreter.tensor_behind(value) for name, value in self.arguments.items()}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def programs(self) -> Iterator[interpreter.Program]:
        """A GPU promises no order. Where time may run out, the likeliest to stray come first: both ends."""
        if self.deadline == math.inf:
            return itertools.product(*map(range, self.sizes))
        count = math.prod(self.sizes)
        turns = (count - 1 - turn // 2 if turn % 2 else turn // 2 for turn in range(count))
        return (tuple(map(int, np.unravel_index(index, self.sizes))) for index in turns)

    def run(self, memory: Memory, programs: Any, *tracing: Any) -> None:
        interpreter.run(
            self.kernel, self.arguments, self.signature, self.sizes, programs, memory, self.deadline, *tracing
        )

    def ledger_for(self, memory: Memory, is_isolated: bool = False) -> Ledger:
        ledger = Ledger(memory, is_isolated)
        for name, tensor in self.tensors.items():
            ledger.follow(name, tensor)
        memory.observer = ledger.note
        return ledger


def _depends_on_order(launch: _Interpreted, first: Ledger) -> bool:
    """Runs it again, backwards and with no program seeing another's stores. Only a race then shows."""
    if first.cells.keys() != {tag for tag, each in first.memory.contents.items() if each.nbytes()}:
        return False
    memory = Memory(launch.kernel.fn.__name__, lambda stray: None, on_copies=True)
    for tensor in launch.tensors.values():
        if (tag := memory.tag_of(tensor)) in first.cells:
            bytes_of(memory.contents[tag]).copy_(first.cells[tag].before)
    with suppress(CannotEmulate, OutOfTime):
        launch.ledger_for(memory, is_isolated=True)
        launch.run(memory, reversed(list(launch.programs())))
        return any(
            not cells.without_atomics(memory.contents[tag]).equal(
                cells.without_atomics(first.memory.contents[tag])
            )
            for tag, cells in first.cells.items()
        )
    return False


def _races(launch: _Interpreted, ledger: Ledger) -> dict[int, Conflict]:
    if ledger.has_signals or ledger.memory.has_strayed:
        return {}
    if ledger.lost_updates:
        return ledger.lost_updates
    return ledger.conflicts if ledger.conflicts and _depends_on_order(launch, ledger) else {}


def _note_accesses(launch: _Interpreted, traced: Traced, trace: Trace, is_whole: bool) -> None:
    tracer, ledger, name = traced.tracer, traced.ledger, traced.tracer.kernel

    def behind(place: Place) -> tuple[tuple[str, Place], ...]:
        return next((each.behind for each in tracer.accesses.values() if each.place == place), ())

    accused = {each.place for each in trace.noted(What.STRAY)}
    for key, stray in trace.events.items():
        if stray.what == What.STRAY and not stray.behind:
            trace.events[key] = tracer.with_cleared_last(replace(stray, behind=behind(stray.place)), accused)
    for tag, (place, store) in _races(launch, ledger).items() if is_whole else ():
        other = (("other access", store),) if store and store != place else ()
        trace.add(Event(What.RACE, place, name, (("tensor", ledger.cells[tag].name),), other + behind(place)))
    for place, argument in ledger.unwritten.items() if ledger.stores_nan else ():
        sources = tuple(("argument", each) for each in tracer.site.arguments.get(argument, ()))
        trace.add(Event(What.READS_UNWRITTEN, place, name, (("tensor", argument),), sources + behind(place)))
    for argument, tensor in launch.tensors.items():
        cells = ledger.cells.get(ledger.memory.tag_of(tensor))
        if cells and (store := cells.store.max()):
            grid = tuple(("grid", each) for each in tracer.site.grid)
            trace.stored[tensor.untyped_storage()] = Event(
                What.UNSTORED, ledger.stores[store - 1], name, (("tensor", argument),), grid
            )


def _interpret(launch: _Interpreted, trace: Trace, memory: Memory) -> None:
    name = launch.kernel.fn.__name__
    tracer = Tracer(
        name,
        call_sites.current(launch.kernel.arg_names, launch.tensors),
        launch.tensors,
        memory,
        trace.add,
        trace.undo,
    )
    if trace.undo:
        return launch.run(memory, launch.programs(), tracer.patches)
    traced, is_whole = Traced(tracer, launch.ledger_for(memory)), False
    trace.launches += [traced] * trace.stands_in
    if not min(launch.sizes) and tracer.site.place:
        trace.add(
            Event(
                What.EMPTY_GRID,
                tracer.site.place,
                name,
                (),
                tuple(("grid", each) for each in tracer.site.grid),
            )
        )
    try:
        launch.run(memory, launch.programs(), *[tracer.patches] * trace.is_detailed)
        is_whole = True
    finally:
        _note_accesses(launch, traced, trace, is_whole)
        memory.observer = None
    if memory.has_unknown_pointers:
        trace.leave_out(name, "It follows pointers that it makes from integers.")


_open_traces: list[Trace] = []


def launch_on_cpu(kernel: Any, grid: Any, arguments: Mapping[str, Any], signature: Mapping[str, str]) -> None:
    """An emulated launch. Within `tracing`, its strays are noted and masked off."""
    launch = _Interpreted(kernel, arguments, signature, interpreter.grid_sizes(grid, arguments))
    if min(launch.sizes) > 0 and max(launch.sizes[1:]) > _LONGEST_LATER_AXIS:
        raise RuntimeError(
            f"invalid argument: only a grid's first axis may exceed {_LONGEST_LATER_AXIS}: {launch.sizes}"
        )
    if not _open_traces:
        return launch.run(Memory(kernel.fn.__name__), launch.programs())
    trace = _open_traces[-1]
    _interpret(replace(launch, deadline=trace.deadline), trace, Memory(kernel.fn.__name__, trace.add))


def _storage_bytes(value: Any) -> int:
    if isinstance(value, tuple):
        return sum(map(_storage_bytes, value))
    tensor = interpreter.tensor_behind(value)
    return 0 if tensor is None else tensor.untyped_storage().nbytes()


def _rehearse(launch: Launch, trace: Trace, deadline: float) -> bool:
    """Says whether its results stand: one that strays could end the process, so the GPU must not run it."""
    arguments, memory = launch.arguments, Memory(launch.name, trace.add, on_copies=True)
    if _storage_bytes(tuple(arguments.values())) > _MOST_BYTES_COPIED:
        trace.leave_out(launch.name, "Its tensors are too large to copy to the CPU.")
        return False
    sizes, is_whole = interpreter.grid_sizes(launch.grid, arguments), False
    try:
        _interpret(
            _Interpreted(
                launch.kernel, arguments, interpreter.declared_types(launch.kernel), sizes, deadline
            ),
            trace,
            memory,
        )
        is_whole = True
    except OutOfTime:
        trace.leave_out(launch.name, _TOO_SLOW)
    except CannotEmulate as error:
        trace.leave_out(launch.name, str(error))
    stands = memory.has_strayed or (trace.stands_in and is_whole)
    if stands:
        memory.copy_back()
    return stands


@contextmanager
def rehearsing(trace: Trace, seconds: float = SECONDS_FOR_A_KERNEL) -> Iterator[None]:
    """Interprets each launch on copies first. Each kernel has that long for all its launches."""
    seconds_left: dict[int, float] = defaultdict(lambda: seconds)
    rehearsed: list[Launch] = []

    def rehearse_and_run(launch: Launch, proceed: Proceed) -> Any:
        built = proceed(replace(launch, warmup=True))
        if launch.warmup or (torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()):
            return built
        built._init_handles()  # raises OutOfResources, as the launch would
        started = time.process_time()
        deadline = trace.deadline if trace.stands_in else started + seconds_left[id(launch.kernel)]
        if deadline <= started:
            trace.leave_out(launch.name, _TOO_SLOW)
        stands = deadline > started and _rehearse(launch, trace, deadline)
        seconds_left[id(launch.kernel)] -= time.process_time() - started
        rehearsed.append(launch)
        try:
            return built if stands else proceed(launch)
        finally:
            rehearsed.pop()

    def notice(name: str) -> None:
        if not rehearsed:
            trace.leave_out(name, "It is launched from a binary that was built earlier.")

    with around(rehearse_and_run), on_any_binary(notice):
        yield


@contextmanager
def tracing(trace: Trace, seconds: float = SECONDS_FOR_A_KERNEL) -> Iterator[Trace]:
    """Notes each stray access once, and masks it off so that the call goes on."""
    with ExitStack() as stack:
        if torch.cuda.is_available():
            stack.enter_context(rehearsing(trace, seconds))
        _open_traces.append(trace)
        stack.callback(_open_traces.pop)
        yield trace
