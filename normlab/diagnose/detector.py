"""What a detector is."""

from collections.abc import Callable
from dataclasses import dataclass

from normlab.core.cases import Case
from normlab.core.finding import Kind
from normlab.core.measurement import Measurement
from normlab.diagnose.trials import Trials


@dataclass(frozen=True)
class Explanation:
    text: str  # what the experiment showed
    condition: str | None = None
    location: str | None = None
    group: str = ""  # failures of one kind share a finding if they share this
    # Work that is worth doing once for a finding, not for each failure. It also gives the case to show.
    refine: Callable[[], tuple["Explanation", Measurement]] | None = None


@dataclass(frozen=True)
class Detector:
    kind: Kind
    # A controlled experiment on any failure. It gives None for a failure of another kind.
    explain: Callable[[Measurement, Trials], Explanation | None]
    probes: Callable[[Trials], list[Case]] = lambda trials: []  # the small cases that expose the kind
    # For a fault that shows in the evidence, whatever the results are.
    observe: Callable[[Measurement], Explanation | None] = lambda measurement: None
    shrinks: bool = True
