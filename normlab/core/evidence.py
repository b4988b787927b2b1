"""What a run showed besides its numbers."""

import itertools
from dataclasses import dataclass, field

from normlab.core.tracing import Event, Line, What

ELSEWHERE = "memory that is no argument"  # written through an address that the kernel loads or is given


@dataclass(frozen=True)
class AnalysisFailure:
    """An exception that torch swallowed while it worked out which tensors a kernel writes."""

    kernel: str
    exception: str
    location: str
    source_line: str
    log_line: str

    @property
    def record(self) -> dict[str, str]:
        """As a data file holds it."""
        name = "".join(itertools.takewhile(str.isalnum, self.exception))
        return {"type": name, "location": self.location, "code": self.source_line}


@dataclass(frozen=True)
class Cause:
    """Why torch's analysis of a launch failed, or missed a write."""

    name: str  # report/dropped_causes.py has the words for each
    culprits: tuple[str, ...] = ()  # the arguments or IR operations to blame


@dataclass(frozen=True)
class AnalysedLaunch:
    """One launch in a traced graph, and what the compiler made of it."""

    kernel: str
    definition: str  # file:line
    writes: tuple[str, ...]  # the arguments that it can write, by our own reading of its IR
    taken_to_write: tuple[str, ...]  # those that every analysis by torch found
    needed: bool  # whether anything can read what it writes
    generated: bool  # whether a program that Inductor generated has it
    removed_in: str | None  # the stage: aot_eager or inductor
    failure: AnalysisFailure | None
    cause: Cause | None

    @property
    def missed(self) -> tuple[str, ...]:
        return tuple(name for name in self.writes if name not in self.taken_to_write)

    @property
    def dropped(self) -> bool:
        """Removing a launch whose result nobody reads is no fault."""
        return bool(self.removed_in and self.needed and self.missed)

    @property
    def location(self) -> str:
        return self.failure.location if self.failure else self.definition


@dataclass(frozen=True)
class Donation:
    """An input of a compiled forward that its backward takes for an intermediate, and so may write over."""

    shape: str
    is_parameter: bool  # or a buffer: something that outlives the step
    launch: AnalysedLaunch | None = None  # the one that the compiler takes to write it
    argument: str = ""  # its name in that kernel


@dataclass(frozen=True)
class ProcessEvidence:
    """What one process of a watched script has compiled so far."""

    analysed: tuple[AnalysedLaunch, ...] = ()
    failed: tuple[AnalysedLaunch, ...] = ()  # as each was when its analysis failed, even if no graph followed
    donations: tuple[Donation, ...] = ()
    graphs: int = 0
    emulated: bool = False
    problem: str = ""  # why the process could not be watched


@dataclass(frozen=True)
class Evidence:
    forward_launches: tuple[str, ...] = ()
    backward_launches: tuple[str, ...] = ()
    lowered: tuple[str, ...] = ()  # the kernels that were handed to Inductor
    analysis_failures: tuple[AnalysisFailure, ...] = ()
    analysed: tuple[AnalysedLaunch, ...] = ()
    donations: tuple[Donation, ...] = ()
    scalar_types: dict[str, dict[str, str]] = field(default_factory=dict)  # kernel, argument, type
    blocks: tuple[int, ...] = ()  # the kernels' constants that could be block sizes
    configs: tuple[
        tuple[str, int, str], ...
    ] = ()  # each autotuned kernel, how many it has, and the one taken
    widened: dict[str, tuple[str, ...]] = field(default_factory=dict)  # scalars that bring in fp64
    programs: tuple[str, ...] = ()  # as Inductor generated them: forward, then backward
    graphs: int = 0
    graph_breaks: tuple[str, ...] = ()
    overwritten: tuple[str, ...] = ()  # the operands that the call changed
    scratch: tuple[tuple[str, str], ...] = ()  # each kernel and argument that got only such operands
    left_alone: tuple[str, ...] = ()  # arguments that the reference writes and returns, and the call does not
    embedded: bool = False  # it ran between two other layers of the same graph
    products: str = ""  # "tf32" or "fp8 accumulator", if some product may have been computed that way
    events: tuple[Event, ...] = ()  # from the trace of a run whose bounds were checked
    direct_launches: tuple[str, ...] = ()  # every one that Python made itself, and no generated program
    uncompiled_modules: tuple[str, ...] = ()  # of a model: those that ran as they are written
    operators: tuple[Line, ...] = ()  # in Dynamo's graphs, where a case compiles only some
    unsteady: dict[str, tuple[int, ...]] = field(default_factory=dict)  # an output's rows that were set aside
    unlike: tuple[tuple[str, str, str], ...] = ()  # a module's settings and its baseline's: name, own, other
    printed: str = ""  # the end of what the target wrote to stdout and stderr
    gaps: tuple[str, ...] = ()

    def noted(self, what: What) -> tuple[Event, ...]:
        return tuple(event for event in self.events if event.what == what)

    @property
    def launches(self) -> tuple[str, ...]:
        return self.forward_launches + self.backward_launches
