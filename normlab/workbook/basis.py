"""What a verdict in a live notebook rests on: definitions, values and files."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from normlab.core.sources import is_library_file, state_of
from normlab.params import notebook

_PLAIN = (bool, int, float, str, type(None))


def _is_a(value: Any, name: str) -> bool:
    """By name, since a notebook need not have imported torch."""
    return any(kind.__name__ == name and kind.__module__.startswith("torch") for kind in type(value).__mro__)


def _stamp(value: Any, seen: set[int]) -> Any:
    """Changes when a tensor, a module or a container of them does, without reading any element."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if id(value) in seen:
        return None
    seen.add(id(value))
    if _is_a(value, "Tensor"):
        version = None if value.is_inference() else value._version
        return id(value), version, value.dtype, value.shape, value.device, value.requires_grad
    if _is_a(value, "Module"):
        return type(value), _stamp(vars(value), seen)
    if isinstance(value, Mapping):
        return [(repr(key), _stamp(each, seen)) for key, each in value.items()]
    if isinstance(value, tuple | list):
        return [_stamp(each, seen) for each in value]
    return None


def _is_material(value: Any) -> bool:
    """Code or tensors, as opposed to a notebook's bookkeeping, such as the variable of a loop."""
    if isinstance(value, Mapping | tuple | list):
        items = value.values() if isinstance(value, Mapping) else value
        return any(callable(each) or _is_a(each, "Tensor") for each in items)
    return callable(value) or _is_a(value, "Tensor")


def _reachable(names: Iterable[str]) -> list[str]:
    """These names, those that their statements read, and so on."""
    found, known = list(dict.fromkeys(names)), notebook.namespace()
    for name in found:
        read = dict.fromkeys(
            each for statement in notebook.statements_binding(name) for each in statement.reads
        )
        found += [each for each in read if each not in found and not isinstance(known.get(each), ModuleType)]
    return [name for name in found if name in known]


class Basis:
    """Taken as a cell adds its results. A batch runs each cell once and in order, so it needs none."""

    def __init__(self, files: dict[str, str]) -> None:
        cell, known = notebook.running_cell(), notebook.namespace()
        is_live = bool(cell and cell.id)
        read = [name for name in cell.names_read([]) if _is_material(known.get(name))] if cell else []
        names = _reachable([*read, *notebook.chosen_sources()]) if is_live else []
        self._names = {name: self._state(name) for name in names if cell and not cell.binds(name)}
        self.files = {file: state for file, state in files.items() if is_live and not is_library_file(file)}

    @staticmethod
    def _state(name: str) -> Any:
        return notebook.statements_binding(name), _stamp(notebook.namespace().get(name), set())

    def changed(self) -> list[str]:
        names = [name for name, state in self._names.items() if self._state(name) != state]
        files = (file for file, state in self.files.items() if state_of(file) not in (state, ""))
        return [*names, *(Path(file).name for file in files)]
