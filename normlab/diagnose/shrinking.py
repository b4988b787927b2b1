"""Looks for the smallest shape that still shows a fault."""

import itertools
from collections.abc import Callable

from normlab.core.cases import Case

ROWS = (1, 2, 3, 5, 9, 17, 33, 65, 129, 257, 513, 1025, 2**15, 2**16)
WIDTHS = (3, 8, 33, 128, 1025)  # few, since each is another kernel to build on a GPU


def _smallest(candidates: list[Case], still_fails: Callable[[Case], bool], fallback: Case) -> Case:
    return next(filter(still_fails, candidates), fallback)


def shrink(case: Case, still_fails: Callable[[Case], bool]) -> Case:
    """Rows first, then the width. Each is tried from the smallest up."""
    flat: list[tuple[int, ...]] = [(rows, case.width) for rows in (*ROWS, case.rows) if rows <= case.rows]
    if len(case.shape) > 2:  # the fault may need the rank
        flat.insert(min(len(flat), 5), (2, 2, case.width))
    shapes = itertools.takewhile(lambda shape: shape != case.shape, dict.fromkeys(flat))
    case = _smallest([case.but(shape=shape) for shape in shapes], still_fails, case)
    narrower = [case.but(shape=(*case.shape[:-1], width)) for width in WIDTHS if width < case.width]
    return _smallest(narrower, still_fails, case)
