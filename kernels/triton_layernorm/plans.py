"""Which kernels to launch for a given width, dtypes and device. A plan serves any number of rows."""

from dataclasses import asdict, replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from triton_layernorm import cooperation, h100, tuning
from triton_layernorm.backward_kernels import layer_norm_backward, layer_norm_finish
from triton_layernorm.forward_kernels import layer_norm_forward
from triton_layernorm.launch import Launcher, hardware_of
from triton_layernorm.mailbox_kernels import EMPTY
from triton_layernorm.tuning import Tiling
from triton_layernorm.wide_backward_kernels import layer_norm_backward_sliced
from triton_layernorm.wide_forward_kernels import layer_norm_forward_wide, layer_norm_shift

TURN = 37  # see `layer_norm_backward`: a prime, so that a program soon serves every other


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
    constants = _constants(layout, tiling, **flags)
    # Programs may wait for each other only if all run at once. A cooperative launch does so or is refused.
    waits = flags.get("post") and flags.get("collect")
    options = {"launch_cooperative_grid": True} if waits else {}
    warps = hardware_of(layout.device).warps_for(tiling)
    return Launcher(kernel, layout.device, constants, num_warps=warps, **options)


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
    if hardware.h100 and element_bytes == 2:
        return h100.refined(tiling, layout.width, layout.centred, adds)
    return tiling


class ForwardPlan:
    """One launch, with a program for each tile."""

    def __init__(self, layout: Layout, has_gaps: bool, keeps_statistics: bool) -> None:
        self._tiling = tiling = forward_tiling(layout)
        launch = _launcher(layer_norm_forward_wide if tiling.run else layer_norm_forward, layout, tiling)
        shifts = tiling.run and tiling.align > 1 and (layout.weight or layout.bias)
        self.launch = ShiftedForward(launch, layout, tiling) if shifts else launch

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
    """A bounded number of groups that `walk` down the rows, then a launch to `finish` dw and db."""

    def __init__(
        self, layout: Layout, has_gaps: bool, needs_dx: bool, needs_dw: bool, needs_db: bool
    ) -> None:
        hardware = hardware_of(layout.device)
        self._tiling = tiling = backward_tiling(layout)
        if has_gaps and tiling.ahead:  # only a contiguous tensor is prefetched
            tiling = replace(tiling, ahead=0, stages=max(tiling.stages, 3))
        # With less to do in a step than when it was timed, programs would not stay in step.
        does_all = needs_dx and needs_dw and needs_db == layout.centred
        self._in_turns = tiling.in_turns and tiling.ahead > 0 and does_all
        resident = round(hardware.processors * tiling.programs_per_processor)
        self._most_groups = max(1, resident // (tiling.slices * tiling.align)) * tiling.align
        self.walk: Launcher | SlicedWalk
        if tiling.slices == 1:
            self.walk = _launcher(layer_norm_backward, layout, tiling, needs_dw=needs_dw, needs_db=needs_db)
        else:
            may_wait = hardware.nvidia and tiling.slices * tiling.align <= resident
            self.walk = SlicedWalk(layout, tiling, may_wait, needs_dx, needs_dw=needs_dw, needs_db=needs_db)
        finish = tuning.finish_tiling(layout.width, hardware)
        self.finish = _launcher(layer_norm_finish, layout, finish)
        self.finish_programs = -(-layout.width // finish.block)

    def groups(self, rows: int) -> int:
        return min(_tile_count(rows, self._tiling), self._most_groups)

    def turn(self, rows: int) -> int:
        """0 unless programs prefetch for each other, and there is something to prefetch."""
        is_long = _tile_count(rows, self._tiling) > self._tiling.ahead * self._most_groups
        return TURN % self._most_groups if self._in_turns and is_long else 0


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

    def __call__(
        self, groups: int, tensors: tuple[Tensor | None, ...], rows: int, _: int, *gaps: int | None
    ) -> None:
        programs = groups * self._slices
        if not self._needs_dx:
            self._collect(programs, (*tensors, None), rows, *gaps)
            return
        # Each group takes one step beyond the last row, and posts there too.
        words = (rows + groups) * self._slices
        tensors = (*tensors, torch.full((words,), EMPTY.value, dtype=torch.int64, device=self._device))
        if self._may_wait and cooperation.is_allowed():
            try:
                self._post_and_collect(programs, tensors, rows, *gaps)
                return
            except RuntimeError as error:
                if "cooperative launch" not in str(error):
                    raise
                self._may_wait = False  # this process has only part of the GPU
        self._post(programs, tensors, rows, *gaps)
        self._collect(programs, tensors, rows, *gaps)


# A Launcher serves one specialisation, so all that turns an argument into None is in these keys, used or not.
forward_plan = cache(ForwardPlan)
backward_plan = cache(BackwardPlan)
