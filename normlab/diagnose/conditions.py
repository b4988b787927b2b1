"""The general experiment: undo one factor of a failing case at a time, and name the one that matters."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from normlab.core.cases import IN_A_MODEL, SECOND_SHAPE, Case
from normlab.core.finding import listed
from normlab.core.measurement import Measurement
from normlab.diagnose.trials import Trials

MOST_BISECTIONS = 20


@dataclass(frozen=True)
class Factor:
    name: str
    condition: str  # in words
    undone: dict[str, Any]  # the changes that take it away


def usage_factors(case: Case) -> Iterator[Factor]:
    usage = case.usage
    if usage.through:
        yield Factor("through", f"a gradient for {usage.through} alone", {"through": None})
    if usage.frozen:
        yield Factor("frozen", f"{listed(usage.frozen)} frozen (requires_grad=False)", {"frozen": ()})
    if usage.omitted:
        yield Factor("omitted", f"None for {listed(usage.omitted)}", {"omitted": ()})
    if usage.gradient_exponent:
        size = "small" if usage.gradient_exponent < 0 else "large"
        condition = f"{size} upstream gradients (times 2^{usage.gradient_exponent})"
        yield Factor(f"{size} gradients", condition, {"gradient_exponent": 0})
    if usage.infinite_gradient:  # a clamp spoils large ones too, and that is one fault
        yield Factor("large gradients", "infinite upstream gradients", {"infinite_gradient": False})
    if usage.inference_mode:
        yield Factor("inference_mode", "torch.inference_mode", {"inference_mode": False})
    if usage.eval_mode:
        yield Factor("eval", "eval mode", {"eval_mode": False})
    if usage.no_grad:
        yield Factor("no_grad", "inference, under no_grad", {"no_grad": False, "inference_mode": False})
    if usage.sequence == SECOND_SHAPE:
        yield Factor("second shape", SECOND_SHAPE, {"sequence": None})
    if usage.sequence == IN_A_MODEL and case.mode != "eager":
        yield Factor("neighbours", "other layers around it, or a second step", {"sequence": None})
    if usage.autocast:
        yield Factor("autocast", f"autocast to {case.autocast_dtype}", {"autocast": False})
    if usage.parameter_dtype:
        condition = f"{usage.parameter_dtype} parameters (weights) with {case.dtype} input"
        yield Factor("parameter dtype", condition, {"parameter_dtype": None})
    if case.input.layout and case.mode != "eager":
        yield Factor("layout", f"a strided input ({case.input.layout})", {"layout": None})


def input_factors(case: Case, base: Case) -> Iterator[Factor]:
    """In what the case's input differs from the base's."""
    if case.input.nan_row:
        yield Factor("nan", "a NaN in another row", {"nan_row": False})
    values = replace(case.input, layout=base.input.layout, nan_row=False)
    if case.eps != base.eps:
        yield Factor(
            "eps",
            f"eps {case.eps:g}" + f", with values of {values}" * (values != base.input),
            {"eps": base.eps},
        )
    if values != base.input and not case.reference:
        yield Factor(
            "values",
            f"the input's values ({values})",
            {"input": replace(base.input, layout=case.input.layout)},
        )
    if not case.reference:
        can_grow = not case.input.file  # captured values can only be cut
        if len(case.shape) != len(base.shape):
            yield Factor("rank", f"an input of rank {len(case.shape)}", {"shape": (case.rows, case.width)})
        if case.rows != base.rows and (can_grow or case.rows > base.rows):
            yield Factor("row count", f"a row count of {case.rows}", {"shape": (base.rows, case.width)})
        if case.width != base.width and (can_grow or case.width > base.width):
            yield Factor("width", f"a width of {case.width}", {"shape": (*case.shape[:-1], base.width)})
    if case.dtype != base.dtype:
        yield Factor("dtype", f"{case.dtype} input", {"dtype": base.dtype})


def deciding_factor(failure: Measurement, factors: Iterator[Factor], trials: Trials) -> Factor | None:
    factor = next((each for each in factors if trials.cures(failure, **each.undone)), None)
    if factor and factor.name == "frozen":  # one of them may be enough
        alone = (name for name in failure.case.usage.frozen if not trials.cures(failure, frozen=(name,)))
        frozen = next(((name,) for name in alone if _fails(trials.vary(failure, frozen=(name,)))), None)
        return next(usage_factors(failure.case.but(through=None, frozen=frozen))) if frozen else factor
    return factor


def _fails(measurement: Measurement) -> bool:
    return bool(measurement.faulty or measurement.having("raised"))


def _size_to_try(right: int, wrong: int) -> int:
    """Thresholds lie at powers of two more often than not, so those and their neighbours come first."""
    low, high = sorted((right, wrong))
    powers = [2**exponent for exponent in range(high.bit_length()) if low < 2**exponent < high]
    if powers:
        return powers[len(powers) // 2]
    if high.bit_count() == 1 and high - low == high // 2:
        return high - 1
    return low + 1 if low.bit_count() == 1 else (low + high) // 2


def threshold(failure: Measurement, factor: Factor, trials: Trials) -> tuple[str, Measurement]:
    """Bisects a row count or a width. Gives the condition, and the failure at the threshold."""
    case, is_rows = failure.case, factor.name == "row count"
    right = trials.base.rows if is_rows else trials.base.width
    wrong = case.rows if is_rows else case.width
    for _ in range(MOST_BISECTIONS):
        if abs(wrong - right) <= 1:
            break
        size = _size_to_try(right, wrong)
        tried = trials.vary(failure, shape=(size, case.width) if is_rows else (*case.shape[:-1], size))
        if tried.faulty:
            wrong, failure = size, tried
        elif tried.ran:
            right = size
        else:
            break
    return f"a {factor.name} of {wrong}, where {right} is still right", failure
