"""The syntax tree of a live function, with its outer names pointed at a script's own definitions."""

import ast
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

from normlab.params.cell_source import source_of
from normlab.params.packing import global_names
from normlab.params.recipes import is_installed


def _is_users_module(value: Any) -> bool:
    return type(value) is types.ModuleType and not is_installed(value)


def syntax_of(code: types.CodeType, kernel_text: str | None) -> Any:
    """The definition that the code was compiled from, or None if its text is gone."""
    if kernel_text:
        is_indented = kernel_text.lstrip("\n")[0].isspace()
        statement: Any = ast.parse("if True:\n" * is_indented + kernel_text).body[0]
        return statement.body[0] if is_indented else statement
    text, placed = source_of(code) or ("", code)
    found = [
        node
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == code.co_name
        if min(each.lineno for each in [node, *getattr(node, "decorator_list", [])]) == placed.co_firstlineno
    ]
    spans = [span for span in placed.co_positions() if span[2] or span[3]]
    for node in found if code.co_name == "<lambda>" else []:  # a line may have several
        body: Any = node.body
        if all(
            (body.lineno, body.col_offset) <= (a, c) and (b, d) <= (body.end_lineno, body.end_col_offset)
            for a, b, c, d in spans
        ):
            found = [node]
    return found[0] if len(found) == 1 else None


class Relinker(ast.NodeTransformer):
    """Points a function's globals, closure and imports of the user's modules at the script's definitions."""

    def __init__(self, variable_for: Callable[[Any, str, int], str], function: types.FunctionType) -> None:
        self.variable_for, self.function = variable_for, function
        code, scope = function.__code__, function.__globals__
        self.outer = {name: (scope[name], id(scope)) for name in global_names(code) if name in scope}
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        self.outer |= {name: (cell.cell_contents, id(cell)) for name, cell in cells if name != "__class__"}

    def _reached(self, node: ast.expr) -> tuple[Any, str, int] | None:
        if isinstance(node, ast.Name) and node.id in self.outer:
            return self.outer[node.id][0], node.id, self.outer[node.id][1]
        owner = self._reached(node.value) if isinstance(node, ast.Attribute) else None
        if owner and _is_users_module(owner[0]) and (name := getattr(node, "attr", "")) in vars(owner[0]):
            return vars(owner[0])[name], name, id(vars(owner[0]))
        return None

    def visit_Name(self, node: ast.expr) -> Any:
        reached = self._reached(node)
        return ast.Name(self.variable_for(*reached)) if reached else self.generic_visit(node)

    visit_Attribute = visit_Name

    def visit_arg(self, node: ast.arg) -> Any:
        """An inner function's argument may hide a global."""
        return ast.arg(self.visit_Name(ast.Name(node.arg)).id)

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> Any:
        if not set(node.names) <= set(self.outer):
            return node
        return ast.Global([self.visit_Name(ast.Name(name)).id for name in node.names])

    visit_Nonlocal = visit_Global

    def _import(self, node: ast.Import | ast.ImportFrom) -> Any:
        """An import of a loaded module of the user's goes, and its names are looked up like globals."""
        for alias in list(node.names):
            if isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                module = sys.modules.get(
                    importlib.util.resolve_name(relative, self.function.__globals__.get("__package__"))
                )
                name, value = alias.asname or alias.name, getattr(module, alias.name, None)
            else:
                name = alias.asname or alias.name.partition(".")[0]
                value = module = sys.modules.get(alias.name if alias.asname else name)
            if module and _is_users_module(module):
                self.outer[name] = value, id(vars(module))
                node.names.remove(alias)
        return node if node.names else ast.Pass()

    visit_Import = visit_ImportFrom = _import
