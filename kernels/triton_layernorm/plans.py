"""Which kernels to launch for a given width, dtypes and device. A plan serves any number of rows."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from triton_layernorm import tuning
from triton_layernorm.backward_kernels import layer_norm_backward, layer_norm_finish
from triton_layernorm.forward_kernels import layer_norm_forward
from triton_layernorm.launch import Launcher, hardware_of
from triton_layernorm.mailbox_kernels import EMPTY
from triton_layernorm.short_backward_kernels import layer_norm_backward_short
from triton_layernorm.tuning import Tiling
from triton_layernorm.wide_backward_kernels import layer_norm_backward_sliced
from triton_layernorm.wide_forward_kernels import layer_norm_forward_wide, layer_norm_shift

# A row's programs wait for each other, so all of them must fit on the GPU, even beside other kernels.
MOST_WAITING = 0.25  # of the processors


class Layout(NamedTuple):
    """All that the kernels are specialised on. An absent tensor has None for its dtype."""

    device: torch.device
    width: int
    x: torch.dtype
    weight: torch.dtype | None
    bias: torch.dtype | None
    y: torch.dtype
    residual: torch.dtype | None = None
    sum: torch.dtype | None = None
    centred: bool = True  # LayerNorm, or else RMSNorm
    offset: float = 0.0  # added to the weight


def _constants(layout: Layout, tiling: Tiling, **flags: bool) -> dict[str, float]:
    """A value for every constexpr argument that any of the kernels has."""
    norm = {"width": layout.width, "centred": layout.centred, "offset": layout.offset}
    values = norm | asdict(tiling) | flags | {"slots": next_power_of_2(tiling.slices)}
    return {name.upper(): value for name, value in values.items()}


def _launcher(kernel: Any, layout: Layout, tiling: Tiling, **flags: bool) -> Launcher:
    hardware = hardware_of(layout.device)
    is_chained = hardware.h100 and "CHAINED" in kernel.arg_names
    constants = _constants(layout, tiling, chained=is_chained, **flags)
    options = {"launch_pdl": True} if is_chained else {}
    return Launcher(kernel, layout.device, constants, num_warps=hardware.warps_for(tiling), **options)


def _tile_count(rows: int, tiling: Tiling) -> int:
    return -(-rows // (tiling.rows * tiling.align)) * tiling.align


def _widest(*dtypes: torch.dtype | None) -> int:
    return max(dtype.itemsize for dtype in dtypes if dtype is not None)


def forward_tiling(layout: Layout) -> Tiling:
    normalised = _widest(layout.x, layout.sum)
    widest = _widest(layout.x, layout.sum, layout.weight, layout.bias, layout.y)
    return tuning.forward_tiling(
        layout.width, normalised, widest, hardware_of(layout.device), adds=layout.sum is not None
    )


def backward_tiling(layout: Layout) -> Tiling:
    hardware, adds = hardware_of(layout.device), layout.sum is not None
    element_bytes = _widest(layout.y, layout.sum)
    tiling = tuning.backward_tiling(layout.width, element_bytes, hardware, tensors=3 if adds else 2)
    prefetches = hardware.h100 and element_bytes == 2 and (tiling.slices > 1 or not adds)
    return tuning.with_prefetch(tiling, layout.width, layout.centred) if prefetches else tiling


def short_tiling(layout: Layout) -> Tiling:
    element_bytes = _widest(layout.y, layout.sum)
    return tuning.short_tiling(
        backward_tiling(layout), layout.width, element_bytes, hardware_of(layout.device)
    )


def finish_tiling(layout: Layout) -> Tiling:
    return tuning.finish_tiling(layout.width, hardware_of(layout.device))


class ForwardPlan:
    """One launch, with a program for each tile.

    Each of a plan's `unbuilt` launches is first made with no programs, so that no row count compiles later.
    """

    def __init__(self, layout: Layout, has_gaps: bool, keeps_statistics: bool) -> None:
        self._tiling = tiling = forward_tiling(layout)
        self._width = layout.width
        launch = _launcher(layer_norm_forward_wide if tiling.run else layer_norm_forward, layout, tiling)
        shifts = tiling.run and tiling.align > 1 and (layout.weight or layout.bias)
        self._large = self._small = ShiftedForward(launch, layout, tiling) if shifts else launch
        self.unbuilt: list[Launcher] = []
        if not tiling.run and (layout.weight or layout.bias):
            self._small = _launcher(layer_norm_forward, layout, replace(tiling, early=True))
            self.unbuilt = [launch, self._small] * hardware_of(layout.device).nvidia

    def launch(self, rows: int) -> Callable[..., None]:
        return self._small if tuning.is_small(rows, self._width) else self._large

    def programs(self, rows: int) -> int:
        return rows if self._tiling.run else _tile_count(rows, self._tiling)


class ShiftedForward:
    """Launches the forward kernel for wide, ragged rows, and gives it its copies of the weight and bias."""

    def __init__(self, launch: Launcher, layout: Layout, tiling: Tiling) -> None:
        self._launch, self._shift = launch, _launcher(layer_norm_shift, layout, tiling)
        self._blocks, self._block = tiling.align * tiling.chunks, tiling.block

    def __call__(self, programs: int, tensors: tuple[Tensor | None, ...], *scalars: float | None) -> None:
        x, residual, weight, bias, *results = tensors
        copies = [
            None if each is None else each.new_empty(self._blocks * self._block) for each in (weight, bias)
        ]
        self._shift(self._blocks, (weight, bias, *copies))
        self._launch(programs, (x, residual, *copies, *results), *scalars)


class BackwardPlan:
    """A bounded number of groups that `walk` down the rows, then a launch to `finish` dw and db.

    Few rows take one `short` launch instead.
    """

    def __init__(
        self, layout: Layout, has_gaps: bool, needs_dx: bool, needs_dw: bool, needs_db: bool
    ) -> None:
        hardware, self._needs_dx = hardware_of(layout.device), needs_dx
        self._tiling = tiling = backward_tiling(layout)
        if has_gaps and tiling.ahead:  # only a contiguous tensor is prefetched
            tiling = replace(tiling, ahead=0, stages=max(tiling.stages, 3))
        self._hardware, self._width = hardware, layout.width
        self.walk: Launcher | SlicedWalk
        if tiling.slices == 1:
            self.walk = _launcher(layer_norm_backward, layout, tiling, needs_dw=needs_dw, needs_db=needs_db)
        else:
            may_wait = hardware.nvidia and tiling.slices <= MOST_WAITING * hardware.processors
            self.walk = SlicedWalk(layout, tiling, may_wait, needs_dx, needs_dw=needs_dw, needs_db=needs_db)
        finish, self._short = finish_tiling(layout), short_tiling(layout)
        self.finish = _launcher(layer_norm_finish, layout, finish)
        self.finish_programs = -(-layout.width // finish.block) * (needs_dw + needs_db)
        self.short = _launcher(layer_norm_backward_short, layout, self._short)
        self._strips = -(-layout.width // self._short.narrow) * (needs_dw or needs_db)
        self.is_unbuilt = hardware.nvidia and tuning.most_short_rows(self._short) > 0

    def groups(self, rows: int) -> int:
        """0 for few rows."""
        if rows <= tuning.most_short_rows(self._short):
            return 0
        return min(
            _tile_count(rows, self._tiling),
            tuning.most_groups(self._tiling, rows * self._width, self._hardware),
        )

    def short_programs(self, rows: int) -> int:
        return self._strips + _tile_count(rows, self._short) * self._short.slices * self._needs_dx

    def build(
        self, tensors: tuple[Any, ...], dw: Tensor | None, db: Tensor | None, *gaps: int | None
    ) -> None:
        """With no programs, so that no row count compiles later."""
        shares = tensors[4] if self.finish_programs else None  # any fp32 tensor will do
        self.short(0, (*tensors, dw, db), 0, *gaps)
        self.walk(0, (*tensors, shares), 0, *gaps)
        if shares is not None:
            self.finish(0, (shares, dw, db), 0)
        self.is_unbuilt = False


class SlicedWalk:
    """Launches the backward kernel for rows that several programs share, and gives it its mailbox."""

    def __init__(self, layout: Layout, tiling: Tiling, may_wait: bool, needs_dx: bool, **needs: bool) -> None:
        kernel = layer_norm_backward_sliced
        self._device, self._slices = layout.device, tiling.slices
        self._may_wait, self._needs_dx = may_wait, needs_dx
        self._post_and_collect = _launcher(kernel, layout, tiling, post=True, collect=True, **needs)
        self._post = _launcher(
            kernel, layout, tiling, post=True, collect=False, **dict.fromkeys(needs, False)
        )
        self._collect = _launcher(kernel, layout, tiling, post=False, collect=needs_dx, **needs)

    def __call__(self, groups: int, tensors: tuple[Tensor | None, ...], rows: int, *gaps: int | None) -> None:
        programs = groups * self._slices
        if not self._needs_dx:
            self._collect(programs, (*tensors, None), rows, *gaps)
            return
        # Each group takes one step beyond the last row, and posts there too.
        words = 1 + (rows + groups) * self._slices
        tensors = (*tensors, torch.full((words,), EMPTY.value, dtype=torch.int64, device=self._device))
        for launch in [self._post_and_collect] if self._may_wait else [self._post, self._collect]:
            launch(programs, tensors, rows, *gaps)


# A Launcher serves one specialisation, so all that turns an argument into None is in these keys, used or not.
forward_plan = cache(ForwardPlan)
backward_plan = cache(BackwardPlan)
