"""What a worker can be asked, and how it answers. Plain data: handlers.py does the work."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from normlab.core.cases import Case, LigerCall
from normlab.core.measurement import Measurement
from normlab.core.profile import Glimpse, Habits, Layer, Outline, Profile, ScriptParts
from normlab.core.tracing import Event
from normlab.core.variety import Space
from normlab.subjects.norm.variant import Variant

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Job(Generic[Answer]):
    @property
    def about(self) -> Case | None:
        return getattr(getattr(self, "measure", self), "case", None)


@dataclass(frozen=True)
class CaseJob(Job[Answer]):
    case: Case


@dataclass(frozen=True)
class Reply:
    answer: Any = None
    error: Exception | None = None  # a UsageError or a JobFailed
    spoiled: bool = False  # the worker can't be used again
    altered_by: str = ""  # the program whose patches or settings it holds, as `Case.programs` names them


@dataclass(frozen=True)
class Loaded:
    """A worker sends this at once, since the file may end the process."""

    file: str
    state: str


class Environment(Job[dict[str, Any]]):
    """The device and the versions."""


@dataclass(frozen=True)
class Measure(CaseJob[Measurement]):
    habits: Habits | None = None  # None for a plain eager call, which is where they come from


class Describe(CaseJob[Profile]):
    pass


class ImportTarget(CaseJob[None]):
    """So that a later job need not."""


class Rehearse(CaseJob[None]):
    """Judges the reference against itself at small sizes, since a process's first case takes seconds."""


class ListExamples(CaseJob[list[Case]]):
    """The case once for each example, with that example's shape and dtype."""


class Explore(CaseJob[Space]):
    """What can be varied in the case's example."""


class Vary(CaseJob[Case | None]):
    """The case with the shape that its recipe leads to. None if the example or the reference refuses that."""


@dataclass(frozen=True)
class SumsMore(CaseJob[bool]):
    """Whether the reference takes longer sums than in another case, at a cost that grows only as they do."""

    shorter: Case
    factor: float  # by which one size is larger than there


@dataclass(frozen=True)
class WriteScript(CaseJob[ScriptParts]):
    checked: tuple[str, ...] | None  # the results that it compares. None stands for every output
    seeds: int  # how many sets of inputs it tries
    is_embedded: bool
    is_donated: bool


@dataclass(frozen=True)
class Locate(CaseJob[list[Event]]):
    """The lines that set this failing case apart from a passing one, the likeliest first."""

    passing: Case | None
    tensors: tuple[str, ...]  # those that are wrong
    seconds: float


@dataclass(frozen=True)
class Writers(CaseJob[Any]):
    """An array that numbers the program that last stored each element, from 1. None if no kernel did."""

    tensor: str
    seconds: float


@dataclass(frozen=True)
class Array:
    """numpy has no bf16, so floating values travel in float64, which holds each of them exactly."""

    values: Any
    dtype: str  # torch's name for it


@dataclass(frozen=True)
class FetchTensors(Job[dict[str, Array]]):
    """Inputs, results, and the truth as NAME_reference."""

    measure: Measure


@dataclass(frozen=True)
class Difference(Job[dict[str, float]]):
    """Between the first result of each."""

    first: Measure
    second: Measure


@dataclass(frozen=True)
class FitVariant(Job[tuple[Variant, float]]):
    """The variant of a norm that is nearest to these results, and its relative error."""

    measures: tuple[Measure, ...]


@dataclass(frozen=True)
class Train(CaseJob[list[dict[str, float]]]):
    steps: int


@dataclass(frozen=True)
class Time(CaseJob[tuple[Measurement, dict[str, float]]]):
    on_host: bool
    turn: int  # only tells repeats apart, since answers are remembered
    fused_add: bool = False
    two_launches: bool = False  # the shared kernel's wide backward, as on a GPU where it can't wait
    is_rehearsal: bool = False  # it only builds the kernels, which several workers can do at once


@dataclass(frozen=True)
class ListLayers(Job[list[Layer]]):
    file: str
    layer: str | None


class ListLigerCalls(Job[list[LigerCall]]):
    pass


class DescribeModel(CaseJob[Outline]):
    pass


@dataclass(frozen=True)
class MeasureParts(CaseJob[list[Measurement]]):
    """Each of these modules of a model, alone."""

    paths: tuple[str, ...]
    with_figures: bool = False  # even for a result that has eager's very bits


class Resize(CaseJob[Case | None]):
    """A model's case with a second batch shape, if it takes one."""


@dataclass(frozen=True)
class TakeGlimpse(CaseJob[Glimpse]):
    role: str
