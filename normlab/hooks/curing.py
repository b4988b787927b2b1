"""Applies one of the changes that may cure a miscompiled case."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch._functorch.config
import torch._inductor.config
from torch._dynamo.exc import Unsupported
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch.fx.passes.graph_transform_observer import GraphTransformObserver
from torch.overrides import TorchFunctionMode

from normlab.core.cures import cure_named
from normlab.hooks.compiler import at_its_default

_SLICING = ("__getitem__", "narrow", "select", "split", "chunk", "unbind")


class _DenseSlices(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") not in _SLICING:
            return result
        return (
            result.contiguous()
            if isinstance(result, torch.Tensor)
            else tuple(each.contiguous() for each in result)
        )


def _break_the_graph(*_: Any) -> None:
    raise Unsupported("an autograd.Function, which is left out on trial")


@contextmanager
def curing(
    function: Callable[..., Any], name: str | None
) -> Iterator[tuple[Callable[..., Any], dict[str, bool]]]:
    """Yields the function to compile within the block, and options for that. No name means no cure."""
    if not name:
        yield function, {}
        return
    cure = cure_named(name)
    is_disabled = GraphTransformObserver._check_disable_pass

    def skips(observer: GraphTransformObserver) -> bool:
        return observer.passname == cure.skipped_pass or is_disabled(observer)

    def with_dense_slices(*args: Any, **kwargs: Any) -> Any:
        with _DenseSlices():
            return function(*args, **kwargs)

    with ExitStack() as stack:
        if cure.opaque_functions:
            stack.enter_context(patch.object(AutogradFunctionVariable, "call_apply", _break_the_graph))
        if cure.put_back:
            stack.enter_context(at_its_default(cure.put_back))
        if not cure.donates:
            stack.enter_context(torch._functorch.config.patch(donated_buffer=False))
        stack.enter_context(torch._inductor.config.patch(cure.inductor))
        stack.enter_context(patch.object(GraphTransformObserver, "_check_disable_pass", skips))
        yield with_dense_slices if cure.dense_slices else function, {"dynamic": False} if cure.static else {}
