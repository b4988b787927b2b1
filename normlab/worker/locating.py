"""Traces a failing case and a passing one, ranks what sets them apart, and undoes that to confirm it."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from normlab.core.tracing import Event, Place, What
from normlab.emulation.checking import Trace, Traced, tracing
from normlab.emulation.shadows import nearest_first
from normlab.emulation.tracing import Access, Undo
from normlab.hooks import autotuning
from normlab.judging.tensors import as_real, storage_address
from normlab.subjects.op import Op, Tensors
from normlab.subjects.steps import Step
from normlab.worker.calling import call_once

CURED = 0.03  # of the error, or of its limit if that is more
MOST_CONFIRMED = 5
SECANT_STEPS = 4
ALIGNED = 0.9  # the cosine between the error and a term's effect, from which a factor is worth solving for
TELLING_ERRORS = 4  # wrong elements. Some factor on almost any term would mend fewer
ROUND_FACTORS = (-1, 0.5, 2)  # which chance does not give
# Each of these is enough to account for a wrong result. The likeliest comes first.
_STRONG = (
    What.STRAY,
    What.RACE,
    What.EMPTY_GRID,
    What.STRIDED,
    What.UNSTORED,
    What.UNLOADED,
    What.READS_UNWRITTEN,
)
_WEAK = (What.FILLER, What.CLAMP, What.EMPTY_LOOP, What.TAKEN, What.SKIPPED, What.REPEATED, What.PARTIAL_MASK)


@dataclass
class Run:
    trace: Trace
    results: Tensors = field(default_factory=dict)
    forward_kernels: list[str] = field(default_factory=list)
    originals: Tensors = field(default_factory=dict)  # the very tensors that kernels got, by the op's names


def _run(op: Op, deadline: float, undo: Undo | None = None, is_forward: bool = False) -> Run:
    run = Run(Trace(is_detailed=True, stands_in=True, undo=undo, deadline=deadline))

    def keep(step: Step) -> None:
        found = step.tensors | step.results | step.outputs
        run.originals = {
            name: each for name, each in found.items() if each is not None and each.layout == torch.strided
        }

    with (
        autotuning.one_config(op.case.usage.config or 0),
        tracing(run.trace),
        patch.object(op, "upstream_names", {} if is_forward else op.upstream_names),
    ):
        call = call_once(op.function, op, "nan", record=True, look=keep)
    run.results, run.forward_kernels = call.results, call.launches.forward
    return run


def _of_tensor(run: Run, tensor: torch.Tensor) -> Iterator[tuple[Traced, str, Any]]:
    """Each launch that got the tensor's memory, with that argument's name and its cells."""
    for launch in run.trace.launches:
        for name, argument in launch.tracer.tensors.items():
            cells = launch.ledger.cells.get(launch.ledger.memory.tag_of(argument))
            if (
                cells
                and storage_address(argument) == storage_address(tensor)
                and cells.itemsize == tensor.element_size()
            ):
                yield launch, name, cells


def writing_programs(op: Op, name: str, seconds: float) -> np.ndarray | None:
    run = _run(op, time.process_time() + seconds)
    if not run.results or run.trace.unchecked or name not in run.originals:
        return None
    tensor = run.originals[name].detach()
    by_launch = (cells.of(tensor, cells.writer) for _, _, cells in reversed(list(_of_tensor(run, tensor))))
    return next((writers.copy() for writers in by_launch if writers.any()), None)


def _at_accesses(what: What, launch: Traced, name: str, kind: str | None, **facts: Any) -> Iterator[Event]:
    """One event, at the first access to the argument. The others, the grid and the argument lie behind it."""
    site, accesses = launch.tracer.site, launch.tracer.accesses.values()
    own: list[Access] = [each for each in accesses if each.tensor == name and kind in (None, each.kind)]
    grid = tuple(("grid", each) for each in site.grid) if what != What.STRIDED else ()
    argument = (
        tuple(("argument", each) for each in site.arguments.get(name, ())) if what == What.STRIDED else ()
    )
    if own:
        others = tuple(("access", each.place) for each in own[1:])
        behind = nearest_first(others, own[0].behind, argument, grid, *(each.behind for each in own[1:]))
        yield Event(what, own[0].place, launch.tracer.kernel, (("tensor", name), *facts.items()), behind)
    elif site.place and what == What.UNSTORED:
        loops = tuple(("loop", each) for each in launch.tracer.empty_loops)
        yield Event(
            what,
            site.place,
            launch.tracer.kernel,
            (("tensor", name), *facts.items()),
            nearest_first(loops, grid),
        )


def _matters(op: Op, run: Run, tensor: torch.Tensor) -> tuple[torch.Tensor, np.ndarray]:
    """The operand in whose memory the tensor lies, and the elements that the reference's gradient reaches."""
    truth = op.truth()
    for operand, gradient in op.gradient_names.items():
        own = run.originals.get(operand)
        if (
            own is not None
            and gradient in truth
            and own.shape == truth[gradient].shape
            and own.data_ptr() == tensor.data_ptr()
        ):
            return own, truth[gradient].ne(0).cpu().numpy()
    return tensor, np.ones(tensor.shape, bool)


def _left_out(op: Op, run: Run, wrong: Tensors) -> Iterator[Event]:
    """What no launch loads or stores of a tensor that one of them works on, and what is not dense."""
    for launch in run.trace.launches:
        kinds = {(each.tensor, each.kind) for each in launch.tracer.accesses.values()}
        for name, tensor in launch.tracer.tensors.items():
            users = [cells for _, _, cells in _of_tensor(run, tensor)]
            own = [
                cells
                for each, _, cells in _of_tensor(run, tensor)
                if each.tracer.kernel == launch.tracer.kernel
            ]
            if not users or not tensor.numel():
                continue
            if not tensor.is_contiguous() or tensor.storage_offset():
                yield from _at_accesses(What.STRIDED, launch, name, None, strides=tensor.stride())
            is_poison = tensor.is_floating_point() and bool(tensor.float().isnan().any())
            unstored = np.all([each.of(tensor, each.writer) == 0 for each in users], axis=0)
            for result, mask in wrong.items():  # of a result, only the elements that came out wrong
                if run.originals[result].data_ptr() == tensor.data_ptr() and mask.numel() == tensor.numel():
                    unstored &= mask.reshape(tensor.shape).cpu().numpy()
            if unstored.any() and ((name, "store") in kinds or (is_poison and (name, "load") not in kinds)):
                yield from _at_accesses(
                    What.UNSTORED, launch, name, "store", count=int(unstored.sum()), of=tensor.numel()
                )
            operand, needed = _matters(op, run, tensor)
            unloaded = np.all([each.of(operand, each.reader) == 0 for each in own], axis=0) & needed
            if unloaded.any() and (name, "load") in kinds:
                yield from _at_accesses(
                    What.UNLOADED, launch, name, "load", count=int(unloaded.sum()), of=int(needed.sum())
                )


def _pattern(got: torch.Tensor, true: torch.Tensor, wrong: torch.Tensor) -> tuple[str, float] | None:
    """How the wrong elements are off, if one factor, one constant or one displacement accounts for them."""
    own, right = got[wrong], true[wrong]
    if len(own) < 2 or not own.isfinite().all():
        return None
    factor, shift = (own @ right / (right @ right)).item(), (own - right).mean().item()
    guesses = [("factor", factor, right * factor), ("shift", shift, right + shift)]
    guesses += [
        ("displaced", step, true.flatten().roll(step).view(true.shape)[wrong])
        for step in (1, -1, *true.shape[-1:], *(-each for each in true.shape[-1:]))
    ]
    return next(
        ((name, by) for name, by, guess in guesses if (own - guess).norm() < 0.05 * (own - right).norm()),
        None,
    )


class Search:
    def __init__(self, op: Op, names: tuple[str, ...], deadline: float) -> None:
        self.op, self.deadline = op, deadline
        self.run = _run(op, deadline)
        self.truth = op.truth()
        results = {
            name: self.run.results[name] for name in names if name in self.run.results and name in self.truth
        }
        self.compared = {
            name: each
            for name, each in op.compare(results).items()
            if each.verdict == "wrong" and each.elements
        }
        outputs = [name for name in self.compared if name not in op.gradient_names.values()]
        self.names = outputs or list(self.compared)  # a wrong output spoils the gradients in its own way
        self._is_forward = bool(outputs)
        self.changed = [
            name for name in names if name in op.given() and name not in self.truth and self.run.results
        ]
        self.error = self._error(self.run.results)

    def _error(self, results: Tensors) -> torch.Tensor:
        """In units of each tensor's limit."""
        parts = [torch.zeros(0, dtype=torch.float64)]
        for name in self.names:
            true = self.truth[name]
            got = as_real(results[name]).double().to(true.device) if name in results else true * torch.nan
            error = (got - true).where(got != true, 0.0).where(~true.isnan(), 0.0)
            parts.append(
                error.flatten().cpu() / ((self.compared[name].limit_rms or 1.0) * true.numel() ** 0.5)
            )
        return torch.cat(parts)

    def _after(self, *events: Event, factor: float = 1.0) -> torch.Tensor:
        if time.process_time() > self.deadline:
            raise TimeoutError
        return self._error(_run(self.op, self.deadline, Undo(events, factor), self._is_forward).results)

    def is_in_failing_pass(self, event: Event) -> bool:
        """Forward if an output is wrong, and otherwise backward."""
        return (event.kernel in self.run.forward_kernels) == self._is_forward

    def _is_cured(self, error: torch.Tensor) -> bool:
        before = self.error.norm().nan_to_num(0, 0).item()
        return error.norm().item() <= max(CURED * before, min(1.0, before / 2 or 1.0))

    def _needed(self, events: list[Event]) -> list[Event]:
        """Of those that mend the result together, the ones without which the others don't."""
        with suppress(TimeoutError):
            for event in events:
                others = [each for each in events if each != event]
                events = others if len(others) > 1 and self._is_cured(self._after(*others)) else events
        return events

    def undone(self) -> Iterator[Event]:
        """Fillers, clamps and narrow lines, alone and then all of a sort together."""
        for what in (What.FILLER, What.CLAMP, What.NARROW):
            events = self.run.trace.noted(what)
            alone = [event for event in events if self._is_cured(self._after(event))]
            is_joint = not alone and len(events) > 1 and self._is_cured(self._after(*events))
            together = self._needed(events) if is_joint else []
            found = alone or [replace(each, facts=(*each.facts, ("with_others", True))) for each in together]
            yield from (replace(event, is_confirmed=True) for event in found)
            if found:
                return

    def _factor(self, term: Event, factor: float, error: torch.Tensor) -> float | None:
        """Solves for the factor by secants, from the error at one that was tried."""
        last, last_error = 1.0, self.error
        for _ in range(SECANT_STEPS):
            if self._is_cured(error):
                return factor
            effect = error - last_error
            if not abs(torch.cosine_similarity(effect, error, 0)) > ALIGNED:
                return None
            last, last_error, factor = (
                factor,
                error,
                factor - (factor - last) * (error @ effect / (effect @ effect)).item(),
            )
            error = self._after(term, factor=factor)
        return factor if self._is_cured(error) else None

    def factors(self) -> Iterator[Event]:
        """The terms that are off by a constant factor, such as a wrong sign. The last computed come first."""
        terms = self.run.trace.noted(What.FACTOR)
        if self._is_forward:
            terms = list(filter(self.is_in_failing_pass, terms))
        is_telling = sum(int(self.wrong(name)[2].sum()) for name in self.names) >= TELLING_ERRORS
        for term in reversed(terms) if self.error.isfinite().all() else ():
            tried = -1.0 if term.fact("operation") in ("fadd", "fsub") else 1.25
            error = self._after(term, factor=tried)
            if not error.isfinite().all():
                tried, error = 1.25, self._after(term, factor=1.25)
            factor = self._factor(term, tried, error)
            if factor is not None and (is_telling or np.isclose(factor, ROUND_FACTORS, rtol=0.005).any()):
                yield replace(term, facts=(*term.facts, ("factor", factor)), is_confirmed=True)

    def wrong(self, name: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """A result or a changed input, what it should be, and the elements in which they differ."""
        true = self.truth[name] if name in self.truth else self.op.given()[name].double()
        got = as_real(self.run.results.get(name, self.run.originals[name].detach())).double().to(true.device)
        limit = (self.compared[name].limit_rms or 0.0) if name in self.compared else 0.0
        return got, true, ~((got - true).abs() <= limit) & ~true.isnan()

    def writers(self) -> Iterator[Event]:
        """The stores that wrote the wrong elements, or else those of the last launch."""
        found = False
        for name in self.names + self.changed:
            tensor = self.run.originals[name].detach()
            got, true, wrong = self.wrong(name)
            for launch, argument, cells in (
                reversed(list(_of_tensor(self.run, tensor))) if wrong.shape == tensor.shape else ()
            ):
                stores, programs = (
                    cells.of(tensor, each)[wrong.cpu().numpy()] for each in (cells.store, cells.writer)
                )
                if stores.any():
                    place, found = launch.ledger.stores[np.bincount(stores[stores > 0]).argmax() - 1], True
                    facts = {
                        "result": name,
                        "programs": tuple(np.unique(programs[stores > 0] - 1).tolist()),
                        "pattern": _pattern(got, true, wrong),
                    }
                    yield _at_store(launch, place, tensor=argument, is_input=name in self.changed, **facts)
                    break
        for launch in self.run.trace.launches[-1:] if not found else ():
            yield from (_at_store(launch, place) for place in reversed(launch.ledger.stores))


def _at_store(launch: Traced, place: Place, **facts: Any) -> Event:
    values = next(
        (each.values for each in launch.tracer.accesses.values() if each.place == place and each.values), ()
    )
    return Event(
        What.WROTE,
        place,
        launch.tracer.kernel,
        tuple(facts.items()),
        tuple(("value", each) for each in values),
    )


def _plausibility(term: Event) -> tuple[bool, ...]:
    """A sign is the commonest slip, and a sum's second term is where it is written."""
    is_sign = abs(term.fact("factor") + 1) < 0.02
    return not is_sign, is_sign and term.fact("tensor")[1:] not in (("fadd", 1), ("fsub", 1))


def suspects(op: Op, passing: Op | None, names: tuple[str, ...], seconds: float) -> list[Event]:
    deadline = time.process_time() + seconds
    search = Search(op, names, deadline)
    if not search.run.results:  # only a GPU can run it, or time ran out
        return []
    if search.changed and not search.names:  # the results are right, so only the store matters
        return [*search.run.trace.noted(What.STRAY), *search.writers()]
    seen = [
        *search.run.trace.events.values(),
        *_left_out(op, search.run, {name: search.wrong(name)[2] for name in search.names}),
    ]
    usual = _run(passing, deadline) if passing else None
    known = (
        {each.key for each in [*usual.trace.events.values(), *_left_out(passing, usual, {})]}
        if passing and usual
        else set()
    )
    new = [each for each in seen if each.key not in known or each.what in (What.STRAY, What.RACE)]
    strong = [each for what in _STRONG for each in new if each.what == what]
    tracers = {launch.tracer.kernel: launch.tracer for launch in search.run.trace.launches}
    accused = {each.place for each in strong}
    strong = [tracers[each.kernel].with_cleared_last(each, accused) for each in strong]
    strong += [each for each in new if each.what in (What.NAN, What.INFINITY)]  # the earliest is the source
    confirmed: list[Event] = []
    with suppress(TimeoutError):
        confirmed += search.undone() if search.names else ()
        for term in search.factors() if search.names and not confirmed and not (passing and strong) else ():
            confirmed.append(term)
            confirmed.sort(key=_plausibility)
    weak = [each for what in _WEAK for each in new if each.what == what and (passing or what in _WEAK[:2])]
    weak.sort(key=lambda each: not search.is_in_failing_pass(each))
    return [*confirmed[:MOST_CONFIRMED], *strong, *weak[:2], *search.writers()]
