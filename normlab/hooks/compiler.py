"""Compiles in a given mode, from cold, and keeps what the compiler did."""

import functools
import gc
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import _import_module
from torch._dynamo.utils import counters
from torch._inductor.codecache import PyCodeCache
from triton.compiler.errors import CompilationError

from normlab.core.modes import MODES
from normlab.hooks import analysis, cpp_cache
from normlab.hooks.widening import widened_scalars

_OWN_SETTINGS = ("fx_graph_cache", "enable_autograd_cache", "cpp.vec_isa_ok")


@dataclass
class Compilation:
    analyses: analysis.Analyses = field(default_factory=analysis.Analyses)
    programs: list[str] = field(default_factory=list)
    widened: dict[str, tuple[str, ...]] = field(default_factory=dict)
    own_names: dict[str, str] = field(default_factory=dict)  # Inductor numbers its copy of each kernel

    @property
    def graphs(self) -> int:
        return counters["stats"]["unique_graphs"]

    @property
    def graph_breaks(self) -> tuple[str, ...]:
        return tuple(str(reason).strip().splitlines()[0] for reason in counters["graph_break"])


def configure() -> None:
    """Once per worker. A cached graph would skip the analysis under study."""
    torch._inductor.config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False
    economise()


def economise() -> None:
    torch._inductor.config.compile_threads = 1  # each compile process would hold a copy of torch
    torch._inductor.config.cpp.vec_isa_ok = True  # saves a trial build per instruction set
    cpp_cache.enable()


def _force(config: Any, name: str, value: Any) -> None:
    """It holds in every thread, whatever is assigned later. An older torch may lack the setting."""
    if name in config._config:
        config._config[name].env_value_force = value


def miss_earlier_caches() -> None:
    """For code that may use the caches itself. They still work, under keys that no other run has.

    So nothing is read that skips the analysis, and no other run can read what a replay has miscompiled.
    """
    _force(torch.compiler.config, "cache_key_tag", f"normlab-{uuid.uuid4().hex}")
    _force(torch._dynamo.config, "caching_precompile", False)  # its keys have no tag


@contextmanager
def with_caches_of_its_own() -> Iterator[None]:
    """They start empty, so what they give back is only what this block put there."""
    compiler_config: Any = torch.compiler.config
    with (
        compiler_config.patch(cache_key_tag=f"normlab-{uuid.uuid4().hex}"),
        torch._inductor.config.patch(fx_graph_cache=True),
        torch._functorch.config.patch(enable_autograd_cache=True),
    ):
        yield


def forgetting_its_tuning() -> AbstractContextManager[Any]:
    """Inductor would keep a choice that it made while other workers had the GPU too."""
    return torch._inductor.config.patch(autotune_local_cache=False)


@contextmanager
def noting_graphs(note: Callable[[], None]) -> Iterator[None]:
    """Calls `note` for each graph that Dynamo hands to a backend."""
    hand_over = OutputGraph.call_user_compiler

    def note_and_hand_over(*args: Any, **kwargs: Any) -> Any:
        note()
        return hand_over(*args, **kwargs)

    with patch.object(OutputGraph, "call_user_compiler", note_and_hand_over):
        yield


def new_step() -> AbstractContextManager[Any]:
    """For CUDA graphs. To tell them so imports most of Inductor, so that waits until there is a graph."""
    if "torch._inductor.cudagraph_trees" not in sys.modules:
        return noting_graphs(functools.cache(torch.compiler.cudagraph_mark_step_begin))
    torch.compiler.cudagraph_mark_step_begin()
    return nullcontext()


def _reset_dynamo() -> None:
    torch._dynamo.reset()
    # That leaves the modules it knows by name, in a cache and in the globals of what it compiled. But here
    # a name may since have passed to another release.
    _import_module.cache_clear()
    for scope in [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]:
        for alias in [name for name in scope if name.startswith("__import_") and name != "__import__"]:
            del scope[alias]


@contextmanager
def _overriding(
    backend: str | None = None, mode: str | None = None, options: Any = None, dynamic: bool | None = None
) -> Iterator[None]:
    """What these arguments of torch.compile would do, for code that is compiled already."""
    shapes = {"assume_static_by_default": not dynamic, "automatic_dynamic_shapes": dynamic}
    with (
        torch.compiler.set_stance("default", force_backend=backend),
        torch._inductor.config.patch(torch._inductor.list_mode_options(mode) if mode else options or {}),
        torch._dynamo.config.patch({} if dynamic is None else shapes),
    ):
        yield


@contextmanager
def compiling(
    function: Callable[..., Any], mode: str, is_compiled: bool = False, /, **options: Any
) -> Iterator[tuple[Callable[..., Any], Compilation]]:
    """Yields `function` as the mode runs it. Call it inside the block: compiling is lazy.

    One that `is_compiled` keeps its own backend and options, as far as the mode names no others.
    """
    settings = MODES[mode]
    if settings.options is None:
        yield function, Compilation()
        return
    # These take a second to import, which an eager check is spared.
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.graph import GraphLowering

    _reset_dynamo()
    PyCodeCache.cache_clear()  # a program that was loaded without the poison would never get it
    counters.clear()
    define = PythonWrapperCodegen.define_user_defined_triton_kernel

    def define_and_inspect(wrapper: Any, kernel: Any, configs: list[Any], *args: Any, **kwargs: Any) -> Any:
        definition = define(wrapper, kernel, configs, *args, **kwargs)
        seen.own_names[definition[0]] = kernel.fn.__name__
        with suppress(CompilationError):  # the real build reports it, in its own words
            if wide := widened_scalars(kernel, dict(definition[1]), configs[0].kwargs if configs else {}):
                seen.widened[kernel.fn.__name__] = wide
        return definition

    with ExitStack() as stack:
        # Up to torch 2.9, collecting a swallowed exception's frames can clear a FakeTensor that is in use.
        gc.disable()
        stack.callback(gc.enable)
        seen = Compilation(stack.enter_context(analysis.watching(settings.fallback)))
        stack.enter_context(patch.object(GraphLowering, "save_output_code", seen.programs.append))
        stack.enter_context(
            patch.object(PythonWrapperCodegen, "define_user_defined_triton_kernel", define_and_inspect)
        )
        if is_compiled:
            stack.enter_context(_overriding(**settings.options | options))
        yield function if is_compiled else torch.compile(function, **settings.options | options), seen


def mark_dynamic(tensor: torch.Tensor, dimensions: list[int]) -> None:
    """As a second shape would, but at the first call, which saves a compile."""
    for dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def is_the_users(module: str, name: str) -> bool:
    """Whether this is a setting of the compiler that a worker leaves alone."""
    return name in getattr(sys.modules[module], "_config", ()) and name not in _OWN_SETTINGS


def default_of(module: str, name: str) -> Any:
    return sys.modules[module]._config[name].default


def at_its_default(setting: str) -> AbstractContextManager[Any]:
    """Whatever an option of torch.compile says."""
    module, _, name = setting.partition(".config.")
    entry = sys.modules[f"{module}.config"]._config[name]
    return patch.object(entry, "env_value_force", entry.default)
