"""Finds out whether a target follows another formula, or is no norm at all.

This comes before the detectors, which then judge the target by its own formula. Otherwise it would fail
them all, and hide whatever else is wrong.
"""

from normlab.core.cases import Case
from normlab.core.errors import USE_A_REFERENCE, UsageError
from normlab.core.finding import Finding, Kind, listed, symptom
from normlab.diagnose.trials import Trials
from normlab.ops.norm.variant import Variant
from normlab.worker.jobs import FitVariant

KIND = Kind(
    "other-convention",
    cause="The target computes a different formula, and computes it well.",
    remedy="If that is meant, allow this kind, and convert the parameters and eps when you swap it "
    "in. If not, "
    "use the biased variance, add the given eps inside the root, and scale by the weight as it is.",
)
UNLIKE_A_NORM = 0.5  # the error of the nearest variant, relative to the result


def probes(trials: Trials) -> list[Case]:
    # In quiet rows eps is as large as the variance. A second eps shows one fixed at the usual value.
    quiet = trials.base.but(scale=1e-3)
    return [quiet, quiet.but(eps=3 * quiet.eps), trials.base]


def in_words(variant: Variant, case: Case) -> str:
    other_op = "RMSNorm in place of LayerNorm" if case.op == "layer_norm" else "LayerNorm in place of RMSNorm"
    departures = [
        (variant.swap_centring, other_op),
        (variant.unbiased, "a variance over n - 1"),
        (variant.eps == 0, "eps ignored"),
        (variant.eps, f"eps fixed at {variant.eps or 0:g}"),
        (variant.eps_outside, "eps outside the root"),
        (variant.eps_as_floor, "eps as a floor for the variance"),
        (variant.gain_offset, "a gain of 1 + weight"),
        (variant.ignore_weight, "the weight ignored"),
        (variant.ignore_bias, "the bias ignored"),
    ]
    return listed(words for applies, words in departures if applies)


def _nearest(cases: list[Case], trials: Trials) -> tuple[Variant, float]:
    return trials.session.ask(FitVariant(tuple(map(trials.session.measure_job, cases))))


def _refuse_other_ops(trials: Trials) -> None:
    """For a target whose signature leaves that open."""
    y = trials.run(trials.base).first
    if y.verdict == "wrong" and (not y.error_rms or _nearest([trials.base], trials)[1] > UNLIKE_A_NORM):
        raise UsageError(
            f"{trials.base.name} does not look like a LayerNorm or an RMSNorm; {USE_A_REFERENCE}"
        )


def settle(trials: Trials, spoiled: int) -> list[Finding]:
    """Where y fits a variant to rounding, and not the standard formula, moves the base to that variant."""
    if not trials.profile.is_recognised:
        _refuse_other_ops(trials)
    cases = probes(trials)
    runs = [trials.run(case) for case in cases]
    failing = [run for run in runs if run.first.verdict == "wrong"]
    if not failing or not all(run.first.error_ratio for run in runs):
        return []
    variant, _ = _nearest(cases, trials)
    if variant == Variant() or not all(trials.passes(case.but(formula=variant), ("y",)) for case in cases):
        return []
    trials.base = trials.base.but(formula=variant)
    summary = f"{symptom(failing[0])} y fits {in_words(variant, failing[0].case)}, to rounding."
    return [Finding.of(KIND, summary, failing[0].case, count=max(1, spoiled))]
