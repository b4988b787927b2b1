"""Calls the target as production does, and names the one condition under which it goes wrong."""

from normlab.core.cases import SIXTEEN_BITS, Case
from normlab.core.finding import Kind
from normlab.core.measurement import Measurement, Reason
from normlab.diagnose.conditions import Factor, deciding_factor, input_factors, threshold, usage_factors
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.trials import Trials, is_clear

KIND = Kind(
    "special-case",
    cause="The usual call is right, and this condition sends the target down a path that is not.",
    remedy="Find the branch, block size or cast that depends on the condition. Fix that path, or "
    "make it raise.",
    names_a_place=True,
)
# A loss that is a mean over many tokens gives tiny gradients, and a loss scaler gives large ones.
GRADIENT_EXPONENTS = (-30, 16)


def usages(base: Case, trials: Trials) -> list[Case]:
    profile, inference = trials.profile_of(base), base.but(no_grad=base.backward)
    cases = [inference, inference.but(inference_mode=True)]
    if profile.has_eval_mode:
        cases += [inference.but(eval_mode=True), base.but(eval_mode=True)]
    if not base.formula:  # in another convention, such as 1 + weight, None may stand for anything
        omissions = [*((name,) for name in profile.optional), profile.optional]
        cases += [base.but(omitted=names) for names in omissions if names]
    if base.backward:
        frozen: list[tuple[str, ...]] = [(name,) for name in profile.trainable]
        frozen.append(profile.trainable_parameters)
        cases += [base.but(frozen=names) for names in frozen if names]
    if base.backward and profile.trainable:
        if not profile.holds_fp16:
            cases += [base.but(gradient_exponent=exponent) for exponent in GRADIENT_EXPONENTS]
        cases.append(base.but(infinite_gradient=True))
        if len(profile.differentiable_outputs) > 1:
            cases += [base.but(through=name) for name in profile.differentiable_outputs]
    mixed = base.but(parameter_dtype="fp32") if base.dtype in SIXTEEN_BITS and profile.parameters else base
    if base.dtype in (*SIXTEEN_BITS, "fp32"):
        cases += [mixed, mixed.but(autocast=True)]
    return cases


def _explanation(factor: Factor) -> Explanation:
    return Explanation(
        f"It needs {factor.condition}, and is gone without.", factor.condition, group=factor.name
    )


def _explain_usage(failure: Measurement, trials: Trials) -> Explanation | None:
    if failure.faulty and failure.because(Reason.ROUNDED) == failure.faulty:
        return None  # fp32 parameters only reveal it
    factor = deciding_factor(failure, usage_factors(failure.case), trials) if is_clear(failure) else None
    if factor is None:
        return None
    # The usage may choose a path that only some inputs get wrong.
    inputs = input_factors(failure.case, trials.base.but(dtype=failure.case.dtype))
    if other := deciding_factor(failure, inputs, trials):
        condition = f"{factor.condition}, together with {other.condition}"
        factor = Factor(f"{factor.name} and {other.name}", condition, factor.undone)
    return _explanation(factor)


def _explain_input(failure: Measurement, trials: Trials) -> Explanation | None:
    if not is_clear(failure) or failure.because(Reason.MALFORMED):
        return None
    factor = deciding_factor(failure, input_factors(failure.case, trials.base), trials)
    if factor is None or factor.name not in ("row count", "width"):
        return _explanation(factor) if factor else None

    def bisected() -> tuple[Explanation, Measurement]:
        condition, at_threshold = threshold(failure, factor, trials)
        return Explanation(f"Bisection finds that it starts at {condition}.", condition), at_threshold

    return Explanation("", group=factor.name, refine=bisected)


OF_USAGE = Detector(
    KIND, _explain_usage, lambda trials: [case for base in trials.bases for case in usages(base, trials)]
)
OF_INPUT = Detector(
    KIND,
    _explain_input,
    lambda trials: [case for base in trials.bases for case in trials.profile_of(base).variations],
)
