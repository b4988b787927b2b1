"""Getting a kernel onto a device, at little cost to the host."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor
from triton import knobs
from triton.runtime import driver

from triton_layernorm.tuning import INTERPRETER, WARP, Hardware

# The argument list of Triton's C launcher is private and changes between releases.
_KNOWS_C_LAUNCHER = triton.__version__.startswith("3.6.")

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]  # shape, strides and dtype
Relaunch = Callable[[int, list[Any]], None]  # programs, and the arguments that are not constants


def hardware_of(device: torch.device) -> Hardware:
    """What the tuning rules need to know of a device. Raises if Triton cannot run there."""
    if knobs.runtime.interpret:
        return INTERPRETER
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        shared_bytes = getattr(properties, "shared_memory_per_block_optin", 64 * 1024)
        nvidia = torch.version.hip is None
        warp_size = WARP if nvidia else properties.warp_size
        processors = properties.multi_processor_count
        h100 = nvidia and (properties.major, processors) == (9, 132)
        return Hardware(processors, shared_bytes, nvidia, warp_size=warp_size, h100=h100)
    if _triton_device_type() == device.type:
        return INTERPRETER
    raise RuntimeError(
        f"triton_layernorm cannot run on a {device.type} tensor: move it to a CUDA device, "
        "or set TRITON_INTERPRET=1 before importing triton to use Triton's interpreter"
    )


def _triton_device_type() -> str | None:
    try:
        return driver.active.get_active_torch_device().type
    except RuntimeError:  # Triton found no driver
        return None


def _relauncher(compiled: Any, gpu: int, constants: tuple[float, ...]) -> Relaunch:
    """A function that launches a compiled kernel on the current stream."""
    if not _KNOWS_C_LAUNCHER or compiled.run.global_scratch_size or compiled.run.profile_scratch_size:
        return lambda programs, arguments: compiled[(programs, 1, 1)](*arguments, *constants)

    launch, current_stream = compiled.run.launch, driver.active.get_current_stream
    no_scratch, no_hooks = (None, None), (None, None, None)
    flags = (compiled.run.launch_cooperative_grid, compiled.run.launch_pdl)
    fixed = (compiled.function, *flags, *no_scratch, compiled.packed_metadata, *no_hooks)
    return lambda programs, arguments: launch(
        programs, 1, 1, current_stream(gpu), *fixed, *arguments, *constants
    )


def allocator_lookup(device: torch.device) -> Callable[[], Allocator]:
    """Finds `torch.empty_strided` for a device, which must be the current one when that is called.

    It is looked up for each pass, since a memory checker may have replaced it.
    """
    guards: Any = torch._C._dynamo.guards
    if device.type == "cuda" and hasattr(guards, "_empty_strided_cuda"):
        # Inductor's programs allocate this way, in half the time. Training makes six allocations a call.
        return partial(getattr, guards, "_empty_strided_cuda")
    return lambda: (
        lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)
    )


class Launcher:
    """One specialisation of a kernel, on one device, which must be the current one when it is called.

    `kernel[grid](...)` works out the specialisation on every call, which takes longer than a small LayerNorm
    does. After the first call this goes straight to the compiled kernel, so the caller must keep what Triton
    specialises on the same: each argument's type, which of them are None, and 16-byte alignment.

    That shortcut is for NVIDIA only. On AMD, Triton also specialises on whether each tensor's storage is
    under 2 GiB, and a kernel that was built for a small one would truncate the offsets into a large one.
    """

    def __init__(
        self, kernel: Any, device: torch.device, constants: dict[str, float], **options: Any
    ) -> None:
        self._kernel = kernel
        self._gpu = device.index if hardware_of(device).nvidia else None
        self._constants = tuple(constants[name] for name in kernel.arg_names if name in constants)
        # Left to itself the compiler fuses different multiplies in different specialisations, and y would
        # depend on whether gradients are wanted. The kernels call `tl.fma` where they mean it.
        self._options = {"enable_fp_fusion": False, **options}
        self._relaunch: Relaunch | None = None

    def __call__(self, programs: int, tensors: tuple[Tensor | None, ...], *scalars: float | None) -> None:
        # Profilers watch launches through this hook: a function in Triton 3.4, and a chain of them later.
        hook = knobs.runtime.launch_enter_hook
        if self._relaunch is None or getattr(hook, "calls", hook):
            compiled = self._kernel[(programs,)](*tensors, *scalars, *self._constants, **self._options)
            if self._gpu is not None and compiled is not None:
                self._relaunch = _relauncher(compiled, self._gpu, self._constants)
        else:
            # Given a tensor in place of its address, the launcher would ask the CUDA driver about it.
            arguments: list[Any] = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
            arguments += scalars
            self._relaunch(programs, arguments)
