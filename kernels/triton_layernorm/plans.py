"""Which kernels to launch for a given width, dtypes and device. Worked out once, for any number of rows."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from triton_layernorm import tuning
from triton_layernorm.backward_kernels import layer_norm_backward, layer_norm_finish
from triton_layernorm.forward_kernels import layer_norm_forward, layer_norm_forward_sliced
from triton_layernorm.launch import Launcher, hardware_of
from triton_layernorm.mailbox_kernels import EMPTY, RECORD_WORDS
from triton_layernorm.tuning import Hardware, Tiling


def _launcher(kernel: Any, device: torch.device, width: int, tiling: Tiling, **phase: bool) -> Launcher:
    constants = {
        "WIDTH": width,
        "ROWS": tiling.rows,
        "BLOCK": tiling.block,
        "CHUNKS": tiling.chunks,
        "SLICES": tiling.slices,
        "SLOTS": next_power_of_2(tiling.slices),
        "STAGES": tiling.stages,
        "POST": phase.get("post", False),
        "COLLECT": phase.get("collect", True),
    }
    options: dict[str, Any] = {"num_warps": tiling.warps}
    if tiling.registers is not None:
        options["maxnreg"] = tiling.registers
    if constants["POST"] and constants["COLLECT"]:
        options["launch_cooperative_grid"] = True
    return Launcher(kernel, device, constants, **options)


class TilePerProgram:
    """As many programs as there are tiles."""

    def __init__(self, kernel: Any, device: torch.device, width: int, tiling: Tiling) -> None:
        self._tile_rows = tiling.rows
        self._launch = _launcher(kernel, device, width, tiling)

    def __call__(self, tensors: tuple[Tensor | None, ...], rows: int, eps: float) -> None:
        self._launch(-(-rows // self._tile_rows), tensors, rows, eps)


class RowWalk:
    """A bounded number of groups that walk down the rows, with a program for each slice of the width."""

    def __init__(
        self, kernel: Any, device: torch.device, width: int, tiling: Tiling, needs_row_sums: bool = True
    ) -> None:
        hardware = hardware_of(device)
        resident = hardware.processors * tiling.programs_per_processor
        self._device = device
        self._tiling = tiling
        self._most_groups = max(1, resident // tiling.slices)
        self._uses_mailbox = needs_row_sums and tiling.slices > 1
        self._can_wait = hardware.nvidia and tiling.slices <= resident
        self._post = _launcher(kernel, device, width, tiling, post=True, collect=False)
        self._collect = _launcher(kernel, device, width, tiling, post=False, collect=True)
        self._post_and_collect = _launcher(kernel, device, width, tiling, post=True, collect=True)

    def groups(self, rows: int) -> int:
        return min(-(-rows // self._tiling.rows), self._most_groups)

    def __call__(self, tensors: tuple[Tensor | None, ...], rows: int, *scalars: float) -> None:
        programs = self.groups(rows) * self._tiling.slices
        if not self._uses_mailbox:
            self._collect(programs, (*tensors, None), rows, *scalars)
            return
        words = rows * self._tiling.slices * RECORD_WORDS.value
        tensors = (*tensors, torch.full((words,), EMPTY.value, dtype=torch.int32, device=self._device))
        if self._can_wait:
            # Waiting is safe only if all programs run at once. A cooperative launch does so or is refused.
            try:
                self._post_and_collect(programs, tensors, rows, *scalars)
                return
            except RuntimeError as error:
                if "cooperative launch" not in str(error):
                    raise
                self._can_wait = False
        self._post(programs, tensors, rows, *scalars)
        self._collect(programs, tensors, rows, *scalars)


@dataclass(frozen=True)
class BackwardPlan:
    walk: RowWalk
    finish: Launcher
    finish_programs: int


# The arguments below are the cache keys. They name the dtype of every tensor that a kernel takes, with None
# for an absent one, because a `Launcher` serves one specialisation only.


@cache
def forward_plan(
    device: torch.device,
    width: int,
    x: torch.dtype,
    weight: torch.dtype | None,
    bias: torch.dtype | None,
    y: torch.dtype,
    keep_statistics: bool,
) -> TilePerProgram | RowWalk:
    tiling = tuning.forward_tiling(width, x.itemsize, hardware_of(device))
    if tiling.slices == 1:
        return TilePerProgram(layer_norm_forward, device, width, tiling)
    return RowWalk(layer_norm_forward_sliced, device, width, tiling)


@cache
def backward_plan(
    device: torch.device,
    width: int,
    dy: torch.dtype,
    x: torch.dtype,
    weight: torch.dtype | None,
    needs_dx: bool,
    dw: torch.dtype | None,
    db: torch.dtype | None,
) -> BackwardPlan:
    hardware: Hardware = hardware_of(device)
    tiling = tuning.backward_tiling(width, max(x.itemsize, dy.itemsize), hardware)
    finish = tuning.finish_tiling(width, hardware)
    return BackwardPlan(
        walk=RowWalk(layer_norm_backward, device, width, tiling, needs_row_sums=needs_dx),
        finish=_launcher(layer_norm_finish, device, width, finish),
        finish_programs=-(-width // finish.block),
    )
