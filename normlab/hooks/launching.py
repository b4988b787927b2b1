"""The one hook on Triton's launches."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.runtime.jit import JITFunction

# The classes whose `run` launches a kernel for a program that Inductor generated.
compiled_launchers: list[Any] = [CachingAutotuner]


def bind(kernel: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The kernel's arguments by name, without launch options such as num_warps."""
    own = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
    bound = inspect.signature(kernel.fn).bind(*args, **own)
    bound.apply_defaults()
    return dict(bound.arguments)


@dataclass(frozen=True)
class Launch:
    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grid: Any
    warmup: bool  # it is only built

    @property
    def name(self) -> str:
        return self.kernel.fn.__name__

    @property
    def arguments(self) -> dict[str, Any]:
        return bind(self.kernel, self.args, self.kwargs)

    @property
    def constants(self) -> list[int]:
        given = dict(zip(self.kernel.arg_names, self.args, strict=False)) | self.kwargs
        values = (given.get(each.name, each.default) for each in self.kernel.params if each.is_constexpr)
        return [each for each in values if type(each) is int]


Proceed = Callable[[Launch], Any]


@contextmanager
def around(act: Callable[[Launch, Proceed], Any]) -> Iterator[None]:
    """`act` gets each eager launch, with the function that would have made it."""
    run = JITFunction.run

    def proceed(launch: Launch) -> Any:
        return run(launch.kernel, *launch.args, grid=launch.grid, warmup=launch.warmup, **launch.kwargs)

    def hooked(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        return act(Launch(kernel, args, kwargs, grid, warmup), proceed)

    # After a graph break, Dynamo would trace it.
    with patch.object(JITFunction, "run", torch.compiler.disable(hooked)):
        yield


@contextmanager
def on_any_binary(notice: Callable[[str], Any]) -> Iterator[None]:
    """`notice` gets the name of each kernel that a GPU runs, even one that was built earlier."""

    def hook(metadata: Any) -> None:
        notice(metadata.get()["name"])

    with ExitStack() as stack:
        hooks = triton.knobs.runtime.launch_enter_hook
        if hasattr(hooks, "add"):
            hooks.add(hook)
            stack.callback(hooks.remove, hook)
        else:  # Triton 3.4 has room for one hook
            stack.enter_context(patch.object(triton.knobs.runtime, "launch_enter_hook", hook))
        yield
