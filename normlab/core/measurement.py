"""What came of a case. Plain data, so that it travels without torch."""

from dataclasses import dataclass, field
from enum import StrEnum

from normlab.core.cases import Case
from normlab.core.evidence import Evidence

VERDICTS = ("ok", "skipped", "raised", "crashed", "wrong", "unwritten")
FAULTY = ("wrong", "unwritten", "crashed")
CLEARLY = 2  # this far past the limit, a failure is no accident of the seed or the hardware
CURED_BY = 30  # an error that falls this far had its cause removed, even if another cause remains

# Histogram bins are one octave wide and the same for every case. These are the powers of two that they span.
ABSOLUTE_OCTAVES = (-50, 20)
SPACING_OCTAVES = (-12, 30)


class Role(StrEnum):
    OUTPUT = "output"
    WRITTEN = "written"  # an argument that the reference writes
    GRADIENT = "gradient"


class Reason(StrEnum):
    """What lies behind a verdict, where code has to tell."""

    REFUSAL = "refusal"  # the target raised on purpose
    LIMIT = "limit"  # something that it calls can't take this input
    BUG = "bug"  # an error that no input excuses, such as a misspelt name
    BUILD = "build"  # a Triton kernel does not compile, whether for this input or for any
    NOT_APPLICABLE = "not applicable"  # the reference does not take this case
    NO_BACKWARD = "no backward"
    NOT_COMPILED = "not compiled"  # right, but Dynamo captured no graph
    MISSING = "missing"  # a gradient that did not come back
    MALFORMED = "malformed"  # not a tensor of the right shape, dtype and device
    NOT_A_TENSOR = "not a tensor"  # None, or another value, where the reference has something else
    TF32 = "tf32"  # ok only by TF32's standard
    FP8 = "fp8 accumulator"  # ok only by the standard of the hardware that adds up fp8 products
    ROUNDED = "rounded"  # an fp32 result that has only 16 bits
    WEAK = "weak"  # within its limits, but those prove too little
    IN_PARTS = "in parts"  # too noisy in a whole model, and judged in its modules
    NO_LAUNCH = "no launch"  # right, but the target's Triton kernel never ran


@dataclass(frozen=True)
class Distribution:
    """Where a tensor's errors lie. Exact and non-finite elements are counted beside the bins."""

    absolute: tuple[int, ...]
    spacings: tuple[int, ...]
    tiles: tuple[tuple[float, ...], ...]  # RMS error over RMS spacing, by block of rows and columns
    rows: int
    width: int


@dataclass(frozen=True)
class Comparison:
    """One tensor against the float64 reference. A figure that has no value is None."""

    verdict: str
    detail: str = ""
    role: Role = Role.OUTPUT
    reason: Reason | None = None
    max_abs: float | None = None
    mean_abs: float | None = None
    error_ratio: float | None = None  # None where the true value is 0, too
    yardstick_ratio: float | None = None
    limit_ratio: float | None = None  # the error ratio past which the verdict is wrong
    sensitivity: float | None = None  # the least relative error of the whole tensor that would have failed
    far_off: int = 0
    excused: int = 0  # elements that passed only since they have no certain value, as at a tie
    exact: int = 0
    nan: int = 0
    inf: int = 0
    unwritten: int = 0
    elements: int = 0
    atol: float | None = None
    rtol: float | None = None
    mean: float | None = None
    std: float | None = None
    unrepeatable: bool = False
    # The rest is for the engine, scripts and plots, and is not saved.
    location: str | None = field(default=None, repr=False)  # where the target raised
    code: str = field(default="", repr=False)  # the text of that line
    error_rms: float | None = field(default=None, repr=False)
    limit_rms: float | None = field(default=None, repr=False)
    true_rms: float | None = field(default=None, repr=False)
    worst: tuple[int, float] | None = field(default=None, repr=False)  # a far-off element's index and limit
    places: str = field(default="", repr=False)  # where the far-off elements lie, in words
    is_zero: bool = field(default=False, repr=False)  # the true value, which has an absolute bound then
    weighted_excess: float = field(default=0.0, repr=False)  # with each element in its own unit
    bias: str = field(default="", repr=False)  # the side on which nearly all errors lie
    other_dtype: tuple[str, str] | None = field(default=None, repr=False)  # its own, and the reference's
    checksum: int = field(default=0, repr=False)
    distribution: Distribution | None = field(default=None, repr=False)

    @property
    def excess(self) -> float:
        """The error as a multiple of what is allowed."""
        if self.nan or self.inf or self.error_rms is None or not self.limit_rms:
            return float("inf") if self.verdict in FAULTY else 0.0
        return max(self.error_rms / self.limit_rms, self.weighted_excess)

    @property
    def is_clearly_wrong(self) -> bool:
        return self.verdict in FAULTY and (self.excess > CLEARLY or self.far_off > 0)

    def is_cured_in(self, other: "Comparison") -> bool:
        """Whether the other is right, or so much less wrong that one cause of the error must be gone."""
        if other.verdict == "ok" or other.reason == Reason.NOT_COMPILED:
            return True
        return other.verdict == "wrong" and other.excess * CURED_BY < self.excess < float("inf")


@dataclass(frozen=True)
class Measurement:
    case: Case
    tensors: dict[str, Comparison]  # outputs first
    evidence: Evidence = Evidence()

    @classmethod
    def without_result(
        cls, case: Case, verdict: str, detail: str, reason: Reason | None = None
    ) -> "Measurement":
        return cls(case, {case.output: Comparison(verdict, detail, reason=reason)})

    def having(self, *verdicts: str) -> tuple[str, ...]:
        return tuple(name for name, tensor in self.tensors.items() if tensor.verdict in verdicts)

    @property
    def lacks_backward(self) -> bool:
        has_gradients = any(self.tensors[name].elements for name in self.gradients)
        return bool(self.because(Reason.NO_BACKWARD)) and not has_gradients

    def because(self, reason: Reason) -> tuple[str, ...]:
        return tuple(name for name, tensor in self.tensors.items() if tensor.reason == reason)

    @property
    def first(self) -> Comparison:
        return next(iter(self.tensors.values()))

    @property
    def gradients(self) -> tuple[str, ...]:
        return tuple(name for name, tensor in self.tensors.items() if tensor.role == Role.GRADIENT)

    @property
    def faulty(self) -> tuple[str, ...]:
        return self.having(*FAULTY)

    @property
    def ran(self) -> bool:
        return self.first.elements > 0 or self.first.verdict in ("ok", "wrong")

    @property
    def is_clearly_wrong(self) -> bool:
        return any(self.tensors[name].is_clearly_wrong for name in self.faulty)

    @property
    def is_right(self) -> bool:
        return self.ran and not self.faulty and not self.having("raised")
