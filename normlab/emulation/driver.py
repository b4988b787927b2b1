"""Real Triton kernels on CPU tensors, eager and compiled.

TRITON_INTERPRET=1 would turn kernels into objects that Dynamo does not recognise. Here they stay real
JITFunctions, which torch traces and analyses as usual, and only the launch is interpreted.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils._triton
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from normlab.emulation import building, checking, cuda_stand_ins, host_tensors, interpreter
from normlab.hooks import autotuning, launching


class _StandInDriver:
    """Gives torch's analysis a GPU to build Triton IR for. Without one it fails on every kernel."""

    utils = SimpleNamespace(get_device_properties=cuda_stand_ins.properties_for_triton)

    def get_current_target(self) -> GPUTarget:
        return building.TARGET

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_benchmarker(self) -> Callable[..., list[float]]:
        return autotuning.launch_once


def _run_eagerly(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> building.BuiltKernel:
    built = building.build_eager(kernel, args, kwargs)
    if not warmup:
        arguments = launching.bind(kernel, args, kwargs)
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor) and value.numel() and host_tensors.is_on_host(value):
                raise ValueError(
                    f"Triton cannot reach {name}: it was made with no device=, so it is on the host"
                )
        checking.launch_on_cpu(kernel, grid, arguments, interpreter.declared_types(kernel))
    return built


class InterpretedLauncher:
    """Stands where Inductor's launcher would, in the program that Inductor generated."""

    def __init__(self, fn: Any, *, configs: list[dict], triton_meta: dict, inductor_meta: dict, **_: Any):
        self.fn = fn
        self.config = configs[0] if configs else {}
        self.triton_meta = triton_meta
        self.inductor_meta = inductor_meta

    def run(self, *args: Any, stream: Any = None) -> None:
        extra_names = self.inductor_meta.get("extra_launcher_args", [])
        count = len(args) - len(extra_names)
        names = self.fn.arg_names
        if count < len(names):  # torch 2.8 passes constexprs in the call; later releases do not
            names = [parameter.name for parameter in self.fn.params if not parameter.is_constexpr]
        given = dict(zip(names, args[:count], strict=True)) | self.triton_meta["constants"] | self.config
        grid = self._grid(dict(zip(extra_names, args[count:], strict=True)))
        arguments, signature = launching.bind(self.fn, (), given), self.triton_meta["signature"]
        constants = {
            name: value
            for name, value in arguments.items()
            if name in self.triton_meta["constants"] or signature.get(name, "constexpr") == "constexpr"
        }
        building.build_declared(self.fn, signature, constants)
        checking.launch_on_cpu(self.fn, grid, arguments, signature)

    def _grid(self, extra: dict[str, int]) -> list[int]:
        expressions = self.inductor_meta.get("fixed_grid") or next(
            grid["python"]
            for grid in self.inductor_meta["precomputed_grids"]
            if grid["config"] == self.config
        )
        return [eval(str(expression), {}, extra) for expression in expressions]


@functools.cache
def enable() -> None:
    """Call before anything is compiled. It lasts as long as the process."""
    torch.utils._triton.has_triton = lambda **_: True  # type: ignore[assignment]
    triton.runtime.driver.set_active(_StandInDriver())
    autotuning.limit_to_one_trial()
    cuda_stand_ins.install()
    launching.compiled_launchers.append(InterpretedLauncher)
    JITFunction.run = torch.compiler.disable(_run_eagerly)  # after a graph break, Dynamo would trace it

    from torch._dynamo.device_interface import CpuInterface
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime import triton_helpers, triton_heuristics

    def load_kernel(_: Any, kernel_name: str, source_code: str, device_str: str = "cpu") -> Any:
        return getattr(PyCodeCache.load(source_code), kernel_name)

    def user_autotune(**options: Any) -> Callable[[Any], InterpretedLauncher]:
        return functools.partial(InterpretedLauncher, **options)

    AsyncCompile.triton = load_kernel  # type: ignore[assignment]
    triton_heuristics.user_autotune = user_autotune  # type: ignore[assignment]
    triton_helpers.set_driver_to_gpu = triton_helpers.set_driver_to_cpu = lambda: None
    # Newer releases check launch options, such as num_warps, against a Triton backend for the CPU.
    CpuInterface.raise_if_triton_unavailable = staticmethod(lambda device=None: None)  # type: ignore[method-assign]
    vars(triton_helpers)["try_filter_backend_options_for_target"] = lambda *_, **__: {}
