"""Finds out whether a target follows another formula, or is no norm at all.

This comes before the search, which then judges the target by its own formula. Otherwise every case would
fail, and hide whatever else is wrong.
"""

from normlab.core.cases import Case
from normlab.core.errors import USE_A_REFERENCE, UsageError
from normlab.engine.kinds import Clue
from normlab.engine.norm.lab import NormLab, quiet_rows
from normlab.engine.searching import Fault
from normlab.engine.shrinking import Shrunk
from normlab.engine.symptoms import Sign, Symptom
from normlab.subjects.norm.variant import Variant
from normlab.worker.jobs import FitVariant

UNLIKE_A_NORM = 0.5  # the error of the nearest variant, relative to the result


def _nearest(lab: NormLab, cases: list[Case]) -> tuple[Variant, float]:
    return lab.session.ask(FitVariant(tuple(map(lab.session.measure_job, cases))))


def _refuse_other_ops(lab: NormLab) -> None:
    """For a target whose signature leaves that open."""
    plain = lab.one(lab.base)
    if not lab.working and all(
        each.having("raised") for each in lab.run(case.in_eager() for case in lab.requested)
    ):
        raise UsageError(
            f"called as a norm, it raised {plain.first.detail}; if it is none, {USE_A_REFERENCE}"
        )
    if plain.first.verdict == "wrong" and (
        not plain.first.error_rms or _nearest(lab, [lab.base])[1] > UNLIKE_A_NORM
    ):
        raise UsageError(f"{lab.base.name} does not look like a LayerNorm or an RMSNorm; {USE_A_REFERENCE}")


def adopt_its_formula(lab: NormLab) -> list[Fault]:
    """Where y fits a variant to rounding, and not the standard formula, moves the lab to that variant."""
    if not lab.profile.is_recognised:
        _refuse_other_ops(lab)
    cases = [*quiet_rows(lab.base), lab.base]
    runs = [lab.one(case) for case in cases if lab.working]
    failing = [run for run in runs if run.first.verdict == "wrong"]
    if not failing or not all(run.first.error_ratio for run in runs):
        return []
    variant, _ = _nearest(lab, cases)
    if variant == Variant() or any(
        lab.one(case.but(formula=variant)).first.verdict != "ok" for case in cases
    ):
        return []
    lab.base, lab.given = lab.base.but(formula=variant), lab.given.but(formula=variant)
    lab.requested = [case.but(formula=variant) for case in lab.requested]
    shown = [Shrunk(each, Symptom(Sign.RESULT, ("y",)), (), each) for each in failing]
    return [Fault(Clue("other-convention", "convention", {"variant": variant}), shown[0], shown)]
