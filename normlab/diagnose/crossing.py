"""Repeats probes in inference and in fine-tuning. A kernel often has a path for each, with its own faults."""

from typing import Any

from normlab.core.cases import OVERLAPPING, SIXTEEN_BITS, Case
from normlab.core.measurement import Measurement
from normlab.diagnose.trials import Trials

MOST_ROWS = 64  # of a norm. More are slow on a CPU, and mostly there to test the sums of backward


def _those_that_pass(base: Case, changes: dict[str, Any], trials: Trials) -> dict[str, Any]:
    """A change that fails on plain input has its finding, and would hide what the others do."""
    kept: dict[str, Any] = {}
    for name, value in changes.items():
        if trials.run(base.but(**kept, **{name: value})).is_right:
            kept[name] = value
    return kept


def _inference(base: Case, trials: Trials) -> dict[str, Any]:
    changes = {"no_grad": base.backward, "eval_mode": trials.profile.has_eval_mode}
    return _those_that_pass(base, changes, trials)


def _mixed_precision(base: Case, trials: Trials) -> dict[str, Any]:
    applies = base.dtype in SIXTEEN_BITS and trials.profile.parameters
    return _those_that_pass(base, {"parameter_dtype": "fp32", "autocast": True} if applies else {}, trials)


def _fine_tuning(base: Case, mixed_precision: dict[str, Any], trials: Trials) -> dict[str, Any]:
    frozen = {"frozen": trials.profile.trainable_parameters} if base.backward else {}
    return _those_that_pass(base, mixed_precision | frozen, trials)


def _varies_only_the_input(case: Case, base: Case) -> bool:
    is_small = bool(case.reference) or case.rows <= MOST_ROWS
    return is_small and (case.dtype, case.usage) == (base.dtype, base.usage) and not case.repeat


def _varies_only_the_other_calls(case: Case, base: Case) -> bool:
    return bool(case.usage.sequence) and case.but(sequence=None) == base


def _is_one_token(case: Case) -> bool:
    return not case.reference and case.shape[-2:-1] == (1,)


def probes(first_round: list[Measurement], trials: Trials) -> list[Case]:
    passed = [each.case for each in first_round if trials.unsettled(each).is_right]
    cases = []
    for base in (base for base in trials.bases if base in passed):
        inputs = [case for case in passed if _varies_only_the_input(case, base)]
        inference, mixed_precision = _inference(base, trials), _mixed_precision(base, trials)
        fine_tuning = _fine_tuning(base, mixed_precision, trials)
        cases += [case.but(**inference) for case in inputs]
        # At another width, these would be more kernels to build on a GPU, both ways.
        cases += [case.but(**fine_tuning) for case in inputs if case.width == base.width]
        # A cast weight is what gets cached, and a decoding path is what reuses its buffers.
        sequences = [case for case in passed if _varies_only_the_other_calls(case, base)]
        cases += [case.but(**mixed_precision) for case in sequences]
        cases += [case.but(**inference, sequence=OVERLAPPING) for case in inputs if _is_one_token(case)]
    return cases
