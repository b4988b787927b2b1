"""Keeps track of torch.library's custom ops, whose names are shared by the whole process."""

from typing import Any

from torch._library.custom_ops import OPDEFS

_replaced: list[Any] = []


def defined() -> dict[str, Any]:
    return dict(OPDEFS)


def defined_since(before: dict[str, Any]) -> dict[str, Any]:
    """Also sends calls of a replaced op to its successor, since its own handle is no longer valid."""
    new = {name: op for name, op in defined().items() if before.get(name) is not op}
    _replaced.extend(before[name] for name in new if name in before)
    for op in _replaced:
        if op._qualname in new:
            op._opoverload = new[op._qualname]._opoverload
    return new
