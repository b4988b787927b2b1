"""Finds out whether a target follows another formula.

This comes before the other detectors, which then judge the target by its own formula. Otherwise it
would fail them all, and hide whatever else is wrong.
"""

import itertools
from collections.abc import Iterator
from dataclasses import fields

import numpy as np

from normlab.core.cases import Case, Formula
from normlab.core.finding import Kind, listed
from normlab.diagnose.trials import Trials

KIND = Kind(
    "other-convention",
    cause="The target computes a different formula, and computes it well.",
    remedy="If that is meant, convert the parameters and eps when you swap it in. If not, use the biased "
    "variance, add the given eps inside the root, and scale by the weight as it is.",
)
COMMON_EPS = (0.0, 1e-12, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3)


def probes(trials: Trials) -> list[Case]:
    # In quiet rows eps is as large as the variance. A second eps shows one fixed at the usual value.
    quiet = trials.base.but(scale=1e-3)
    return [quiet, quiet.but(eps=3 * quiet.eps), trials.base]


def _y(formula: Formula, case: Case, tensors: dict[str, np.ndarray]) -> np.ndarray:
    x, eps = tensors["x"], case.eps if formula.eps is None else formula.eps
    centred = x - x.mean(-1, keepdims=True) * ((case.op == "layer_norm") != formula.swap_centring)
    variance = (centred**2).sum(-1, keepdims=True) / (case.width - formula.unbiased)
    spread = variance**0.5 + eps if formula.eps_outside else (variance + eps) ** 0.5
    if formula.eps_as_floor:
        spread = np.maximum(variance, eps) ** 0.5
    gain = 1 if formula.ignore_weight else tensors["weight"] + formula.gain_offset
    return centred / spread * gain + tensors["bias"] * (not formula.ignore_bias)


def _candidates() -> Iterator[Formula]:
    """Those with the fewest departures first."""
    either = (False, True)
    options = itertools.product(either, either, (None, *COMMON_EPS), either, (0.0, 1.0), *[either] * 3)
    formulas = [Formula(*option) for option in options]  # type: ignore[arg-type]
    yield from sorted(
        formulas, key=lambda f: sum(getattr(f, item.name) != item.default for item in fields(f))
    )


def in_words(formula: Formula, case: Case) -> str:
    other_op = "RMSNorm in place of LayerNorm" if case.op == "layer_norm" else "LayerNorm in place of RMSNorm"
    departures = [
        (formula.swap_centring, other_op),
        (formula.unbiased, "a variance over n - 1"),
        (formula.eps == 0, "eps ignored"),
        (formula.eps, f"eps fixed at {formula.eps or 0:g}"),
        (formula.eps_outside, "eps outside the root"),
        (formula.eps_as_floor, "eps as a floor for the variance"),
        (formula.gain_offset, "a gain of 1 + weight"),
        (formula.ignore_weight, "the weight ignored"),
        (formula.ignore_bias, "the bias ignored"),
    ]
    return listed([words for applies, words in departures if applies])


def identify(trials: Trials) -> tuple[Formula, Case] | None:
    """The formula that fits y to rounding where the standard one does not, and a case that shows it."""
    runs = [trials.run(case) for case in probes(trials)]
    failing = [run.case for run in runs if run.tensors["y"].verdict == "wrong"]
    if not failing or not all(run.tensors["y"].error_ratio for run in runs):
        return None
    seen = {run.case: trials.session.arrays(run.case) for run in runs}
    misfit = {
        formula: sum(
            np.linalg.norm(_y(formula, case, tensors) - tensors["y"]) for case, tensors in seen.items()
        )
        for formula in _candidates()
    }
    closest = min(misfit.values())
    best = next((formula for formula, distance in misfit.items() if distance <= 1.5 * closest), Formula())
    if best != Formula() and all(trials.passes(case.but(formula=best), ("y",)) for case in seen):
        return best, failing[0]
    return None
