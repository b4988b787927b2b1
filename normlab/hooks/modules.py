"""What auditing a model needs of torch: settings for the compiler, and which module a launch belongs to."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch._dynamo.config
import torch._inductor.config

MOST_COMPILE_PROCESSES = 8
MOST_RECOMPILES = 4096


@contextmanager
def settings_for_models(device: str, many_modules: bool = False) -> Iterator[None]:
    inductor: dict[str, Any] = {"fallback_random": True}  # so that dropout draws eager's masks
    if device == "cuda":  # a model has hundreds of kernels to build
        inductor["compile_threads"] = min(MOST_COMPILE_PROCESSES, len(os.sched_getaffinity(0)))
    dynamo: dict[str, Any] = {}
    if many_modules:  # go through one function, and may differ in no more than a hook
        dynamo = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), MOST_RECOMPILES)
        dynamo["skip_nnmodule_hook_guards"] = False
    with torch._inductor.config.patch(inductor), torch._dynamo.config.patch(dynamo):
        yield


@dataclass
class CallTracker:
    """Follows an eager step through the module tree."""

    callers: dict[str, str] = field(default_factory=dict)  # each module's, in the order of their first calls
    _stack: list[tuple[str, int]] = field(default_factory=list)
    _spans: list[tuple[range, str]] = field(
        default_factory=list
    )  # autograd numbers its nodes as they are made

    def _enter(self, path: str, *_: Any) -> None:
        if path:
            self.callers.setdefault(path, self._stack[-1][0] if self._stack else "")
        self._stack.append((path, torch.autograd._get_sequence_nr()))

    def _leave(self, *_: Any) -> None:
        path, first = self._stack.pop()
        self._spans.append((range(first, torch.autograd._get_sequence_nr()), path))

    @property
    def current(self) -> str:
        """The innermost module that is running, or whose backward is."""
        node = torch._C._current_autograd_node()
        if self._stack or node is None:
            return self._stack[-1][0] if self._stack else ""
        return next((path for span, path in self._spans if node._sequence_nr() in span), "")


@contextmanager
def tracking(modules: dict[str, torch.nn.Module]) -> Iterator[CallTracker]:
    tracker = CallTracker()
    with ExitStack() as hooks:
        for path, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(tracker._enter, path), prepend=True))
            hooks.enter_context(module.register_forward_hook(tracker._leave, always_call=True))
        yield tracker
