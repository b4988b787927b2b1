"""The cases that every subject gets: one change at a time, then pairs, then some of them compiled."""

from typing import Any

from normlab.core.cases import IN_A_MODEL, OTHER_NUMBERS, OVERLAPPING, SECOND_SHAPE, SIXTEEN_BITS, Case
from normlab.engine.axes import AXES
from normlab.engine.compiled import Pair, spoiled_by_compiling
from normlab.engine.lab import Lab


def one_change_at_a_time(lab: Lab) -> list[Case]:
    varied = [axis for axis in AXES if not axis.group or lab.varies(axis.group)]
    return [*lab.bases, *(case for axis in varied for base in lab.bases for case in axis.choices(lab, base))]


def with_bounds_checked(lab: Lab) -> list[Case]:
    return [case.but(bounds_checked=True) for base in lab.bases for case in lab.ragged(base)]


def _those_that_pass(lab: Lab, base: Case, changes: dict[str, Any]) -> dict[str, Any]:
    """A change that fails on plain input would hide what the others do."""
    kept: dict[str, Any] = {}
    for name, value in changes.items():
        if lab.one(base.but(**kept, **{name: value})).is_right:
            kept[name] = value
    return kept


def _mixed_precision(lab: Lab, base: Case) -> dict[str, Any]:
    applies = base.dtype in SIXTEEN_BITS and lab.profile.parameters
    return _those_that_pass(lab, base, {"parameter_dtype": "fp32", "autocast": True} if applies else {})


def _fine_tuning(lab: Lab, base: Case) -> dict[str, Any]:
    frozen = {"frozen": lab.profile.trainable_parameters} if base.backward else {}
    return _those_that_pass(lab, base, _mixed_precision(lab, base) | frozen)


def pairs(lab: Lab) -> list[Case]:
    """A kernel often has a path for inference and one for fine-tuning, each with its own faults."""
    cases: list[Case] = []
    for base in (base for base in lab.bases if lab.varies("calls") and lab.one(base).is_right):
        inputs = list(lab.to_pair(base))
        inference = _those_that_pass(
            lab, base, {"no_grad": base.backward, "eval_mode": lab.profile.has_eval_mode}
        )
        cases += [case.but(**inference) for case in inputs]
        # At another width, these would be more kernels to build on a GPU, both ways.
        cases += [case.but(**_fine_tuning(lab, base)) for case in inputs if case.width == base.width]
        # A cast weight is what gets cached, and a decoding path is what reuses its buffers.
        sequences = [
            case for case, each in lab.probes.items() if each.is_right and case.but(sequence=None) == base
        ]
        cases += [case.but(**_mixed_precision(lab, base)) for case in sequences]
        cases += [case.but(**inference, sequence=OVERLAPPING) for case in inputs if case.shape[-2:-1] == (1,)]
    return cases


def _sound_modes(asked: list[Pair]) -> list[str]:
    """Those in which the plain cases compile and are right."""
    modes = []
    for mode in dict.fromkeys(compiled.case.mode for compiled, _ in asked):
        own = [pair for pair in asked if pair[0].case.mode == mode and pair[1].ran]
        compiles = any(compiled.evidence.graphs and compiled.ran for compiled, _ in own)
        modes += [mode] * (compiles and not any(map(spoiled_by_compiling, own)))
    return modes


def when_compiled(lab: Lab, asked: list[Pair]) -> list[Case]:
    """Each costs a compile, so changes that rarely hide one another share one.

    Replay loses every launch that the installed torch does, but it is the latter that reuses memory.
    """
    modes = sorted(_sound_modes(asked), key=lambda mode: mode != "replay")
    if not modes or not lab.varies("calls"):
        return []
    installed = next((mode for mode in modes if mode != "replay"), modes[0])
    sliced = next(
        (each for each in lab.profile.layouts if each.endswith(" sliced") and lab.varies("layouts")), None
    )
    cases, stepped = [], [lab.base.but(sequence=OTHER_NUMBERS)] * lab.profile.has_numbers
    for base in (lab.base.but(dtype=dtype) for dtype in lab.dtypes):
        mixed = base.but(**_those_that_pass(lab, base, _fine_tuning(lab, base) | {"layout": sliced}))
        cases += [base.but(sequence=SECOND_SHAPE), mixed, base.but(no_grad=base.backward)]
        stepped += [base.but(sequence=IN_A_MODEL)] * base.backward
    cases = [case.but(mode=modes[0]) for case in cases if case not in lab.bases]
    return cases + [case.but(mode=installed) for case in stepped if lab.one(case).ran]
