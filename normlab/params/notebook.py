"""Follows the notebook that is running: its cells as they now stand, and its interrupts.

A kernel keeps every name that any version of a cell has defined. So a name alone cannot say whether the
notebook on the screen still has that function.
"""

import ast
import functools
import hashlib
import re
import signal
import symtable
import sys
import threading
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple, NoReturn

from normlab.core.errors import UsageError
from normlab.core.finding import listed
from normlab.params.cell_source import running_shell

INTERRUPTED = "Interrupted. Run the cell again to go on."
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


class Statement(NamedTuple):
    source: str  # without its comments and layout
    reads: tuple[str, ...]


def _globals_read(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced())
    for child in table.get_children():
        yield from _globals_read(child)


@dataclass(frozen=True, eq=False)
class Cell:
    source: str
    id: str | None = None  # JupyterLab sends one with each cell, and papermill does not

    @functools.cached_property
    def _statements(self) -> list[ast.stmt]:
        try:
            return ast.parse(re.sub(r"(?m)^\s*[%!].*", "", self.source)).body
        except (SyntaxError, ValueError):
            return []

    @property
    def definitions(self) -> list[str]:
        """Its own functions and classes."""
        return [each.name for each in self._statements if isinstance(each, _DEFINITIONS)]

    @functools.cached_property
    def _nodes(self) -> list[ast.AST]:
        return [node for each in self._statements for node in ast.walk(each)]

    def _names(self, use: type) -> list[str]:
        return [node.id for node in self._nodes if isinstance(node, ast.Name) and isinstance(node.ctx, use)]

    @property
    def assignments(self) -> list[str]:
        return self._names(ast.Store)

    def names_read(self, holders: list[str]) -> list[str]:
        """Bare, or as an attribute of one of the `holders`."""
        attributes = [node for node in self._nodes if isinstance(node, ast.Attribute)]
        return self._names(ast.Load) + [
            each.attr for each in attributes if ast.unparse(each.value) in holders
        ]

    @functools.cached_property
    def by_global(self) -> dict[str, list["Statement"]]:
        """The statements that bind each global name."""
        found = defaultdict(list)
        for source in map(ast.unparse, self._statements):
            with suppress(SyntaxError):  # such as an await outside a function
                table = symtable.symtable(source, "", "exec")
                for symbol in (each for each in table.get_symbols() if each.is_local()):
                    found[symbol.get_name()].append(Statement(source, tuple(_globals_read(table))))
        return found

    def binds(self, name: str) -> bool:
        own = [node.name for node in self._nodes if isinstance(node, _DEFINITIONS)]
        imported = [node.asname or node.name for node in self._nodes if isinstance(node, ast.alias)]
        return name in (*own, *imported, *self.assignments)


_cells: list[Cell] = []  # the latest version of each, in the order in which they last ran
_chosen: dict[str, Cell] = {}  # each name that `defined` has given out, and the cell that it came from


def namespace() -> dict[str, Any]:
    return shell.user_ns if (shell := running_shell()) else {}


def cells() -> list[Cell]:
    return list(_cells)


def digest(source: str) -> str:
    return hashlib.sha256(source.strip().encode()).hexdigest()[:12]


def running_cell() -> Cell | None:
    return _cells[-1] if _cells else None


def was_run_again(cell: Cell | None) -> bool:
    """Or deleted. Either way, what it gave is no longer on the screen."""
    return cell is not None and cell not in _cells


def _note_cell(info: Any) -> None:
    request = getattr(running_shell(), "parent_header", None) or {}
    deleted = request.get("metadata", {}).get("deletedCells", [])
    new = Cell(info.raw_cell, getattr(info, "cell_id", None))
    _cells[:] = [old for old in _cells if old.id is None or old.id not in (new.id, *deleted)]
    _cells.append(new)


def _show_interrupt(shell: Any, kind: type, error: Any, frames: Any, tb_offset: Any = None) -> None:
    error._render_traceback_ = lambda: [INTERRUPTED]
    shell.showtraceback((kind, error, frames))


def _interrupt(*_: Any) -> NoReturn:
    raise KeyboardInterrupt


def _interrupt_between_imports(number: int, frame: FrameType | None) -> None:
    """A library that is left half imported, as torch is, stays broken until the kernel restarts."""
    frames = (each for each, _ in traceback.walk_stack(frame))
    importers = [each.f_back for each in frames if each.f_code.co_filename.startswith("<frozen importlib")]
    if not importers or not importers[-1]:
        _interrupt()
    else:  # its next step interrupts it, even if that ends the cell
        importers[-1].f_trace = _interrupt
        sys.settrace(lambda *_: None)


def _guard_imports(*_: Any) -> None:
    """The kernel puts Python's own handler back before each cell."""
    is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_usual and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, _interrupt_between_imports)


@functools.cache
def follow() -> None:
    """From now on. Outside IPython it does nothing."""
    if shell := running_shell():
        _cells.extend(map(Cell, shell.history_manager.input_hist_raw))
        shell.events.register("pre_run_cell", _note_cell)
        shell.events.register("pre_run_cell", _guard_imports)
        _guard_imports()
        warnings.filterwarnings("ignore", "IProgress not found")  # torch imports tqdm's widget, and uses none
        if not shell.custom_exceptions:
            shell.set_custom_exc((KeyboardInterrupt,), _show_interrupt)


def after_each_cell(action: Callable[[], None]) -> None:
    if shell := running_shell():
        shell.events.register("post_run_cell", lambda result: action())


def _cell_binding(name: str) -> Cell | None:
    return next((cell for cell in reversed(_cells) if cell.binds(name)), None)


def statements_binding(name: str) -> list[Statement]:
    """In the cell that last bound the name."""
    return next((cell.by_global[name] for cell in reversed(_cells) if name in cell.by_global), [])


def _seems_edited(cell: Cell) -> bool:
    """With no id to go by, definitions that ran after a cell was judged are taken as an edit of it."""
    later = _cells[_cells.index(cell) + 1 :]
    return cell.id is None and cell in _chosen.values() and any(each.definitions for each in later)


def is_defined(name: str) -> bool:
    """Whether a cell of the notebook, as it now stands, has defined the name."""
    return _cell_binding(name) is not None and name in namespace()


def defined(name: str) -> Any:
    """The function or class of that name. One that is left over from before a cell was edited is refused."""
    if not isinstance(name, str):
        raise UsageError('give the name in quotes, as in defined("my_norm")')
    cell = _cell_binding(name)
    if cell is None or name not in namespace() or _seems_edited(cell):
        latest = next((each.definitions for each in reversed(_cells) if each.definitions), [])
        advice = f"The latest definitions are {listed(latest)}; name" if latest else "Run its cell, or name"
        raise UsageError(f"no cell now defines {name}. {advice} the one that you want judged")
    _chosen[name] = cell
    return namespace()[name]


def chosen_sources() -> dict[str, str | None]:
    """For each name that `defined` has given out, the text of the cell that defines it now."""
    return {name: cell.source if (cell := _cell_binding(name)) else None for name in _chosen}


def planted_kinds(target: str) -> set[str]:
    """The kinds of fault that comments such as `# planted: cancellation` own up to, in the target's cell."""
    cell = _chosen.get(target.rpartition(":")[2]) if target.startswith("notebook_cell.py:") else None
    return set(re.findall(r"# planted: ([a-z-]+)", cell.source)) if cell else set()
