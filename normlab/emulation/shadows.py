"""What a trace knows of each value besides its numbers, and how an operation passes that on."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from normlab.core.tracing import Place
from normlab.emulation.arithmetic import numbers

MOST_LINES = 8
SPREADING = ("splat", "broadcast")
RESHAPING = (*SPREADING, "expand_dims", "reshape", "trans", "unsplat")
_CONVERTING = ("fp_ext", "fp_trunc", "fp_to_fp", "int_cast", "si_to_fp", "ui_to_fp", "bitcast")
_STARTING = ("make_range", "get_program_id", "get_num_programs")


@dataclass(frozen=True, slots=True)
class Shadow:
    lines: tuple[Place, ...] = ()  # that computed it, the nearest first
    tensor: str | None = None  # the argument that a pointer came from
    is_data: bool = False  # it depends on something that was loaded
    is_spread: bool = False  # from fewer lanes
    grows: Place | None = None  # with the program's id, a loop's counter or a loaded index, from that line
    filled: np.ndarray | None = None  # the lanes that come from a masked load's filler
    filler: tuple[Place, ...] = ()  # that load, and any line that changed the filler's nature
    offset: np.ndarray | None = None  # for each lane, the largest growing part that was computed in 32 bits
    offset_at: tuple[Place, ...] = ()  # the line that computed that part, and the one that it grows from


NOTHING = Shadow()


def shadow_of(handle: Any) -> Shadow:
    return getattr(handle, "shadow", NOTHING)


@functools.lru_cache(maxsize=2**14)
def nearest_first(*groups: tuple[Any, ...]) -> tuple[Any, ...]:
    in_turns = itertools.chain.from_iterable(itertools.zip_longest(*groups))
    return tuple(dict.fromkeys(filter(None, in_turns)))[:MOST_LINES]


def reshaped(shadow: Shadow, name: str, reshape: Callable[[Any], Any]) -> Shadow:
    def lanes(values: np.ndarray | None, dtype: Any) -> np.ndarray | None:
        return None if values is None else reshape(TensorHandle(values, dtype)).data

    is_spread = shadow.is_spread or name in SPREADING
    return replace(
        shadow,
        filled=lanes(shadow.filled, tl.int1),
        offset=lanes(shadow.offset, tl.int64),
        is_spread=is_spread,
    )


def _still_filled(name: str, operands: list[Any], shadows: list[Shadow]) -> np.ndarray | None:
    masks = [False if each.filled is None else each.filled for each in shadows]
    if name == "select":
        return np.where(operands[0].data, masks[1], masks[2])
    filled: Any = functools.reduce(np.logical_or, masks)
    for own, other in ((0, 1), (1, 0)) if name in ("fadd", "maxnumf", "maximumf") else ():
        # A filler that leaves a running total as it was has dropped out of it.
        if shadows[own].filled is not None and not shadows[other].is_spread and shadows[other].is_data:
            neutral = numbers(operands[own]) == (0 if name == "fadd" else -np.inf)
            filled = filled & ~(masks[own] & neutral & ~np.asarray(masks[other]))
    return filled


def _nature(handle: Any, lanes: np.ndarray) -> int:
    """Whether these lanes are 0, infinite or ordinary."""
    first = np.broadcast_to(numbers(handle), lanes.shape)[lanes].flat[0]
    return 0 if first == 0 else 1 + int(np.isfinite(first))


def _with_filler(shadow: Shadow, name: str, place: Place, operands: list[Any], result: Any) -> Shadow:
    shadows = list(map(shadow_of, operands))
    sources = [(each, own) for each, own in zip(operands, shadows, strict=True) if own.filled is not None]
    if not sources or any(each.data.shape != result.data.shape for each in operands):
        return shadow
    filled, (handle, source) = _still_filled(name, operands, shadows), sources[0]
    if filled is None or not filled.any():
        return shadow
    assert source.filled is not None
    is_changed = result.dtype.scalar.is_floating() and _nature(result, filled) == 2 != _nature(
        handle, source.filled
    )
    return replace(shadow, filled=filled, filler=nearest_first(source.filler + (place,) * is_changed))


def _with_offset(shadow: Shadow, name: str, place: Place, operands: list[Any], result: Any) -> Shadow:
    known = [(each.offset, each.offset_at) for each in map(shadow_of, operands) if each.offset is not None]
    known = [pair for pair in known if pair[0].shape == result.data.shape]
    largest, largest_at = max(known, key=lambda pair: pair[0].max(), default=(None, ()))
    if name in ("mul", "add") and shadow.grows and result.data.dtype == np.int32:
        own = np.abs(result.data.astype(np.int64))
        is_new = largest is None or (name == "mul" and own.max() > largest.max())
        return replace(shadow, offset=own, offset_at=(place, shadow.grows) if is_new else largest_at)
    if not known or name not in ("mul", "add", "sub", "addptr", "int_cast", "select"):
        return shadow
    return replace(shadow, offset=np.max([offset for offset, _ in known], axis=0), offset_at=largest_at)


def combined(name: str, place: Place, operands: list[Any], result: Any) -> Shadow:
    """Of the result of any operation that does not just rearrange lanes."""
    shadows = list(map(shadow_of, operands))
    lines = nearest_first(*(each.lines for each in shadows))
    shadow = Shadow(
        lines if name in (*_CONVERTING, *_STARTING) else nearest_first((place, *lines)),
        next((each.tensor for each in shadows if each.tensor), None),
        any(each.is_data for each in shadows),
        bool(shadows) and all(each.is_spread for each in shadows),
        place if name == "get_program_id" else next((each.grows for each in shadows if each.grows), None),
    )
    return _with_offset(_with_filler(shadow, name, place, operands, result), name, place, operands, result)
