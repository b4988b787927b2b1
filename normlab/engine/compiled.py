"""What compiling did to a case: the launches and weights that it lost, its first wrong stage, and a cure."""

from collections.abc import Callable

from normlab.core.cases import IN_A_MODEL, OTHER_NUMBERS, Case
from normlab.core.cures import CURES, NO_CACHES
from normlab.core.evidence import AnalysedLaunch
from normlab.core.measurement import Measurement

Measure = Callable[[Case], Measurement]
Pair = tuple[Measurement, Measurement]  # a compiled measurement, and its eager twin


def pairs_of(measure: Measure, measurements: list[Measurement]) -> list[Pair]:
    return [(each, measure(each.case.in_eager())) for each in measurements if each.case.mode != "eager"]


def dropped_launches(compiled: Measurement, eager: Measurement) -> list[AnalysedLaunch]:
    """Those that the compiler's evidence shows, where eager makes the launch and the result suffered."""
    dropped = [launch for launch in compiled.evidence.analysed if launch.dropped and compiled.faulty]
    return [launch for name in eager.evidence.launches for launch in dropped if launch.kernel == name]


def newly_overwritten(pair: Pair) -> list[str]:
    compiled, eager = pair
    return [
        name for name in compiled.evidence.overwritten if name not in eager.evidence.overwritten and eager.ran
    ]


def loses_a_weight(pair: Pair) -> bool:
    """A dropped launch has the same cause, and its own finding."""
    return bool(newly_overwritten(pair) or pair[0].evidence.donations) and not dropped_launches(*pair)


def is_explained_by_evidence(pair: Pair) -> bool:
    """Its wrong results follow from a lost launch, or from a lost weight that is read again."""
    is_read_again = pair[0].evidence.donations or pair[0].case.usage.sequence == IN_A_MODEL
    return bool(dropped_launches(*pair) or (newly_overwritten(pair) and is_read_again))


def spoiled_by_compiling(pair: Pair) -> tuple[str, ...]:
    """The tensors that are right in eager, or far less wrong there."""
    compiled, eager = pair
    if not eager.ran:
        return compiled.faulty
    if not compiled.ran:
        return () if eager.faulty else compiled.faulty
    return tuple(
        name
        for name in compiled.faulty
        if name not in eager.faulty or compiled.tensors[name].is_cured_in(eager.tensors[name])
    )


def _is_spoiled(measure: Measure, case: Case) -> bool | None:
    """None where the case gave no result."""
    pair = measure(case), measure(case.in_eager())
    if spoiled_by_compiling(pair):
        return True
    return False if pair[0].ran and not pair[0].having("raised") else None


def first_stage(measure: Measure, case: Case) -> str:
    earlier = (
        stage
        for stage in ("dynamo", "aot_eager")
        if case.mode == stage or _is_spoiled(measure, case.but(mode=stage))
    )
    return next(earlier, "inductor")


def cure(measure: Measure, case: Case, stage: str) -> str | None:
    is_dynamic = case.mode == "dynamic" or (case.input.item or 1) > 1
    tried = (name for name, each in CURES.items() if stage in each.stages and (is_dynamic or not each.static))
    tried = (name for name in tried if name != NO_CACHES or case.usage.sequence == OTHER_NUMBERS)
    return next((name for name in tried if _is_spoiled(measure, case.but(cure=name)) is False), None)
