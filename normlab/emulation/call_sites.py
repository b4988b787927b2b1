"""The lines of Python behind a launch: those that compute its grid, and each of its arguments."""

import ast
import functools
import linecache
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from normlab.core.tracing import Place
from normlab.emulation.rewriting import place_at

_PLUMBING = ("triton", "torch", "normlab")
DEPTH = 3  # how many assignments back a name is followed


@dataclass(frozen=True)
class CallSite:
    place: Place | None = None
    grid: tuple[Place, ...] = ()
    arguments: dict[str, tuple[Place, ...]] = field(default_factory=dict)


def _names(node: ast.AST, use: type) -> list[str]:
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, use)]


def _defines(statement: ast.AST) -> list[str]:
    if isinstance(statement, ast.FunctionDef):
        return [statement.name]
    return _names(statement, ast.Store) if isinstance(statement, ast.Assign | ast.AugAssign) else []


def _computes(node: ast.AST) -> bool:
    """More than to read a size or a stride."""
    calls = (ast.unparse(each.func) for each in ast.walk(node) if isinstance(each, ast.Call))
    has_call = any(not name.endswith((".stride", ".size", ".numel", "len")) for name in calls)
    return has_call or any(isinstance(each, ast.BinOp | ast.IfExp) for each in ast.walk(node))


def _definitions(function: ast.AST) -> dict[str, list[ast.stmt]]:
    """Of each name, in the order of their lines."""
    statements = [each for each in ast.walk(function) if isinstance(each, ast.stmt) and each is not function]
    found = defaultdict(list)
    for statement in sorted(statements, key=lambda each: each.lineno):
        for name in _defines(statement):
            found[name].append(statement)
    return found


def _lines_behind(expression: ast.expr, definitions: dict[str, list[ast.stmt]], is_tensor: bool) -> list[int]:
    """Its own line if it computes anything, and then the assignments that it reads, the nearest first."""

    def latest(name: str, line: int) -> list[ast.stmt]:
        return [each for each in definitions.get(name, ()) if each.lineno < line][-1:]

    lines = [expression.lineno] * (
        _computes(expression) or (is_tensor and not isinstance(expression, ast.Name))
    )
    waiting: list[ast.expr | ast.stmt] = [expression]
    for _ in range(DEPTH):
        waiting = [
            each for node in waiting for name in _names(node, ast.Load) for each in latest(name, node.lineno)
        ]
        lines += [node.lineno for node in waiting if is_tensor or _computes(node)]
    return list(dict.fromkeys(lines))


@functools.lru_cache(maxsize=256)
def _read(file: str, line: int, parameters: tuple[str, ...], tensors: tuple[str, ...]) -> CallSite:
    def spans(node: ast.AST) -> bool:
        return getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0)

    nodes = list(filter(spans, ast.walk(ast.parse("".join(linecache.getlines(file))))))
    calls = [each for each in nodes if isinstance(each, ast.Call) and isinstance(each.func, ast.Subscript)]
    functions = [each for each in nodes if isinstance(each, ast.FunctionDef)]
    if not calls or not functions:
        return CallSite(place_at(file, line))

    definitions = _definitions(functions[-1])

    def behind(expression: ast.expr, is_tensor: bool = False) -> tuple[Place, ...]:
        return tuple(place_at(file, each) for each in _lines_behind(expression, definitions, is_tensor))

    call = calls[-1]
    given = dict(zip(parameters, call.args, strict=False)) | {
        each.arg or "": each.value for each in call.keywords
    }
    grid = behind(call.func.slice)  # type: ignore[attr-defined]
    return CallSite(
        place_at(file, line), grid, {name: behind(each, name in tensors) for name, each in given.items()}
    )


def current(parameters: list[str], tensors: Iterable[str]) -> CallSite:
    frame = sys._getframe().f_back
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING:
        frame = frame.f_back
    return (
        _read(frame.f_code.co_filename, frame.f_lineno, tuple(parameters), tuple(tensors))
        if frame
        else CallSite()
    )
