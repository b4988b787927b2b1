"""Finds the function and the signature behind the many things that a user can name."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from normlab.core.errors import UsageError


def _autograd_function(target: Any) -> Any:
    owner = getattr(target, "__self__", target)
    return owner if inspect.isclass(owner) and issubclass(owner, torch.autograd.Function) else None


def refuse_uncallable(target: Any, role: str) -> None:
    if hasattr(target, "warmup"):
        raise UsageError(f"the {role} is a Triton kernel; name the Python function that launches it")
    if not callable(target):
        raise UsageError(f"the {role} is of type {type(target).__name__}; name a function or a module")


def as_function(target: Any) -> Callable[..., Any]:
    """Something that torch.compile takes. For an autograd.Function, that is a call of its `apply`."""
    owner = _autograd_function(target)
    if owner is None:
        return target

    def apply(*args: Any) -> Any:
        return owner.apply(*args)

    return apply


def signature_of(target: Any) -> inspect.Signature | None:
    """None for a C++ function, which has none."""
    owner = _autograd_function(target)
    described = owner or getattr(target, "_orig_mod", target)  # the module under torch.compile
    described = described.forward if owner or isinstance(described, nn.Module) else described
    try:
        signature = inspect.signature(getattr(described, "_init_fn", described))  # a custom op's body
    except ValueError:
        return None
    takes_context = owner and owner.setup_context is torch.autograd.Function.setup_context
    return signature.replace(parameters=list(signature.parameters.values())[bool(takes_context) :])


def untried(parameters: Iterable[inspect.Parameter], given: set[str]) -> list[str]:
    """A gap for the optional arguments that a call leaves at their defaults."""
    left = [
        f"{p.name}={p.default!r:.30}" for p in parameters if p.default is not p.empty and p.name not in given
    ]
    return (
        [f"These optional arguments were not tried beyond their defaults: {', '.join(left)}."] if left else []
    )
