"""Builds, with no GPU, the very kernels that a call would launch on a named one."""

from typing import Any, NamedTuple

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from normlab.emulation import building
from triton_layernorm import launch, plans, tuning
from triton_layernorm.functional import forget_plans
from triton_layernorm.tuning import Hardware

MOST_THREADS = 1024


class Gpu(NamedTuple):
    target: GPUTarget
    hardware: Hardware


def _nvidia(capability, processors, shared_kilobytes):
    hardware = Hardware(processors, shared_kilobytes * 1024, nvidia=True, h100=capability == 90)
    return Gpu(GPUTarget("cuda", capability, 32), hardware)


GPUS = {
    "sm_80": _nvidia(80, 108, 163),
    "sm_86": _nvidia(86, 84, 99),
    "sm_90": _nvidia(90, 132, 227),
    "sm_100": _nvidia(100, 148, 227),
    "sm_120": _nvidia(120, 170, 99),
    "gfx942": Gpu(GPUTarget("hip", "gfx942", 64), Hardware(304, 64 * 1024, warp_size=64)),
}


class _Driver(NamedTuple):
    """All that Triton asks of a driver in order to build. It keeps its kernels by device."""

    gpu: str

    def get_current_target(self):
        return GPUS[self.gpu].target

    def get_current_device(self):
        return self.gpu

    def get_current_stream(self, device):
        return 0


class Launch(NamedTuple):
    gpu: str
    kernel: Any
    programs: int
    arguments: tuple
    options: dict

    @property
    def name(self):
        return self.kernel.fn.__name__.removeprefix("layer_norm_")

    @property
    def named(self):
        return dict(zip(self.kernel.arg_names, self.arguments, strict=True))

    @property
    def constants(self):
        return {each.name: self.arguments[each.num] for each in self.kernel.params if each.is_constexpr}

    def build(self):
        """Triton itself specialises the arguments, as it would for a launch."""
        if self.gpu == "gfx942" and triton.__version__.startswith("3.4."):
            pytest.skip("Triton 3.4 needs ROCm's linker to build for AMD")
        before = driver.active
        driver.set_active(_Driver(self.gpu))
        try:
            return building._run_on_a_gpu(
                self.kernel, *self.arguments, grid=None, warmup=True, **self.options
            )
        finally:
            driver.set_active(before)


def launches_of(work, gpu, is_small=False):
    """What `work`, which uses CPU tensors, would launch on that GPU. No kernel runs."""
    launches = []

    def record(kernel, *arguments, grid, warmup, **options):
        launches.extend([Launch(gpu, kernel, grid[0], arguments, options)] * bool(grid[0]))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", record)
        for module in (launch, plans):
            patch.setattr(module, "hardware_of", lambda device: GPUS[gpu].hardware)
        if not is_small:
            patch.setattr(tuning, "most_short_rows", lambda short: 0)
            patch.setattr(tuning, "is_small", lambda rows, width: False)
        forget_plans()
        try:
            work()
        finally:
            forget_plans()
    return launches


def threads(built):
    return built.metadata.num_warps * built.metadata.target.warp_size


def launches_of_training(norm, width, dtype, gpu, is_small=False, **options):
    """With the kernels for many rows, or else those for few. The options are those of `Norm.inputs`."""
    inputs = norm.inputs(3, width, dtype, "cpu", **options)
    return launches_of(lambda: norm.results(inputs), gpu, is_small)
