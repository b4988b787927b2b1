"""Follows every operation of an interpreted launch, notes events at their lines, and can undo one."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import (
    ReduceOps,
    ScanOps,
    TensorHandle,
    interpreter_builder,
)

from normlab.core.tracing import Event, Place, What
from normlab.emulation import rewriting, shadows, widening
from normlab.emulation.addresses import Memory
from normlab.emulation.arithmetic import numbers
from normlab.emulation.call_sites import CallSite
from normlab.emulation.shadows import Shadow, nearest_first, shadow_of
from normlab.emulation.widening import is_narrow
from normlab.hooks.patching import Patch
from normlab.subjects.operands import span

LEAST_SPAN = 32  # of a tensor from whose offsets one can tell where they will wrap
_ACCESSES: dict[
    str, tuple[str, Any, Any, Any]
] = {  # what each does, and the places of its pointers, its values and its mask
    "load": ("load", 0, None, None),
    "masked_load": ("load", 0, None, 1),
    "store": ("store", 0, 1, None),
    "masked_store": ("store", 0, 1, 2),
    "atomic_rmw": ("store", 1, 2, 3),
}
_CLAMPS = ("minnumf", "maxnumf", "minimumf", "maximumf", "clampf")
_TERMS = ("fadd", "fsub")
_FUNCTIONS = (
    "exp",
    "exp2",
    "log",
    "log2",
    "sqrt",
    "rsqrt",
    "precise_sqrt",
    "erf",
    "fneg",
    "extern_elementwise",
)
_OPERATIONS = [
    name.removeprefix("create_")
    for name in dir(interpreter_builder)
    if name.startswith("create_") and "descriptor" not in name and "tensor_pointer" not in name
]


@dataclass(frozen=True)
class Undo:
    """Takes an event back. A factor multiplies the term that the event names."""

    events: tuple[Event, ...]
    factor: float = 1.0
    unrounded: widening.Unrounded = field(default_factory=dict)


@dataclass
class Access:
    kind: str
    place: Place
    tensor: str | None
    behind: tuple[tuple[str, Place], ...]  # the lines of its mask, its address and its loop
    values: tuple[Place, ...]  # those that computed what it stores


def _is_float(handle: Any) -> bool:
    return handle.dtype.scalar.is_floating()


def _like(handle: Any, values: np.ndarray) -> Any:
    is_double = handle.data.dtype == np.float64
    wide = TensorHandle(
        values.astype(np.float64 if is_double else np.float32), tl.float64 if is_double else tl.float32
    )
    new = interpreter_builder.cast_impl(wide, handle.dtype.scalar)
    new.shadow = shadow_of(handle)
    return new


def _as(part: str, places: tuple[Place, ...]) -> tuple[tuple[str, Place], ...]:
    return tuple((part, place) for place in places)


@dataclass
class Tracer:
    kernel: str
    site: CallSite
    tensors: dict[str, torch.Tensor]
    memory: Memory
    add: Callable[[Event], None]
    undo: Undo | None = None
    accesses: dict[tuple[str, Place, str | None], Access] = field(default_factory=dict)
    empty_loops: tuple[Place, ...] = ()  # the lines of one that had no turn
    _loops: list[tuple[Place, ...]] = field(default_factory=list)
    _is_inside: bool = False

    def _note(
        self, what: What, place: Place, behind: tuple[tuple[str, Place], ...] = (), **facts: Any
    ) -> None:
        self.add(Event(what, place, self.kernel, tuple(facts.items()), behind))

    def _undoes(self, what: What, place: Place, term: Any = None) -> bool:
        events = self.undo.events if self.undo else ()
        return any((each.what, each.place, each.fact("tensor")) == (what, place, term) for each in events)

    def with_cleared_last(self, event: Event, accused: set[Place]) -> Event:
        """A line that sound accesses rely on too is a less likely cause."""
        sound = (each for each in self.accesses.values() if each.place not in accused)
        cleared = {place for each in sound for _, place in each.behind}
        return replace(event, behind=tuple(sorted(event.behind, key=lambda each: each[1] in cleared)))

    # The paths, as rewriting.py reports them.

    def branch(self, test: Any, is_taken: bool, has_else: bool, compared: Callable[[], Any]) -> None:
        if rewriting.users_frame()[1]:
            return
        values = [getattr(each, "value", each) for each in compared()]
        shadow = shadow_of(getattr(test, "handle", None))
        facts = {"has_else": has_else, "is_constant": not isinstance(test, tl.tensor)}
        numbers = tuple(each for each in values if type(each) is int and each > 2)
        what = What.TAKEN if is_taken else What.SKIPPED
        self._note(what, rewriting.users_place(), _as("test", shadow.lines), numbers=numbers, **facts)

    def loop(self, bounds: list[Any], counters: Iterator[Any]) -> Iterator[Any]:
        place, turns = rewriting.users_place(), 0
        lines = nearest_first((place, *nearest_first(*(shadow_of(each.handle).lines for each in bounds))))
        self._loops.append(lines)
        for counter in counters:
            counter.handle.shadow, turns = Shadow(lines, grows=place), turns + 1
            yield counter
        self._loops.pop()
        if not turns:
            self.empty_loops = lines
            self._note(What.EMPTY_LOOP, place, _as("loop", lines[1:]))
        self._note(What.REPEATED if turns > 1 else What.UNREPEATED, place, _as("loop", lines[1:]))

    # Memory.

    def _access(self, name: str, place: Place, args: list[Any], result: Any) -> None:
        kind, *at = _ACCESSES[name]
        pointers, (value, mask) = args[at[0]], (None if each is None else args[each] for each in at[1:])
        address, active = shadow_of(pointers), np.asarray(mask.data if mask is not None else True, dtype=bool)
        active = np.broadcast_to(active, pointers.data.shape)
        parts = [_as("mask", shadow_of(mask).lines), _as("address", address.lines)]
        parts += [_as("loop", lines) for lines in self._loops[-1:]]
        behind = tuple(each for each in nearest_first(*parts) if each[1] != place)
        access = Access(kind, place, address.tensor, behind, shadow_of(value).lines)
        self.accesses.setdefault((kind, place, address.tensor), access)
        if shadow_of(mask).lines:
            self._note(
                What.WHOLE_MASK if active.all() else What.PARTIAL_MASK,
                place,
                _as("mask", shadow_of(mask).lines),
            )
        self._wrap(address, active, place)
        if result is not None:
            shadow = Shadow((place,), is_data=True, grows=None if _is_float(result) else place)
            is_filled = _is_float(result) and not active.all()
            result.shadow = replace(shadow, filled=~active, filler=(place,)) if is_filled else shadow

    def _wrap(self, address: Shadow, active: np.ndarray, place: Place) -> None:
        """An offset that reaches over most of one of the largest tensors grows with it."""
        tensor = self.tensors.get(address.tensor or "")
        if address.offset is None or tensor is None or not active.any():
            return
        longest = max(map(span, self.tensors.values()))
        if 2 * address.offset[active].max() >= span(tensor) >= max(LEAST_SPAN, longest / 2):
            computed, source = address.offset_at
            behind = ("index", source), ("access", place)
            self._note(What.WRAPS, computed, behind, tensor=address.tensor, span=span(tensor))

    # Arithmetic.

    def _not_finite(self, name: str, place: Place, operands: list[Any], result: Any) -> None:
        values, shadow = numbers(result), shadow_of(result)
        if np.isfinite(values).all() or not shadow.is_data:
            return
        given = [numbers(each) for each in operands if _is_float(each)]
        live = ~shadow.filled if shadow.filled is not None else True
        is_alike = all(each.shape == values.shape for each in given)

        def everywhere(test: Callable[[np.ndarray], np.ndarray]) -> Any:
            return np.all([test(each) if is_alike else test(each).all() for each in given], axis=0)

        behind = _as("operand", shadow.lines[1:4])
        if (np.isnan(values) & everywhere(lambda each: ~np.isnan(each)) & live).any():
            self._note(What.NAN, place, behind, operation=name)
        if (np.isinf(values) & everywhere(np.isfinite) & live).any():
            self._note(What.INFINITY, place, behind, operation=name, dtype=result.dtype.scalar.name)

    def _clamp(self, place: Place, operands: list[Any], result: Any) -> Any:
        data = [each for each in operands if shadow_of(each).is_data]
        if len(data) != 1 or not shadow_of(result).is_data:
            return result
        changed = numbers(result) != numbers(data[0])
        filled = shadow_of(result).filled
        # A running maximum starts from a constant too, but is never changed by that.
        if (changed if filled is None else changed & ~filled).any():
            self._note(What.CLAMP, place)
        return data[0] if self._undoes(What.CLAMP, place) else result

    def _terms(self, name: str, place: Place, position: int, args: list[Any]) -> list[Any]:
        """Notes each term that could be off by a factor, and applies the factor that is being tried."""
        is_listed = name == "extern_elementwise"
        slots = (
            (1, 0)
            if name in _TERMS
            else (3,)
            if is_listed
            else (0,)
            if name in _FUNCTIONS
            else (_ACCESSES[name][2],)
        )
        for slot in slots:
            handle = args[slot][0] if is_listed else args[slot]
            term = position, name, slot
            if not _is_float(handle):
                continue
            if not self.undo:
                self._note(
                    What.FACTOR, place, _as("term", shadow_of(handle).lines[:4]), tensor=term, operation=name
                )
            elif self._undoes(What.FACTOR, place, term):
                scaled = _like(handle, numbers(handle) * self.undo.factor)
                args[slot] = [scaled, *args[slot][1:]] if is_listed else scaled
        return args

    def _follow(
        self, name: str, operation: Callable[..., Any], args: list[Any], options: dict[str, Any]
    ) -> Any:
        frame, is_in_library = rewriting.users_frame()
        if frame is None:
            return operation(*args, **options)
        place = rewriting.place_at(frame.f_code.co_filename, frame.f_lineno)
        if not is_in_library and (
            name in _TERMS or name in _FUNCTIONS or _ACCESSES.get(name, "-")[0] == "store"
        ):
            args = self._terms(name, place, frame.f_lasti, args)
        result = operation(*args, **options)
        if self.undo and self.undo.events[0].what in (What.FACTOR, What.NARROW):  # they need no shadows
            return result
        operands = [
            each
            for arg in args
            for each in (arg if isinstance(arg, list) else [arg])
            if isinstance(each, TensorHandle)
        ]
        if name in _ACCESSES:
            self._access(name, place, args, result)
        elif name in shadows.RESHAPING:
            result.shadow = shadows.reshaped(
                shadow_of(operands[0]),
                name,
                lambda lanes: operation(*(lanes if each is operands[0] else each for each in args)),
            )
        elif isinstance(result, TensorHandle):
            result.shadow = shadows.combined(name, place, operands, result)
            if name == "dot":
                result.shadow = replace(result.shadow, filled=None, filler=())
                self._filler_in_product(place, *operands[:2])
            if _is_float(result):
                self._not_finite(name, place, operands, result)
            result = self._clamp(place, operands, result) if name in _CLAMPS else result
        if isinstance(result, TensorHandle) and name not in shadows.RESHAPING and is_narrow(result.dtype):
            self._note(What.NARROW, place, dtype=result.dtype.scalar.name, is_load=name in _ACCESSES)
        return result

    def _note_filler(self, place: Place, shadow: Shadow, count: int, value: float) -> None:
        behind = (("filler", shadow.filler[0]), *_as("refiller", shadow.filler[1:]))
        self._note(What.FILLER, place, behind, lanes=count, value=value)

    def _filler_in_product(self, place: Place, left: Any, right: Any) -> None:
        for own, other, axis in ((left, right, -1), (right, left, -2)):
            filled = shadow_of(own).filled
            if filled is not None:
                is_matched = (numbers(other) != 0).any(axis, keepdims=True).swapaxes(-1, -2)
                counted = filled & ~filled.all(axis, keepdims=True) & (numbers(own) != 0) & is_matched
                if counted.any():
                    self._note_filler(
                        place, shadow_of(own), int(counted.sum(axis).max()), float(numbers(own)[counted][0])
                    )

    def _without_filler(self, reduction: Any, place: Place, operand: Any) -> Any:
        """Notes masked-off lanes that count in a sum or decide a maximum, and takes them out if asked to."""
        shadow, axis = shadow_of(operand.handle), getattr(reduction.axis, "value", reduction.axis)
        combine = reduction.combine_fn.fn.__name__
        neutral = (
            0.0 if "sum" in combine else -np.inf if "max" in combine else np.inf if "min" in combine else None
        )
        if shadow.filled is None or neutral is None or not _is_float(operand.handle):
            return operand
        values = numbers(operand.handle)
        cleared = np.where(shadow.filled, neutral, values)
        counted = shadow.filled & ~shadow.filled.all(axis, keepdims=True) & (values != neutral)
        if neutral:
            counted &= values * -np.sign(neutral) > np.max(cleared * -np.sign(neutral), axis, keepdims=True)
        if counted.any():
            self._note_filler(place, shadow, int(counted.sum(axis).max()), float(values[counted][0]))
        return (
            tl.tensor(_like(operand.handle, cleared), operand.type)
            if self._undoes(What.FILLER, place)
            else operand
        )

    def _reduce(self, apply: Callable[..., Any], reduction: Any, operands: tuple[Any, ...]) -> Any:
        place = rewriting.users_place()
        if self._undoes(What.NARROW, place):
            operands = tuple(map(widening.widened, operands))
        if isinstance(reduction, ReduceOps) and len(operands) == 1:
            operands = (self._without_filler(reduction, place, operands[0]),)
        results, handles = apply(reduction, operands), [each.handle for each in operands]
        for result in (each.handle for each in results):
            shadow, filled = shadows.combined("reduce", place, handles, result), shadow_of(handles[0]).filled
            if filled is not None and isinstance(reduction, ReduceOps):
                whole = filled.all(getattr(reduction.axis, "value", reduction.axis)).reshape(
                    result.data.shape
                )
                shadow = replace(
                    shadow, filled=whole if whole.any() else None, filler=shadow_of(handles[0]).filler
                )
            result.shadow = replace(shadow, offset=None, is_spread=False)
            if _is_float(result):
                self._not_finite("reduce", place, handles, result)
            if is_narrow(result.dtype):
                self._note(What.NARROW, place, dtype=result.dtype.scalar.name, is_load=False)
        return results

    def _outermost(self, follow: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
        """One operation of the interpreter may be made of others."""

        def apply(*args: Any, **options: Any) -> Any:
            if self._is_inside:
                return plain(*args, **options)
            self._is_inside = True
            try:
                return follow(*args, **options)
            finally:
                self._is_inside = False

        return apply

    def patches(self, values: dict[str, Any]) -> list[Patch]:
        """`values` are the kernel's arguments."""
        for name, value in values.items():
            if isinstance(getattr(value, "handle", None), TensorHandle):
                lines = () if name in self.tensors else self.site.arguments.get(name, ())
                value.handle.shadow = Shadow(lines, name if name in self.tensors else None)

        def of_operation(name: str) -> Patch:
            plain = getattr(interpreter_builder, f"create_{name}")
            traced = self._outermost(
                lambda *args, **options: self._follow(name, plain, list(args), options), plain
            )
            return interpreter_builder, f"create_{name}", traced

        def of_reduction(owner: Any) -> Patch:
            plain = owner.apply_impl
            return owner, "apply_impl", self._outermost(lambda *args: self._reduce(plain, *args), plain)

        names = (
            [name for name in _OPERATIONS if name in (*_TERMS, *_FUNCTIONS, *_ACCESSES)]
            if self.undo and self.undo.events[0].what == What.FACTOR
            else _OPERATIONS
        )
        own = (
            widening.patches(
                lambda: self._undoes(What.NARROW, rewriting.users_place()), self.memory, self.undo.unrounded
            )
            if self.undo and self.undo.events[0].what == What.NARROW
            else map(of_operation, names)
        )
        return list(
            itertools.chain(
                own,
                map(of_reduction, (ReduceOps, ScanOps)),
                [(rewriting, "tracers", [self] * (not self.undo))],
            )
        )
