"""What came of a case. Plain data, so that it travels without torch."""

from dataclasses import dataclass, field

from normlab.core.cases import Case
from normlab.core.evidence import Evidence

VERDICTS = ("ok", "skipped", "raised", "crashed", "wrong", "unwritten")
FAULTY = ("wrong", "unwritten", "crashed")

# Histogram bins are one octave wide and the same for every case. These are the powers of two that they span.
ABSOLUTE_OCTAVES = (-50, 20)
SPACING_OCTAVES = (-12, 30)


@dataclass(frozen=True)
class Distribution:
    """Where a tensor's errors lie. Exact and non-finite elements are counted beside the bins."""

    absolute: tuple[int, ...]
    spacings: tuple[int, ...]
    tiles: tuple[tuple[float, ...], ...]  # RMS error over RMS spacing, by block of rows and columns


@dataclass(frozen=True)
class Comparison:
    """One tensor against the float64 reference. A figure that has no value is None."""

    verdict: str
    detail: str = ""
    max_abs: float | None = None
    mean_abs: float | None = None
    error_ratio: float | None = None
    yardstick_ratio: float | None = None
    limit_ratio: float | None = None  # the error ratio past which the verdict is wrong
    limit_rms: float | None = None  # the same limit, as an RMS error
    far_off: int = 0
    exact: int = 0
    nan: int = 0
    inf: int = 0
    unwritten: int = 0
    elements: int = 0
    atol: float | None = None
    rtol: float | None = None
    mean: float | None = None
    std: float | None = None
    checksum: int = 0
    unrepeatable: bool = False
    distribution: Distribution | None = field(default=None, repr=False)

    @property
    def excess(self) -> float:
        """The error as a multiple of what is allowed."""
        if self.nan or self.inf or self.error_ratio is None or not self.limit_ratio:
            return float("inf") if self.verdict in FAULTY else 0.0
        return self.error_ratio / self.limit_ratio


@dataclass(frozen=True)
class Measurement:
    case: Case
    tensors: dict[str, Comparison]
    evidence: Evidence = Evidence()

    @classmethod
    def without_result(cls, case: Case, verdict: str, detail: str) -> "Measurement":
        return cls(case, {"y": Comparison(verdict, detail)})

    def having(self, *verdicts: str) -> tuple[str, ...]:
        return tuple(name for name, figures in self.tensors.items() if figures.verdict in verdicts)

    @property
    def faulty(self) -> tuple[str, ...]:
        return self.having(*FAULTY)

    @property
    def ran(self) -> bool:
        return self.tensors["y"].elements > 0 or self.tensors["y"].verdict in ("ok", "wrong")
