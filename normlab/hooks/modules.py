"""What auditing a model needs of torch: settings for the compiler, and what each module runs within."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch._dynamo.config
import torch._inductor.config
from torch._dynamo import eval_frame

MOST_COMPILE_PROCESSES = 8
MOST_RECOMPILES = 4096


@contextmanager
def settings_for_models(device: str, many_modules: bool = False) -> Iterator[None]:
    """Compiled code draws eager's random numbers, so that dropout has the same masks."""
    inductor: dict[str, Any] = {"fallback_random": True}
    if device == "cuda":  # a model has hundreds of kernels to build
        inductor["compile_threads"] = min(MOST_COMPILE_PROCESSES, len(os.sched_getaffinity(0)))
    dynamo: dict[str, Any] = {"use_numpy_random_stream": True}
    if many_modules:  # go through one function, and may differ in no more than a hook
        dynamo |= dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), MOST_RECOMPILES)
        dynamo["skip_nnmodule_hook_guards"] = False
    with torch._inductor.config.patch(inductor), torch._dynamo.config.patch(dynamo):
        yield


@dataclass
class CallTracker:
    """Follows an eager step through the module tree."""

    callers: dict[str, str] = field(default_factory=dict)  # each module's, in the order of their first calls
    _stack: list[tuple[str, int]] = field(default_factory=list)
    _spans: list[tuple[range, str]] = field(default_factory=list)  # autograd numbers its nodes in order

    def _enter(self, path: str, *_: Any) -> None:
        if path:
            self.callers.setdefault(path, self._stack[-1][0] if self._stack else "")
        self._stack.append((path, torch.autograd._get_sequence_nr()))

    def _leave(self, *_: Any) -> None:
        path, first = self._stack.pop()
        self._spans.append((range(first, torch.autograd._get_sequence_nr()), path))

    def follow(self, modules: dict[str, torch.nn.Module], hooks: ExitStack) -> None:
        for path, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, path), prepend=True))
            hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))

    @property
    def current(self) -> str:
        """The innermost module that is running, or whose backward is."""
        node = torch._C._current_autograd_node()
        if self._stack or node is None:
            return self._stack[-1][0] if self._stack else ""
        return next((path for span, path in self._spans if node._sequence_nr() in span), "")


@contextmanager
def noting_compiled_calls(note: Callable[[Any], Any]) -> Iterator[None]:
    """`note` gets the `torch.compile` of each compiled function that is called, even under force_eager."""
    choose = eval_frame._callback_from_stance

    def note_and_choose(callback: Any) -> Any:
        context = sys._getframe(1).f_locals.get("self")
        if isinstance(context, eval_frame.OptimizeContext):
            note(context)
        return choose(callback)

    with patch.object(eval_frame, "_callback_from_stance", note_and_choose):
        yield


@contextmanager
def noting_uncompiled(modules: dict[str, torch.nn.Module]) -> Iterator[set[str]]:
    """Gives those whose `forward` ran as it is written. Compiled code is another code object."""
    paths, found = {id(module): path for path, module in modules.items()}, set[str]()
    forwards = [inspect.unwrap(getattr(each.forward, "func", each.forward)) for each in modules.values()]
    forwards += [inspect.unwrap(type(each).forward) for each in modules.values()]
    codes = {
        id(each.__code__) for each in forwards if hasattr(each, "__code__") and each.__code__.co_argcount
    }

    def note(frame: Any, event: str, _: Any) -> None:
        if event == "call" and id(frame.f_code) in codes:
            owner = id(frame.f_locals[frame.f_code.co_varnames[0]])
            found.update([paths[owner]] if owner in paths else [])

    eval_frame.skip_code(note.__code__)
    before = sys.getprofile()
    sys.setprofile(note if modules else before)
    try:
        yield found
    finally:
        sys.setprofile(before)
