"""Describes a model for the caller's side: which modules run, and which of them launch what."""

import inspect
from typing import Any

import torch

from normlab.core.privacy import public_path
from normlab.core.profile import ModuleCall, Outline
from normlab.hooks.launches import recording
from normlab.hooks.modules import tracking
from normlab.judging.tensors import dtype_name
from normlab.subjects.model.unit import Unit
from normlab.worker import memory


def _location(function: Any) -> str | None:
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    return f"{public_path(code.co_filename)}:{code.co_firstlineno}" if code else None


def outline(whole: Unit) -> Outline:
    launched: list[tuple[str, str]] = []
    with tracking(whole.modules) as tracker, memory.holding("poison", whole.device):
        with recording(lambda kernel: launched.append((kernel, tracker.current))) as launches:
            whole.step(between_passes=launches.begin_backward)
        drew = torch.cuda.get_rng_state() if whole.device == "cuda" else torch.get_rng_state()
    torch.manual_seed(whole.seed)
    fresh = torch.cuda.get_rng_state() if whole.device == "cuda" else torch.get_rng_state()
    modules = {"": ModuleCall("", "", None, _location(whole.function))}
    for path, caller in tracker.callers.items():
        module = whole.modules[path]
        modules[path] = ModuleCall(path, type(module).__name__, caller, _location(module))
    inputs = whole.named_arguments(whole.arguments)
    largest = max(inputs.values(), key=lambda tensor: tensor.numel(), default=None)
    return Outline(
        modules=modules,
        launches=tuple(launched),
        shape=tuple(largest.shape) if largest is not None and largest.ndim else (1,),
        dtype=dtype_name(whole.coarsest_dtype) or "other",
        device=whole.device,
        parameters=sum(tensor.numel() for tensor in whole.parameters.values()),
        call=f"{type(whole.function).__name__ if '' in whole.modules else 'the model'}"
        f"({', '.join(name.removeprefix('input.') for name in inputs)})",
        is_random=not torch.equal(drew, fresh),
    )
