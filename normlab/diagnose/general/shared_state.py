"""Changes only the other calls that are made around the one that is judged."""

from normlab.core.cases import (
    AFTER_INFERENCE,
    AFTER_OTHER_SIZES,
    IN_A_MODEL,
    OVERLAPPING,
    SECOND_BACKWARD,
    UPDATED,
    Case,
)
from normlab.core.finding import Kind
from normlab.core.measurement import Measurement
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.trials import Trials

KIND = Kind(
    "shared-state",
    cause="Calls disturb each other, through a reused buffer, tensors saved outside ctx, or a cached copy of "
    "an input.",
    remedy="Allocate outputs in each call, keep what backward needs in ctx.save_for_backward, leave it as it "
    "is, and read the parameters afresh every time.",
)
_SEQUENCES = {
    OVERLAPPING: "Three forwards run on different values, as in a model of three layers, and then their "
    "backwards. The middle call is wrong, though it is right alone.",
    UPDATED: "A call is made, its tensors are updated in place, as by an optimiser, and it is made "
    "again. The second call is wrong, though it is right on new tensors. Fused optimisers do not change a "
    "parameter's _version.",
    AFTER_INFERENCE: "A call under no_grad comes first, as in validation or reentrant checkpointing. The "
    "training call that follows with the same parameters is wrong, though it is right alone.",
    AFTER_OTHER_SIZES: "Calls with other sizes come first, as with sequences of varying length. The last "
    "call is wrong, though it is right alone, so something that depends on a size was kept.",
    IN_A_MODEL: "It lies between two other layers, and takes two steps with the same parameters. The second "
    "is wrong, though one call alone is right.",
    SECOND_BACKWARD: "Backward runs twice with retain_graph=True, as for two losses. The second is wrong, "
    "so the first changed something that forward had saved.",
}


def _can_repeat_backward(trials: Trials) -> bool:
    """One that writes over an input cannot, and has its finding for that."""
    plain = trials.run(trials.base)
    writes_an_input = set(plain.evidence.overwritten) & set(trials.profile.trainable)
    return bool(set(plain.gradients) & set(plain.having("ok"))) and not writes_an_input


def probes(trials: Trials) -> list[Case]:
    training = [base.but(sequence=sequence) for base in trials.bases for sequence in (OVERLAPPING, UPDATED)]
    preceded = [case for base in trials.bases for case in trials.profile_of(base).preceded]
    training += [case.but(sequence=AFTER_OTHER_SIZES) for case in preceded]
    # Caches are often for inference only.
    cases = training + [case.but(no_grad=True) for case in training if case.backward]
    if trials.profile.has_eval_mode:
        cases += [case.but(no_grad=case.backward, eval_mode=True) for case in training]
    cases += [base.but(sequence=AFTER_INFERENCE) for base in trials.bases if base.backward]
    if not set(trials.run(trials.base).evidence.overwritten) & set(trials.profile.parameters):
        cases += [base.but(sequence=IN_A_MODEL) for base in trials.bases if base.backward]
    if _can_repeat_backward(trials):
        cases += [base.but(sequence=SECOND_BACKWARD) for base in trials.bases]
    return cases


def explain(failure: Measurement, trials: Trials) -> Explanation | None:
    sequence = failure.case.usage.sequence
    if sequence not in _SEQUENCES or not failure.faulty or not trials.cures(failure, sequence=None):
        return None
    return Explanation(_SEQUENCES[sequence], sequence, group=sequence)


def _explain_lasting_state(failure: Measurement, trials: Trials) -> Explanation | None:
    """A global cache, or an example's module, outlives the case, so only a new import is a fair control."""
    case = failure.case
    is_preceded = case.usage.sequence == AFTER_OTHER_SIZES or (case.input.item or 1) > 1
    if not is_preceded or not failure.faulty or not trials.cures(failure, sequence=None, fresh=True):
        return None
    return Explanation(_SEQUENCES[AFTER_OTHER_SIZES], AFTER_OTHER_SIZES, group=AFTER_OTHER_SIZES)


DETECTOR = Detector(KIND, explain, probes)
OF_LASTING_STATE = Detector(KIND, _explain_lasting_state, shrinks=False)
