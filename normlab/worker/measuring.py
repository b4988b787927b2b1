"""From the calls of a case to its measurement."""

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from normlab.core.cases import MODEL
from normlab.core.errors import CannotEmulate, NotApplicable
from normlab.core.evidence import Donation, Evidence
from normlab.core.finding import listed
from normlab.core.measurement import Comparison, Measurement, Reason, Role
from normlab.core.profile import Habits
from normlab.emulation.interpreter import grid_sizes
from normlab.hooks.compiler import Compilation
from normlab.hooks.launching import Launch, Proceed, around
from normlab.judging.tensors import as_numbers, checksum, same_bits
from normlab.subjects.op import Op, Tensors
from normlab.worker.calling import MISSING, Call
from normlab.worker.failures import NO_BACKWARD
from normlab.worker.running import Run, run

MOST_PROGRAMS = 3000  # in one launch of a generated case, on a CPU
HIDES_AN_OVERFLOW = "every element is finite, so a loss scaler would not see the overflow"


def _over_both_calls(shown: Comparison, other: Comparison) -> Comparison:
    worse = max(shown, other, key=lambda each: (each.verdict == "wrong", each.verdict != "ok", each.excess))
    if worse.verdict != "wrong":
        return shown if shown.verdict == worse.verdict else worse
    # Two calls that are wrong in the same way differ only by rounding.
    lesser = min(shown.excess, other.excess)
    return replace(
        worse, unrepeatable=shown.verdict != other.verdict or worse.excess - lesser > 1 + lesser / 1e3
    )


def _after_an_overflow(op: Op, results: Tensors, products: str) -> dict[str, Comparison]:
    """The gradients have no true value then. What counts is that a loss scaler can see the overflow."""
    gradients = {name: each for name, each in results.items() if name in op.gradient_names.values()}
    compared = op.compare({name: each for name, each in results.items() if name not in gradients}, products)
    reached = op.reached_by_infinity()
    for name, gradient in gradients.items():
        if name in reached and as_numbers(gradient).isfinite().all():
            compared[name] = Comparison("wrong", HIDES_AN_OVERFLOW, elements=gradient.numel())
        else:
            compared[name] = Comparison("ok", elements=gradient.numel())
    return compared


def _compared(op: Op, done: Run, products: str) -> dict[str, Comparison]:
    compare = partial(_after_an_overflow, op) if op.case.usage.infinite_gradient else op.compare

    def of_call(call: Call) -> dict[str, Comparison]:
        compared = compare(call.results, products)
        return {name: replace(each, checksum=checksum(call.results[name])) for name, each in compared.items()}

    tensors = of_call(done.shown) | done.shown.absent
    checksums = {name: tensors[name].checksum for name in done.shown.results if name in tensors}
    for other in done.over_nan:
        if other is not done.shown and checksums != {
            name: checksum(each) for name, each in other.results.items() if name in tensors
        }:
            for name, comparison in (of_call(other) | other.absent).items():
                is_unwritten = name in tensors and done.follows_poison(name)
                tensors[name] = (
                    tensors[name]
                    if is_unwritten
                    else _over_both_calls(tensors.get(name, comparison), comparison)
                )
    for name, tensor in (done.shown.results | done.shown.extras).items():
        if len(done.over_nan) > 1 and (count := done.follows_poison(name)):
            detail = f"{count} of {tensor.numel()} elements follow what memory held"
            figures = tensors.get(name, Comparison("unwritten", elements=tensor.numel()))
            tensors[name] = replace(figures, verdict="unwritten", detail=detail, unwritten=count)
    return tensors


def _in_order(op: Op, tensors: dict[str, Comparison]) -> dict[str, Comparison]:
    """With their roles: outputs, then written arguments, then gradients."""
    roles = dict.fromkeys(op.written, Role.WRITTEN) | dict.fromkeys(op.gradient_names.values(), Role.GRADIENT)
    names = [name for name in tensors if name not in roles] + [name for name in roles if name in tensors]
    return {name: replace(tensors[name], role=roles.get(name, Role.OUTPUT)) for name in names}


def _unless_too_long(launch: Launch, proceed: Proceed) -> Any:
    """The interpreter takes milliseconds for each program, and a generated case is not worth minutes."""
    if not launch.warmup and math.prod(grid_sizes(launch.grid, launch.arguments)) > MOST_PROGRAMS:
        raise CannotEmulate(f"It launches over {MOST_PROGRAMS:,} programs.")
    return proceed(launch)


def _has_raised(done: Run) -> bool:
    return any(each.verdict == "raised" for each in done.shown.absent.values())


def _run_as_in_a_model(op: Op, habits: Habits | None, compilation: Compilation | None) -> Run:
    if op.case.op == MODEL:
        return run(op, compilation=compilation)
    written_over = tuple(name for name in habits.overwritten if name in op.operands) if habits else ()
    alone = run(op)
    # After a failed analysis, torch takes the kernel to write over every argument.
    is_taken_to_write = written_over or alone.evidence.analysis_failures
    if op.case.mode == "eager" or alone.evidence.embedded or not is_taken_to_write or not _has_raised(alone):
        return alone
    done = run(op, embedded=True)
    if _has_raised(done) and not written_over:
        return alone
    does = f"makes {listed(written_over)}" if written_over else "uses its outputs"
    gap = f"It compiles only where the graph itself {does}, so that is how it was judged."
    done.evidence = replace(done.evidence, gaps=(*done.evidence.gaps, gap))
    return done


def _left_alone(op: Op, call: Call, habits: Habits | None) -> tuple[str, ...]:
    """A target may return a new tensor where its reference works in place, if it always does."""
    untouched = [
        name
        for name in op.returned
        if name in call.results and same_bits(call.results[name], op.operands[name])
    ]
    return tuple(name for name in untouched if habits is None or name in habits.left_alone)


def _harmful(donations: tuple[Donation, ...], habits: Habits | None) -> tuple[Donation, ...]:
    """An activation that eager uses up too loses nothing by being donated."""
    scratch = habits.scratch if habits else ()
    return tuple(
        each
        for each in donations
        if each.is_parameter or not each.launch or (each.launch.kernel, each.argument) not in scratch
    )


def _gaps(op: Op, done: Run, left_alone: tuple[str, ...]) -> list[str]:
    gaps = op.gaps(done.shown.results)
    if done.shown.extras:
        gaps.append(
            f"Beyond what is judged it returns {listed(done.shown.extras, 4)}, checked only for "
            "unwritten memory."
        )
    if left_alone:
        gaps.append(
            f"The reference writes to {listed(left_alone)} and returns it; the target leaves it as it was."
        )
    return gaps


def _refuse_other_structure(tensors: dict[str, Comparison]) -> None:
    """If no output of a plain call has the right form, the reference may be for another function."""
    outputs = {name: each for name, each in tensors.items() if each.role != Role.GRADIENT}
    if outputs and all(each.reason == Reason.MALFORMED for each in outputs.values()):
        name, first = next(iter(outputs.items()))
        raise NotApplicable(f"the target's {name} does not have the form of the reference's: {first.detail}")


def _marked_uncompiled(tensors: dict[str, Comparison], evidence: Evidence) -> dict[str, Comparison]:
    """A right result says nothing of the compiler if Dynamo captured no graph."""
    if evidence.graphs:
        return tensors
    why = evidence.graph_breaks[0] if evidence.graph_breaks else "Dynamo captured no graph"
    detail = f"right, but nothing was compiled: {why}"
    return tensors | {
        name: replace(each, verdict="skipped", detail=detail, reason=Reason.NOT_COMPILED)
        for name, each in tensors.items()
        if each.verdict == "ok"
    }


def measure(
    op: Op, habits: Habits | None = None, compilation: Compilation | None = None
) -> tuple[Measurement, Tensors]:
    """Also gives the results of the call that ran over `case.memory`."""
    case = op.case
    lacks_backward = case.with_gradients and habits is not None and habits.has_backward is False
    if lacks_backward and case.mode != "eager":  # asking the compiler for one would fail the forward too
        op.case = case.but(no_grad=True)
    is_long = (
        bool(case.input.sizes and case.reference)
        and any(each.numel() > MOST_PROGRAMS for each in op.operands.values())
        and not torch.cuda.is_available()
    )
    with around(_unless_too_long) if is_long and case.mode == "eager" else nullcontext():
        done = _run_as_in_a_model(op, habits, compilation)
    evidence = done.evidence
    tensors = _compared(op, done, evidence.products or (habits.products if habits else ""))
    if case.reference and habits is None:
        _refuse_other_structure(tensors)
    if op.case != case and done.shown.results:
        tensors |= dict.fromkeys(op.gradient_names.values(), NO_BACKWARD)
    if habits and habits.has_backward:
        tensors |= {name: MISSING for name, each in tensors.items() if each == NO_BACKWARD and op.needs(name)}
    left_alone = _left_alone(op, done.shown, habits)
    tensors = {name: each for name, each in tensors.items() if name not in left_alone}
    if case.mode != "eager":
        tensors = _marked_uncompiled(tensors, evidence)
    gaps = (*evidence.gaps, *_gaps(op, done, left_alone))
    evidence = replace(
        evidence, left_alone=left_alone, gaps=gaps, donations=_harmful(evidence.donations, habits)
    )
    return Measurement(case, _in_order(op, tensors), evidence), done.shown.results
