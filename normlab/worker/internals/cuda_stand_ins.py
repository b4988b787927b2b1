"""Lets the CUDA calls that launch code usually makes work on a machine with no GPU."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable, TensorVariable

# An H100, but for its processor count: a grid sized by that is interpreted one program at a time.
_PROPERTIES = SimpleNamespace(
    name="normlab's stand-in for a GPU",
    major=9,
    minor=0,
    multi_processor_count=8,
    total_memory=80 * 2**30,
    warp_size=32,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_multiprocessor=233472,
    L2_cache_size=50 * 2**20,
)
_TOLD_THE_TRUTH = ("torch", "triton", "normlab", "triton_layernorm")


def _properties(device: Any = None) -> SimpleNamespace:
    return _PROPERTIES


def _is_target(namespace: dict[str, Any]) -> bool:
    return namespace.get("__name__", "").partition(".")[0] not in _TOLD_THE_TRUTH


def _claim_cuda_to_targets() -> None:
    """Launch code asserts `x.is_cuda`, or else falls back on torch, which would leave its kernel untested."""
    traced = TensorVariable.method_attr_is_cuda

    def when_run(tensor: torch.Tensor) -> bool:
        return _is_target(sys._getframe(1).f_globals) or torch._C.TensorBase.is_cuda.__get__(tensor)  # type: ignore[attr-defined]

    def when_traced(variable: TensorVariable, tracer: Any) -> Any:
        return ConstantVariable.create(True) if _is_target(tracer.f_globals) else traced(variable, tracer)

    torch.Tensor.is_cuda = property(when_run)  # type: ignore[assignment]
    TensorVariable.method_attr_is_cuda = when_traced  # type: ignore[assignment]


def install() -> None:
    _claim_cuda_to_targets()
    cuda: Any = torch.cuda
    cuda.get_device_properties = _properties
    cuda.device = nullcontext
