"""Takes a result apart, whatever holds it, and pairs a target's parts with its reference's."""

import re
from typing import Any

import numpy as np
import torch

from normlab.core.finding import listed
from normlab.core.measurement import Reason
from normlab.subjects.op import Malformed, Tensors

_PLAIN = (str, bytes, torch.dtype, torch.device, type(None))


def result_parts(value: Any, path: str = "", depth: int = 12) -> dict[str, Any]:
    """Its leaves by their paths, with numbers as tensors. Reproducer scripts carry this source."""
    if isinstance(value, float | complex | np.ndarray | np.number | np.bool_) or (
        isinstance(value, int) and abs(value) < 2**63
    ):
        value = torch.as_tensor(value) if getattr(value, "dtype", np.dtype(float)).kind in "biufc" else value
    if isinstance(value, torch.Tensor):
        dense = value if value.layout == torch.strided else value.to_dense()
        return {path: torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense}
    if not depth or isinstance(value, str | bytes) or callable(value):
        return {path: value}
    slots = [name for kind in type(value).__mro__ for name in np.atleast_1d(vars(kind).get("__slots__", ()))]
    if hasattr(value, "keys") and hasattr(value, "items"):
        members = {f"[{key!r}]": each for key, each in value.items()}
    elif isinstance(value, list | tuple | __import__("collections").deque):
        keys = [f".{name}" for name in getattr(value, "_fields", ())] or map("[{}]".format, range(len(value)))
        members = dict(zip(keys, value, strict=True))
    elif hasattr(value, "__dict__") or slots:
        names = [*getattr(value, "__dict__", ()), *map(str, slots)]
        members = {f"[{name!r}]": getattr(value, name, None) for name in names if not name.startswith("__")}
    else:
        return {path: value}
    found = [result_parts(each, path + key, depth - 1) for key, each in members.items()]
    return {key: leaf for parts in found for key, leaf in parts.items()}


def result_tensors(result: Any) -> Tensors:
    return {path: part for path, part in result_parts(result).items() if isinstance(part, torch.Tensor)}


def named_results(result: Any, names: dict[str, str]) -> Tensors:
    """For a reproducer. `names` are by the reference's paths, which may be others than the target's."""
    found = result_tensors(result)
    return {
        name: found[path]
        for name, path in zip(names.values(), names if found.keys() == names.keys() else found, strict=False)
    }


def unjudged_parts(parts: dict[str, Any]) -> list[str]:
    return [path for path, part in parts.items() if not isinstance(part, (torch.Tensor, *_PLAIN))]


def _key(path: str) -> list[str]:
    """A field and a key of one name are the same place."""
    return re.findall(r"[^.\[\]']+", path)


def _in_the_same_order(got: dict[str, Any], expected: dict[str, Any]) -> list[str]:
    """The target's paths: by name where both have names, and otherwise by place."""
    by_key = {tuple(_key(path)): path for path in got}
    if by_key.keys() == {tuple(_key(path)) for path in expected}:
        return [by_key[tuple(_key(path))] for path in expected]
    is_named = all(path.startswith(("['", ".")) for path in (*got, *expected))
    if len(got) > 1 and is_named:
        raise Malformed(f"it returns {listed(got)}, and the reference returns {listed(expected)}")
    return list(got)


def paired(got: dict[str, Any], expected: dict[str, Any]) -> tuple[Tensors, Tensors]:
    """The target's tensors under the reference's paths, and those that the reference has None for."""
    # A kernel may pad its result with None, for outputs that were not asked for.
    if len(got) != len(expected):
        got, expected = (
            {path: part for path, part in each.items() if part is not None} for each in (got, expected)
        )
    if len(got) != len(expected):
        counts = (sum(isinstance(part, torch.Tensor) for part in each.values()) for each in (got, expected))
        raise Malformed("it returns {} tensors, and the reference returns {}".format(*counts))
    tensors: Tensors = {}
    extras: Tensors = {}
    for own, (path, true) in zip(_in_the_same_order(got, expected), expected.items(), strict=True):
        part = got[own]
        if isinstance(part, torch.Tensor) and (isinstance(true, torch.Tensor) or true is None):
            (extras if true is None else tensors)[path] = part
        elif isinstance(true, torch.Tensor) or (isinstance(true, _PLAIN) and part != true):
            has = "a tensor" if isinstance(true, torch.Tensor) else f"{true!r:.40}"
            raise Malformed(
                f"result{path} is {part!r:.40}, where the reference has {has}", Reason.NOT_A_TENSOR
            )
    return tensors, extras
