"""What compiling did to a case: the launches and weights that it lost, its first wrong stage, and a cure."""

from bisect import bisect_left
from collections.abc import Callable, Iterable

from normlab.core.cases import IN_A_MODEL, MODEL, OTHER_NUMBERS, Case
from normlab.core.cures import CURES, NO_CACHES
from normlab.core.evidence import AnalysedLaunch, Donation
from normlab.core.measurement import Measurement
from normlab.core.tracing import Line

EVERY_OPERATOR = (0, 2**31)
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


def by_place(donations: Iterable[Donation]) -> list[list[Donation]]:
    groups: dict[str | None, list[Donation]] = {}
    for donation in donations:
        groups.setdefault(donation.launch.location if donation.launch else None, []).append(donation)
    return list(groups.values())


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


def cure(measure: Measure, case: Case, stage: str, own_settings: tuple[str, ...] = ()) -> str | None:
    """The user's own settings are put back first."""
    is_dynamic = (
        case.mode == "dynamic" or (case.input.item or 1) > 1 or (case.op == MODEL and case.input.sizes)
    )
    tried = (name for name, each in CURES.items() if stage in each.stages and (is_dynamic or not each.static))
    tried = (name for name in tried if name != NO_CACHES or case.usage.sequence == OTHER_NUMBERS)
    return next(
        (name for name in (*own_settings, *tried) if _is_spoiled(measure, case.but(cure=name)) is False), None
    )


def fewest_operators(measure: Measure, case: Case) -> tuple[Line, ...]:
    """A run of operators that goes wrong when only it is compiled. Empty if the graph can't be split."""
    operators = measure(case.but(window=EVERY_OPERATOR)).evidence.operators
    if not operators or not _is_spoiled(measure, case.but(window=EVERY_OPERATOR)):
        return ()

    def fails(start: int, end: int) -> bool:
        return bool(_is_spoiled(measure, case.but(window=(start, end))))

    end = bisect_left(range(len(operators)), True, key=lambda end: fails(0, end))
    start = bisect_left(range(1, end), True, key=lambda start: not fails(start, end))
    return operators[start:end]
