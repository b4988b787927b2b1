"""Whether a fault that was found in eager also accounts for a result that only compiling spoils."""

from dataclasses import dataclass

from normlab.core.finding import Finding
from normlab.core.modes import CUDA_GRAPH_MODES
from normlab.diagnose.dropped import Pair
from normlab.diagnose.eager import Sighting
from normlab.diagnose.general import gradient_missing, out_of_bounds, stream_ignored, unrepeatable
from normlab.diagnose.norm import convention
from normlab.diagnose.trials import CLEARLY, Trials, is_clear


@dataclass(frozen=True)
class KnownFaults:
    failing: set[str]  # the kinds that fail the check whatever else is found
    tolerated: set[str]  # the allowed kinds that spoil some result in eager

    @classmethod
    def among(
        cls, findings: list[Finding], sightings: list[Sighting], allowed: tuple[str, ...]
    ) -> "KnownFaults":
        kinds = {finding.kind for finding in findings if finding.severity == "fault"}
        kinds -= {convention.KIND.name, gradient_missing.KIND.name}  # what they spoil is no longer judged
        spoiling = {each.detector.kind.name for each in sightings if each.explains_result}
        return cls(failing=kinds - set(allowed), tolerated=kinds & set(allowed) & spoiling)

    def may_spoil_anything(self, mode: str, trials: Trials) -> bool:
        """A result that varies does so anywhere, and a stray store has other neighbours in a compiled graph.

        An allowed kind does not count, or it would let any wrong result pass.
        """
        if unrepeatable.KIND.name in self.failing:
            return True
        if stream_ignored.KIND.name in self.failing and mode in CUDA_GRAPH_MODES:
            return True
        return out_of_bounds.KIND.name in self.failing and out_of_bounds.has_stray_store(trials)

    def may_write_anywhere(self, pair: Pair, trials: Trials) -> bool:
        """A stray store can land in a weight. The compiler's own evidence needs no such doubt."""
        is_stray = out_of_bounds.KIND.name in self.failing and out_of_bounds.has_stray_store(trials)
        return is_stray and not pair[0].evidence.donations

    def cross_the_limit_in(self, pair: Pair) -> bool:
        """A fault that is near the limit in eager may cross it only when compiled."""
        compiled, eager = pair
        if not compiled.faulty or is_clear(compiled):
            return False
        if self.failing:
            return True
        # The check would pass on this, so the fault has to show in the same tensors of the same case.
        near_the_limit = {name for name, tensor in eager.tensors.items() if tensor.excess * CLEARLY > 1}
        return bool(self.tolerated) and set(compiled.faulty) <= near_the_limit
