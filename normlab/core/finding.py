"""A cause, in words, with the case that shows it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from normlab.core.cases import Case
from normlab.core.evidence import AnalysisFailure
from normlab.core.tracing import Line

FAULT_KINDS = (
    "kernel-dropped",
    "weight-overwritten",
    "analysis-failed",
    "miscompiled",
    "differs",
    "other-convention",
    "unrepeatable",
    "shared-state",
    "stream-ignored",
    "out-of-bounds",
    "special-case",
    "strides-ignored",
    "index-overflow",
    "unwritten-memory",
    "input-overwritten",
    "padding-in-variance",
    "cancellation",
    "narrow-intermediate",
    "gradient-missing",
    "gradient-reduction",
    "gradient-formula",
    "degenerate-input",
    "target-error",
    "unexplained",
)
NOTE_KINDS = (
    "rounding",
    "tf32",
    "fp8-accumulator",
    "other-dtype",
    "biased",
    "scalar-widened",
    "refused",
    "compile-error",
)


@dataclass(frozen=True)
class Kind:
    name: str
    cause: str
    remedy: str
    severity: str = "fault"


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: str
    summary: str  # what was seen
    cause: str
    remedy: str
    case: Case  # the smallest one found that shows it
    location: str | None = None
    cases_spoiled: int = 1
    script: str | None = field(default=None, repr=False)
    condition: str | None = None  # the one thing that turns a right call into a wrong one
    stage: str | None = None  # the first stage of the compiler that goes wrong
    module: str | None = None  # the first module at fault, in a model
    modules: tuple[str, ...] = ()  # all that have this fault
    workaround: str | None = None  # a line of Python that keeps them out of the compiler
    seen_in: str | None = None  # of a lost weight: "values", or "evidence" where only the compiler's shows it
    lines: tuple[Line, ...] = ()  # the likeliest first
    passing: Case | None = None  # the nearest case that is right
    swallowed: AnalysisFailure | None = None  # what torch's analysis of the kernel raised
    script_data: bytes = field(default=b"", repr=False)  # the zip file of the script's tensors

    @classmethod
    def of(
        cls, kind: Kind, summary: str, case: Case, location: str | None = None, count: int = 1
    ) -> "Finding":
        return cls(kind.name, kind.severity, summary, kind.cause, kind.remedy, case, location, count)


def listed(words: Iterable[str], most: int | None = None) -> str:
    words = list(dict.fromkeys(words))
    if most and len(words) > most + 1:
        words = [*words[:most], f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
