"""Finds the loads and stores that leave a tensor's storage, in eager launches of Triton kernels.

On the CPU a launch is interpreted anyway. On a GPU it is first interpreted on copies of its storages.
"""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import triton
from triton.runtime.jit import JITFunction

from normlab.core.errors import CannotEmulate
from normlab.core.strays import Stray
from normlab.worker.internals import autotuning, interpreter
from normlab.worker.internals.addresses import Memory
from normlab.worker.internals.patching import replaced
from normlab.worker.internals.rewriting import OutOfTime

_SECONDS_FOR_A_KERNEL = 3.0
_MOST_BYTES_COPIED = 2**30
_LONGEST_LATER_AXIS = 65535  # CUDA's limit


@dataclass
class Bounds:
    strays: list[Stray] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    def add(self, stray: Stray) -> None:
        if stray not in self.strays:
            self.strays.append(stray)

    def leave_out(self, kernel: str, reason: str) -> None:
        sentence = f"The bounds of {kernel} were not fully checked. {reason}"
        if sentence not in self.unchecked:
            self.unchecked.append(sentence)


_open_checks: list[Bounds] = []


def launch_on_cpu(kernel: Any, grid: Any, arguments: Mapping[str, Any], signature: Mapping[str, str]) -> None:
    """An emulated launch. Within `checking`, its strays are recorded and masked off."""
    name, bounds = kernel.fn.__name__, _open_checks[-1] if _open_checks else None
    memory = Memory(name, bounds.add if bounds else None)
    sizes = interpreter.grid_sizes(grid, arguments)
    if min(sizes) > 0 and max(sizes[1:]) > _LONGEST_LATER_AXIS:
        raise RuntimeError(
            f"invalid argument: only a grid's first axis may exceed {_LONGEST_LATER_AXIS}: {sizes}"
        )
    interpreter.run(kernel, arguments, signature, sizes, itertools.product(*map(range, sizes)), memory)
    if bounds and memory.has_unknown_pointers:
        bounds.leave_out(name, "It follows pointers that it makes from integers.")


def _from_both_ends(sizes: list[int]) -> Iterator[interpreter.Program]:
    """A GPU promises no order, so any is valid. Strays are likeliest in the first and last programs."""
    count = math.prod(sizes)
    for turn in range(count):
        index = count - 1 - turn // 2 if turn % 2 else turn // 2
        yield tuple(map(int, np.unravel_index(index, sizes)))


def _storage_bytes(value: Any) -> int:
    if isinstance(value, tuple):
        return sum(map(_storage_bytes, value))
    tensor = interpreter.tensor_behind(value)
    return 0 if tensor is None else tensor.untyped_storage().nbytes()


def _rehearse(kernel: Any, grid: Any, arguments: dict[str, Any], bounds: Bounds, seconds: float) -> Memory:
    name = kernel.fn.__name__
    memory = Memory(name, bounds.add, on_copies=True)
    if _storage_bytes(tuple(arguments.values())) > _MOST_BYTES_COPIED:
        bounds.leave_out(name, "Its tensors are too large to copy to the CPU.")
        return memory
    sizes = interpreter.grid_sizes(grid, arguments)
    signature = interpreter.declared_types(kernel)
    deadline = time.monotonic() + seconds
    try:
        interpreter.run(kernel, arguments, signature, sizes, _from_both_ends(sizes), memory, deadline)
    except OutOfTime:
        bounds.leave_out(name, "Interpreting it took too long, so only some of its programs were run.")
    except CannotEmulate as error:
        bounds.leave_out(name, str(error))
    return memory


@contextmanager
def rehearsing(bounds: Bounds, seconds: float = _SECONDS_FOR_A_KERNEL) -> Iterator[None]:
    """Interprets each launch on copies first. One that strays could end the process, so it is not run."""
    run = JITFunction.run
    seconds_left: dict[int, float] = defaultdict(lambda: seconds)
    is_rehearsed = False

    def rehearse_and_run(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        nonlocal is_rehearsed
        built = run(kernel, *args, grid=grid, warmup=True, **kwargs)
        if warmup:
            return built
        built._init_handles()  # raises OutOfResources, as the launch would
        started = time.monotonic()
        arguments = interpreter.bind(kernel, args, kwargs)
        memory = _rehearse(kernel, grid, arguments, bounds, seconds_left[id(kernel)])
        seconds_left[id(kernel)] -= time.monotonic() - started
        if memory.has_strayed:
            memory.copy_back()
            return built
        is_rehearsed = True
        try:
            return run(kernel, *args, grid=grid, warmup=False, **kwargs)
        finally:
            is_rehearsed = False

    def notice_launch(metadata: Any) -> None:
        if not is_rehearsed:
            bounds.leave_out(metadata.get()["name"], "It is launched from a binary that was built earlier.")

    with ExitStack() as stack:
        stack.enter_context(replaced(JITFunction, "run", torch.compiler.disable(rehearse_and_run)))
        hooks = triton.knobs.runtime.launch_enter_hook
        if hasattr(hooks, "add"):
            hooks.add(notice_launch)
            stack.callback(hooks.remove, notice_launch)
        else:  # Triton 3.4 has room for one hook
            stack.enter_context(replaced(triton.knobs.runtime, "launch_enter_hook", notice_launch))
        yield


@contextmanager
def checking(
    config: int = 0,
) -> Iterator[Bounds]:
    """Records each stray access once, and masks it off so that the call goes on. Nothing is autotuned."""
    bounds = Bounds()
    with ExitStack() as stack:
        stack.enter_context(autotuning.one_config(config))
        if torch.cuda.is_available():
            stack.enter_context(rehearsing(bounds))
        _open_checks.append(bounds)
        stack.callback(_open_checks.pop)
        yield bounds
