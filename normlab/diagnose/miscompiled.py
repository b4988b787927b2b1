"""For a result that is wrong only when compiled: its condition, its first stage and a cure."""

from dataclasses import replace
from typing import Any

from normlab.core.cases import IN_A_MODEL, NORMS, OTHER_NUMBERS, SECOND_SHAPE, SIXTEEN_BITS, Case
from normlab.core.cures import CURES, NO_CACHES
from normlab.core.finding import Finding, Kind, symptom
from normlab.core.measurement import Measurement
from normlab.diagnose import dropped
from normlab.diagnose.conditions import Factor, deciding_factor, usage_factors
from normlab.diagnose.dropped import Pair
from normlab.diagnose.eager import places
from normlab.diagnose.general import special_case
from normlab.diagnose.known_faults import KnownFaults
from normlab.diagnose.overwriting import newly_overwritten
from normlab.diagnose.trials import Trials, is_clear

KIND = Kind(
    "miscompiled",
    cause="The compiler changed what the program computes, though every launch is still there.",
    remedy="Report it to PyTorch with the reproducer script, unless the target itself branches on "
    "being compiled.",
)
_KEEP_OUT = "Keep the call out of the compiler, with torch.compiler.disable or torch.library.custom_op."


def probes(mode: str, passing: set[Case], trials: Trials) -> list[Case]:
    """Each costs a compile, so those that rarely hide one another share one. `passing` are right in eager."""
    profile, cases = trials.profile, []
    strided = next((layout for layout in profile.layouts if layout.endswith(" sliced")), None)
    for base in (trials.base.but(dtype=dtype) for dtype in trials.dtypes):
        changes: dict[str, Any] = {"layout": strided, "frozen": profile.trainable_parameters}
        changes |= {"parameter_dtype": "fp32"} if base.dtype in SIXTEEN_BITS else {}
        mixed = base.but(
            **{name: value for name, value in changes.items() if base.but(**{name: value}) in passing}
        )
        if (
            base.dtype in SIXTEEN_BITS
            and base.but(parameter_dtype=mixed.usage.parameter_dtype, autocast=True) in passing
        ):
            mixed = mixed.but(autocast=True)
        cases += [base.but(sequence=SECOND_SHAPE), mixed, *[base.but(no_grad=True)] * base.backward]
    return [case.but(mode=mode) for case in cases if case not in trials.bases]


def spoiled_by_compiling(pair: Pair) -> tuple[str, ...]:
    """The tensors that are right in eager, or far less wrong there."""
    compiled, eager = pair
    if not eager.ran:
        return compiled.faulty
    if not compiled.ran:
        return () if eager.faulty else compiled.faulty
    return tuple(
        name for name in compiled.faulty if name not in eager.faulty or Trials.improved(compiled, eager, name)
    )


def _is_spoiled(case: Case, trials: Trials) -> bool | None:
    """None where the case gave no result."""
    pair = trials.run(case), trials.run(case.in_eager())
    if spoiled_by_compiling(pair):
        return True
    return False if pair[0].ran and not pair[0].having("raised") else None


def _first_stage(case: Case, trials: Trials) -> str:
    for stage in ("dynamo", "aot_eager"):
        if case.mode == stage or _is_spoiled(case.but(mode=stage), trials):
            return stage
    return "inductor"


def _cure(case: Case, stage: str, trials: Trials) -> str | None:
    is_dynamic = case.mode == "dynamic" or (case.input.item or 1) > 1
    tried = (name for name, cure in CURES.items() if stage in cure.stages and (is_dynamic or not cure.static))
    tried = (name for name in tried if name != NO_CACHES or case.usage.sequence == OTHER_NUMBERS)
    return next((name for name in tried if _is_spoiled(case.but(cure=name), trials) is False), None)


def condition_of(failure: Measurement, trials: Trials) -> Factor | None:
    """For a compiled failure. Where the plain case fails too, no condition is needed."""
    return deciding_factor(failure, usage_factors(failure.case), trials) if failure.faulty else None


def explained(pairs: list[Pair], factor: Factor | None, trials: Trials) -> Finding:
    compiled, _ = max(pairs, key=lambda each: (is_clear(each[0]), each[0].case.dtype == "fp32"))
    case = compiled.case
    opening = symptom(compiled)
    if any(tensor.unrepeatable for tensor in compiled.tensors.values()) and case.op in NORMS:
        opening += " It differs from one call to the next."
    stage = _first_stage(case, trials)
    summary = f"{opening} It is right in eager, and no launch is missing. {places(compiled)}".strip()
    summary += f" The first stage that goes wrong is {stage}."
    if factor:
        summary += f" It needs {factor.condition}, and is gone without."
        finding = Finding.of(special_case.KIND, summary, case, count=len(pairs))
        return replace(finding, stage=stage, condition=f"{factor.condition}, when compiled")
    cure = _cure(case, stage, trials)
    summary += f" It is right with {cure}." if cure else " None of the changes that were tried cures it."
    kind = replace(KIND, remedy=f"{CURES[cure].advice if cure else _KEEP_OUT} {KIND.remedy}")
    return replace(Finding.of(kind, summary, case, count=len(pairs)), stage=stage)


def _follows_from_a_lost_weight(pair: Pair) -> bool:
    is_read_again = pair[0].evidence.donations or pair[0].case.usage.sequence == IN_A_MODEL
    return bool(newly_overwritten(pair) and is_read_again)


def miscompiled(pairs: list[Pair], known: KnownFaults, trials: Trials) -> list[Finding]:
    by_factor: dict[str, tuple[Factor | None, list[Pair]]] = {}
    for pair in pairs:
        compiled = pair[0]
        is_spoiled = spoiled_by_compiling(pair) and not known.cross_the_limit_in(pair)
        if dropped.dropped_kernels(*pair) or not is_spoiled or _follows_from_a_lost_weight(pair):
            continue
        if known.may_spoil_anything(compiled.case.mode, trials):
            continue
        factor = None if "" in by_factor else condition_of(compiled, trials)
        by_factor.setdefault(factor.name if factor else "", (factor, []))[1].append(pair)
    return [explained(group, factor, trials) for factor, group in by_factor.values()]
