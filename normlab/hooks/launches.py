"""Records which Triton kernels really run, and the types that their scalars have."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from triton.runtime.jit import mangle_type

from normlab.hooks.launching import Launch, Proceed, around, compiled_launchers, on_any_binary
from normlab.judging.tensors import storage_address


@dataclass
class Launches:
    names: list[str] = field(default_factory=list)
    direct: list[str] = field(default_factory=list)  # those that no generated program made
    scalars: dict[str, dict[str, str]] = field(default_factory=dict)
    constants: set[int] = field(default_factory=set)
    storages: dict[tuple[str, str], set[int]] = field(default_factory=dict)  # by kernel and argument

    _forward_count: int | None = None

    def keep(self, forward: list[str], backward: list[str]) -> None:
        """Only those of the step that is judged."""
        self.names, self._forward_count = forward + backward, len(forward)

    @property
    def forward(self) -> list[str]:
        return self.names[: self._forward_count]

    @property
    def backward(self) -> list[str]:
        return self.names[len(self.forward) :]


@contextmanager
def recording(on_direct_launch: Callable[[str], Any] = lambda kernel: None) -> Iterator[Launches]:
    launches = Launches()

    def direct(launch: Launch, proceed: Proceed) -> Any:
        result, values = proceed(launch), launch.arguments
        launches.names.append(launch.name)
        launches.direct.append(launch.name)
        on_direct_launch(launch.name)
        launches.constants.update(launch.constants)
        for name, value in values.items():
            if isinstance(value, torch.Tensor):
                launches.storages.setdefault((launch.name, name), set()).add(storage_address(value))
        launches.scalars[launch.name] = {
            parameter.name: parameter.annotation_type or mangle_type(values[parameter.name])
            for parameter in launch.kernel.params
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

    with around(direct), on_any_binary(lambda name: launches.names.append(name)), ExitStack() as stack:
        for launcher in compiled_launchers:
            stack.enter_context(patch.object(launcher, "run", from_inductor(launcher.run)))
        yield launches
