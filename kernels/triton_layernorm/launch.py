"""Getting a kernel onto a device, at little cost to the host."""

from typing import Any

import torch
import triton
from torch import Tensor
from triton import knobs
from triton.runtime import driver

from triton_layernorm.tuning import INTERPRETER, Hardware

# `CompiledKernel.run` is private. These releases are known to take the arguments that `Launcher` passes.
DIRECT_LAUNCH_RELEASES = ("3.6",)
_CAN_LAUNCH_DIRECTLY = ".".join(triton.__version__.split(".")[:2]) in DIRECT_LAUNCH_RELEASES


def hardware_of(device: torch.device) -> Hardware:
    """What the tuning rules need to know of a device. Raises if Triton cannot run there."""
    if knobs.runtime.interpret:
        return INTERPRETER
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        shared_bytes = getattr(properties, "shared_memory_per_block_optin", 64 * 1024)
        return Hardware(properties.multi_processor_count, shared_bytes, nvidia=torch.version.hip is None)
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


def _is_observed() -> bool:
    """Whether a profiler has set a launch hook: a function in Triton 3.4, a chain of them later."""
    hook = knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


class Launcher:
    """One specialisation of a kernel, on one device.

    `kernel[grid](...)` works out the specialisation on every call, which takes longer than a small LayerNorm
    does. After the first call this goes straight to the compiled kernel, so the caller must keep what Triton
    specialises on the same: each tensor's dtype, which of them are None, and 16-byte alignment.
    """

    def __init__(self, kernel: Any, device: torch.device, constants: dict[str, int], **options: Any) -> None:
        self._kernel = kernel
        self._gpu = device.index if device.type == "cuda" else None
        self._constants = tuple(constants[name] for name in kernel.arg_names if name in constants)
        # Left to itself the compiler fuses different multiplies in different specialisations, and y would
        # depend on whether gradients are wanted. The kernels call `tl.fma` where they mean it.
        self._options = {"enable_fp_fusion": False, **options}
        self._compiled: Any = None

    def __call__(self, programs: int, tensors: tuple[Tensor | None, ...], *scalars: float) -> None:
        gpu, compiled = self._gpu, self._compiled
        if gpu is not None and gpu != torch.cuda.current_device():
            with torch.cuda.device(gpu):
                self(programs, tensors, *scalars)
        elif compiled is None or _is_observed():
            compiled = self._kernel[(programs,)](*tensors, *scalars, *self._constants, **self._options)
            if gpu is not None and _CAN_LAUNCH_DIRECTLY and torch.version.hip is None:
                self._compiled = compiled
        else:
            stream = driver.active.get_current_stream(gpu)
            # Given a tensor in place of an address, the launcher would ask the CUDA driver about it.
            addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
            compiled.run(
                programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None,
                *addresses, *scalars, *self._constants,
            )  # fmt: skip
