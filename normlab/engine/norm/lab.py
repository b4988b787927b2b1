"""A norm at the sizes and values of production, and at those that strain its arithmetic."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from normlab.core.cases import SIXTEEN_BITS, Case, Recipe
from normlab.core.measurement import Measurement, Reason
from normlab.engine.kinds import OFFSET_LIMIT
from normlab.engine.lab import Lab

PROBE_SHAPE = (8, 64)
# Just past the sizes at which kernels change their block, their loop or their path.
WIDE = (8192 + 16, 16384 + 16, 65536 + 16)
# Real models' widths get tuned paths: one is a power of two, and one only a multiple of 1024.
MODEL_WIDTHS = (4096, 5120)
MANY_NARROW_ROWS = (2050, 2)
FAR_MEAN = 2000.0
# As a power of two: the most at which fp16 still holds dy times the weight, and every true gradient.
FP16_LOSS_SCALE = 11
GRID_LIMIT, HUGE_WIDTH = 2**16, 4096
STEP = 4096  # large row counts are multiples of this, so that a lost tail is not taken for a boundary
MOST_PAIRED_ROWS = 64  # more are slow on a CPU, and mostly there to test the sums of backward


def padded_rows(base: Case) -> list[Case]:
    return [base.but(shape=(base.rows, width), mean=1.0) for width in (37, 96)]


def constant_rows(base: Case) -> list[Case]:
    return [base.but(constant_row=True, mean=mean) for mean in (0.0, 3.0)]


def quiet_rows(base: Case) -> list[Case]:
    """There eps is as large as the variance. A second eps shows one that is fixed at the usual value."""
    return [base.but(scale=1e-3), base.but(scale=1e-3, eps=3 * base.eps)]


def _in_each_dtype(base: Case) -> Iterator[Case]:
    width = base.width
    ranks = [(width,), (3, 5, width), (2, 3, 2, width), (2, 1, 3, 2, width)]
    uneven = [(1, width), (7, width), (37, width), (3, 5003)]  # a grid or a mask may fall short of these
    shapes = [*ranks, *uneven, MANY_NARROW_ROWS, *((2, wide) for wide in MODEL_WIDTHS + WIDE)]
    yield from (base.but(shape=shape) for shape in shapes)
    for name in ("x", "dy") if base.backward else ("x",):
        yield from (
            base.but(shape=(3, 5, width), layout=f"{name} {layout}") for layout in ("permuted", "cropped")
        )
    yield base.but(shape=(base.rows, 1, width), layout="x odd-strided")
    yield base.but(scale=1e-3 if base.dtype == "fp16" else 1e-6, eps=1e-12)  # fp16 holds no larger gradient
    yield base.but(nan_row=True)


def _in_sixteen_bits(base: Case, is_first: bool) -> Iterator[Case]:
    # A sum that is rounded only once for each tile of rows needs thousands of rows to drift.
    yield from (base.but(mean=100.0), base.but(shape=(4097 if is_first and base.backward else 1025, 32)))
    if base.dtype == "fp16":  # squares overflow past 256, and a tiny eps is 0
        yield from (base.but(scale=300.0), base.but(constant_row=True, mean=3.0, eps=1e-12, no_grad=True))
    if base.dtype == "fp16" and base.backward:  # a row's sum overflows, or a product with x
        scaled = base.but(gradient_exponent=FP16_LOSS_SCALE)
        yield from (scaled.but(shape=(base.rows, MODEL_WIDTHS[-1])), scaled.but(scale=30.0))


class NormLab(Lab):
    least_size = {"width": 3}
    is_huge = False

    def sizes(self, case: Case) -> dict[str, int]:
        return {"rows": case.rows, "width": case.width}

    def size_words(self, name: str, size: int) -> str:
        return f"a {'row count' if name == 'rows' else name} of {size}"

    def variant(self, case: Case, sizes: dict[str, int] | None = None, **changes: Any) -> Case | None:
        rows, width = (self.sizes(case) | (sizes or {})).values()
        if case.input.file and (rows > case.rows or width > case.width):  # captured values can only be cut
            return None
        return case.but(shape=(*case.shape[:-1], width) if rows == case.rows else (rows, width), **changes)

    def arrays(self, case: Case) -> dict[str, np.ndarray]:
        return {name: array.values for name, array in self.session.tensors(case).items()}

    def settle(self) -> None:
        """fp32 shows the smallest departures. But a target may insist on its own dtype, or its own width."""
        first = [case for case in self.working if case.input == self.given.input]
        for case in [next((case for case in first if case.dtype == "fp32"), each) for each in first[-1:]]:
            # A file may give an eps of 0, with which a constant row has no answer.
            small = case.but(shape=PROBE_SHAPE, input=Recipe(), eps=case.eps or Case.eps, memory="poison")
            dtypes = (case.dtype,) if case.usage.autocast else ("fp32", case.dtype)
            bases = (
                small.but(shape=(PROBE_SHAPE[0], width), dtype=dtype)
                for width in (PROBE_SHAPE[1], case.width)
                for dtype in dtypes
            )
            # With two calls, so that what is wrong in the very first one only is on record.
            self.base = next(
                (each.but(repeat=False, autotune=False) for each in bases if self.one(each).ran), self.given
            )

    def ragged(self, base: Case) -> list[Case]:
        return [base.but(shape=(7, 96)), base.but(shape=(3, 1025))] if self.varies("sizes") else [base]

    def preceded(self, base: Case) -> list[Case]:
        """No other probe has a batch of 5, or a global cache might already hold the right entry for it."""
        return [base, base.but(shape=(5, 3, base.width))]

    def _hard_inputs(self) -> Iterator[Case]:
        base = self.base
        yield from (case for each in self.bases for case in _in_each_dtype(each))
        narrow = [base.but(dtype=dtype) for dtype in self.dtypes if dtype in SIXTEEN_BITS]
        yield from (case for each in narrow for case in _in_sixteen_bits(each, each == narrow[0]))
        yield from (*padded_rows(base), *constant_rows(base), *quiet_rows(base), base.but(zero_weight=True))
        yield from [base.but(mean=FAR_MEAN)] * (base.dtype == "fp32")
        shapes = [(base.rows, 1), (0, base.width), *[(1025, 32)] * base.backward]
        yield from (
            base.but(shape=shape)
            for shape in shapes + [(GRID_LIMIT + STEP, base.width)] * self.session.has_gpu
        )
        if self.is_huge:
            yield base.but(dtype=self.dtypes[0], shape=(OFFSET_LIMIT // HUGE_WIDTH + STEP, HUGE_WIDTH))

    def _is_asked_for(self, case: Case) -> bool:
        differs = {
            "sizes": case.shape != self.base.shape,
            "values": (case.but(layout=None).input, case.eps) != (self.base.input, self.base.eps),
            "layouts": case.input.layout is not None,
            "calls": case.usage != self.base.usage,
        }
        return all(self.varies(axis) for axis, does in differs.items() if does)

    def _asked_inputs(self) -> list[Case]:
        return [case for case in self._hard_inputs() if self._is_asked_for(case)]

    def likely_inputs(self) -> list[Case]:
        return sorted(self._asked_inputs(), key=lambda case: -case.elements)

    def try_inputs(self) -> None:
        self.probe(self._asked_inputs())

    def meets_a_hardware_limit(self, raised: Measurement) -> bool:
        case, is_stated = raised.case, raised.first.detail.startswith("ValueError")
        is_past = case.rows >= GRID_LIMIT and raised.first.reason == Reason.LIMIT and not is_stated
        return is_past and self.passes(case.but(shape=(GRID_LIMIT - STEP, case.width)))

    def to_pair(self, base: Case) -> Iterator[Case]:
        for case, measurement in self.probes.items():
            is_plain_call = (case.dtype, case.usage, case.repeat) == (base.dtype, base.usage, False)
            if measurement.is_right and is_plain_call and case.rows <= MOST_PAIRED_ROWS:
                yield case
