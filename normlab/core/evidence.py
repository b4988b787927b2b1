"""What a run showed besides its numbers."""

from dataclasses import dataclass, field

from normlab.core.strays import Stray


@dataclass(frozen=True)
class AnalysisFailure:
    """An exception that torch swallowed while it worked out which tensors a kernel writes."""

    kernel: str
    exception: str
    location: str
    source_line: str
    log_line: str


@dataclass(frozen=True)
class Evidence:
    forward_launches: tuple[str, ...] = ()
    backward_launches: tuple[str, ...] = ()
    lowered: tuple[str, ...] = ()  # the kernels that were handed to Inductor
    analysis_failures: tuple[AnalysisFailure, ...] = ()
    scalar_types: dict[str, dict[str, str]] = field(default_factory=dict)  # kernel, argument, type
    widened: dict[str, tuple[str, ...]] = field(default_factory=dict)  # scalars that bring in fp64
    programs: tuple[str, ...] = ()  # as Inductor generated them: forward, then backward
    graphs: int = 0
    graph_breaks: tuple[str, ...] = ()
    overwritten: tuple[str, ...] = ()  # the operands that the call changed
    left_alone: tuple[str, ...] = ()  # arguments that the reference writes and returns, and the call does not
    made_inside: tuple[str, ...] = ()  # operands that had to be copied within the graph for it to compile
    tf32: bool = False  # some product may have been computed in TF32
    strays: tuple[Stray, ...] = ()
    printed: str = ""  # the end of what the target wrote to stdout and stderr
    gaps: tuple[str, ...] = ()

    @property
    def launches(self) -> tuple[str, ...]:
        return self.forward_launches + self.backward_launches
