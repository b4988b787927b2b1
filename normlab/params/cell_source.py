"""Turns a kernel defined in notebook cells into a file that the worker can import."""

import ast
import hashlib
import inspect
import symtable
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from normlab.core.cache import cache_folder
from normlab.core.errors import UsageError

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def executed_cells() -> list[str]:
    """The cells run so far, or the running script as one cell."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None:
        return list(shell.history_manager.input_hist_parsed)
    script = getattr(sys.modules["__main__"], "__file__", "")
    return [Path(script).read_text()] if script.endswith(".py") else []


def _names_bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        nodes = ast.walk(statement)
        return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    if isinstance(statement, ast.If | ast.Try):
        blocks = [statement.body, statement.orelse, *(h.body for h in getattr(statement, "handlers", []))]
        return {name for block in blocks for inner in block for name in _names_bound(inner)}
    return set()


def _globals_used(source: str) -> Iterator[str]:
    """By Python's own scoping, so that a kernel's argument `x` does not bring in the notebook's `x`."""
    tables = [symtable.symtable(source, "cell", "exec")]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        yield from (s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced())


def _statements(cells: list[str]) -> list[tuple[ast.stmt, str]]:
    found = []
    for cell in cells:
        try:
            body = ast.parse(cell).body
        except SyntaxError:
            continue
        for statement in body:
            decorators = getattr(statement, "decorator_list", [])
            first = min([statement.lineno, *(decorator.lineno for decorator in decorators)])
            whole_lines = "\n".join(cell.splitlines()[first - 1 : statement.end_lineno])
            found.append((statement, whole_lines if decorators else ast.get_source_segment(cell, statement)))
    return [(statement, source) for statement, source in found if source]


def _extends(statement: ast.stmt, name: str) -> bool:
    """Such as `op.register_autograd(...)`, or a function under `@op.register_fake`."""
    calls = [statement.value] if isinstance(statement, ast.Expr) else getattr(statement, "decorator_list", [])
    return any(ast.unparse(call).startswith(f"{name}.register") for call in calls)


def module_source(name: str, cells: list[str], namespace: dict[str, Any]) -> str:
    """The latest definition of `name` and of all that it uses, each after what it needs."""
    statements = _statements(cells)
    parts: list[str] = []
    visited: set[int] = set()

    def include(index: int) -> None:
        if index not in visited:
            visited.add(index)
            statement, source = statements[index]
            for used in sorted(set(_globals_used(source))):
                rebinds = used in _names_bound(statement) and not isinstance(statement, _DEFINITIONS)
                need(used, before=index if rebinds else len(statements))
            parts.append(source)

    def need(wanted: str, before: int) -> None:
        value = namespace.get(wanted, namespace)
        if value is None or type(value) in (bool, int, float, str):
            parts.append(f"{wanted} = float('{value}')" if type(value) is float else f"{wanted} = {value!r}")
            return
        binders = [i for i in range(before) if wanted in _names_bound(statements[i][0])]
        if not binders:
            return
        for index in binders if inspect.ismodule(value) else binders[-1:]:  # import a.b, then import a.c
            include(index)
        for index in range(binders[-1], before):
            if _extends(statements[index][0], wanted):
                include(index)

    need(name, len(statements))
    return "\n\n".join(dict.fromkeys(parts)) + "\n"


def target_of(value: Any) -> str:
    """The target name for a function or class, whether imported or defined in a cell."""
    value = getattr(value, "__self__", None) if getattr(value, "__name__", "") == "apply" else value
    if not callable(value) or not (hasattr(value, "__qualname__") or hasattr(value, "register_fake")):
        raise UsageError(f"a target is a name, a function or a module class, not a {type(value).__name__}")
    module = sys.modules.get(getattr(value, "__module__", ""))
    qualified = getattr(value, "__qualname__", "<op>")
    if module is not None and module.__name__ != "__main__" and "<" not in qualified:
        return f"{module.__name__}:{qualified}"
    namespace = vars(sys.modules["__main__"])
    cells = executed_cells()
    bound = {name for statement, _ in _statements(cells) for name in _names_bound(statement)}
    name = next((name for name, held in namespace.items() if held is value and name in bound), None)
    if name is None:
        raise UsageError("the target has no name of its own: define it at the top level of a cell")
    source = module_source(name, cells, namespace)
    file = cache_folder(f"cells/{hashlib.sha256(source.encode()).hexdigest()[:16]}") / "notebook_cell.py"
    file.write_text(source)
    return f"{file}:{name}"
