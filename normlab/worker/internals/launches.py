"""Records which Triton kernels really run, and the types that their scalars have."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.runtime.jit import JITFunction, mangle_type

from normlab.worker.internals.emulation import InterpretedLauncher
from normlab.worker.internals.interpreter import bind
from normlab.worker.internals.patching import replaced


@dataclass
class Launches:
    names: list[str] = field(default_factory=list)
    scalars: dict[str, dict[str, str]] = field(default_factory=dict)
    constants: set[int] = field(default_factory=set)

    _forward_count: int | None = None

    def begin_backward(self) -> None:
        self._forward_count = len(self.names)

    @property
    def forward(self) -> list[str]:
        return self.names[: self._forward_count]

    @property
    def backward(self) -> list[str]:
        return self.names[len(self.forward) :]


@contextmanager
def recording(on_direct_launch: Callable[[str], Any] = lambda kernel: None) -> Iterator[Launches]:
    launches = Launches()
    run_directly = JITFunction.run

    def direct(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = run_directly(kernel, *args, **kwargs)
        values = bind(kernel, args, kwargs)
        launches.names.append(kernel.fn.__name__)
        on_direct_launch(kernel.fn.__name__)
        constants = (values[parameter.name] for parameter in kernel.params if parameter.is_constexpr)
        launches.constants.update(each for each in constants if type(each) is int)
        launches.scalars[kernel.fn.__name__] = {
            parameter.name: parameter.annotation_type or mangle_type(values[parameter.name])
            for parameter in kernel.params
            if not parameter.is_constexpr and isinstance(values[parameter.name], int | float)
        }
        return result

    def from_inductor(run: Any) -> Any:
        def recorded(launcher: Any, /, *args: Any, **kwargs: Any) -> Any:
            name = launcher.fn.__name__
            launches.names.append(name)
            types = launcher.triton_meta["signature"].items()
            launches.scalars[name] = {
                k: v for k, v in types if v != "constexpr" and not str(v).startswith("*")
            }
            return run(launcher, *args, **kwargs)

        return recorded

    def from_cached_binary(metadata: Any) -> None:
        launches.names.append(metadata.get()["name"])

    with ExitStack() as stack:
        stack.enter_context(replaced(JITFunction, "run", torch.compiler.disable(direct)))
        for launcher in (CachingAutotuner, InterpretedLauncher):
            stack.enter_context(replaced(launcher, "run", from_inductor(launcher.run)))
        hooks = triton.knobs.runtime.launch_enter_hook
        if hasattr(hooks, "add"):
            hooks.add(from_cached_binary)
            stack.callback(hooks.remove, from_cached_binary)
        else:  # Triton 3.4 has room for one hook
            stack.enter_context(replaced(triton.knobs.runtime, "launch_enter_hook", from_cached_binary))
        yield launches
