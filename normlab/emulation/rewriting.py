"""Turns a jitted function into Python that means what Triton's compiler takes it to mean.

Triton's own rewriting leaves loop counters as Python integers, gives `and`, `or`, `not`, `min` and `max`
their Python meaning on blocks, loses closures, and writes into the function's globals.
"""

import ast
import copy
import dis
import functools
import inspect
import linecache
import sys
import time
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

from normlab.core.privacy import public_path
from normlab.core.tracing import Place


class OutOfTime(Exception):
    """The deadline of a launch has passed."""


tracers: list[Any] = []  # empty, or the one that is told of each branch and loop


def _branch(test: Any, has_else: bool, numbers: Callable[[], Any]) -> bool:
    is_taken = bool(test)
    for tracer in tracers:
        tracer.branch(test, is_taken, has_else, numbers)
    return is_taken


def _assigned(value: Any) -> Any:
    if isinstance(value, tl.tensor):
        return value
    number = value.value if isinstance(value, tl.constexpr) else value
    return interpreter_semantic.to_tensor(number) if isinstance(number, int | float) else value


def _unpacked(values: Any) -> list[Any]:
    return [_assigned(value) for value in values]


def _logical(method: str, *operands: Callable[[], Any]) -> Any:
    """Constants short-circuit. Tensors combine lane by lane."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) == (method == "logical_or"):
            return value
    return functools.reduce(getattr(interpreter_semantic, method), tensors) if tensors else value


def _not(value: Any) -> Any:
    return interpreter_semantic.not_(value) if isinstance(value, tl.tensor) else not value


def _extreme(on_constants: Callable[..., Any], name: str, *values: Any, **options: Any) -> Any:
    if not any(isinstance(value, tl.tensor) for value in values):
        return on_constants(*values)
    return functools.reduce(functools.partial(getattr(tl, name), **options), values)


def device_range(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **hints: Any) -> Iterator[Any]:
    """Its parameters are those of tl.range."""
    limits = (0, arg1) if arg2 is None else (arg1, arg2)
    bounds = [interpreter_semantic.to_tensor(bound) for bound in (*limits, 1 if step is None else step)]
    is_wide = any(bound.dtype.int_bitwidth == 64 for bound in bounds)
    data, dtype = (np.int64, tl.int64) if is_wide else (np.int32, tl.int32)
    counters = (
        tl.tensor(TensorHandle(np.array([index], dtype=data), dtype), dtype) for index in range(*bounds)
    )
    return tracers[0].loop(bounds, counters) if tracers else counters


_HELPERS = {
    "_normlab_assigned": _assigned,
    "_normlab_unpacked": _unpacked,
    "_normlab_logical": _logical,
    "_normlab_branch": _branch,
    "_normlab_not": _not,
    "_normlab_range": device_range,
    "min": functools.partial(_extreme, min, "minimum"),
    "max": functools.partial(_extreme, max, "maximum"),
}


def _call(helper: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(f"_normlab_{helper}", ast.Load()), list(arguments), [])


class _AsCompiled(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        helper = "unpacked" if isinstance(node.targets[0], ast.Tuple) else "assigned"
        node.value = _call(helper, self.visit(node.value))
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        method = "logical_and" if isinstance(node.op, ast.And) else "logical_or"
        no_parameters = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(no_parameters, self.visit(value)) for value in node.values]
        return _call("logical", ast.Constant(method), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("not", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_If(self, node: ast.If) -> ast.AST:
        """A tracer also gets the numbers that the test compares with, as a function so that it may ask."""
        compared = [
            each for part in ast.walk(node.test) if isinstance(part, ast.Compare) for each in part.comparators
        ]
        numbers: list[ast.expr] = [
            copy.deepcopy(each) for each in compared if isinstance(each, ast.Constant | ast.Name)
        ]
        self.generic_visit(node)
        getter = ast.Lambda(ast.arguments([], [], None, [], [], None, []), ast.List(numbers, ast.Load()))
        node.test = _call("branch", node.test, ast.Constant(bool(node.orelse)), getter)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.Pass()  # it is compiled only in debug builds

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.iter, ast.Call) and getattr(node.iter.func, "id", None) == "range":
            node.iter = _call("range", *node.iter.args)
        node.body.insert(0, ast.Expr(_call("check_time")))
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        node.body.insert(0, ast.Expr(_call("check_time")))
        return node


@functools.lru_cache(maxsize=1024)
def _rewritten(function: Callable[..., Any], source: str) -> types.CodeType:
    lines, first = inspect.getsourcelines(function)
    decorator_lines = next(index for index, line in enumerate(lines) if line.lstrip().startswith("def "))
    tree = ast.fix_missing_locations(_AsCompiled().visit(ast.parse(source)))
    ast.increment_lineno(tree, first + decorator_lines - 1)
    module = compile(tree, function.__code__.co_filename, "exec", dont_inherit=True)
    codes = [constant for constant in module.co_consts if isinstance(constant, types.CodeType)]
    return codes[-1]


def as_python(jitted: Any, replacements: Mapping[int, Any], deadline: float) -> Callable[..., Any]:
    """`replacements` is keyed by identity, as kernels hold Triton's functions under names of their own."""

    def check_time() -> None:
        if time.process_time() > deadline:
            raise OutOfTime

    function = jitted.fn
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    visible = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
    namespace = _HELPERS | {name: replacements.get(id(value), value) for name, value in visible.items()}
    namespace["_normlab_check_time"] = check_time
    return types.FunctionType(_rewritten(function, jitted.src), namespace, argdefs=function.__defaults__)


def users_frame() -> tuple[types.FrameType | None, bool]:
    """The innermost one that is being interpreted outside Triton's own library, and whether it calls that."""
    frame, is_in_library = sys._getframe().f_back, False
    while frame is not None:
        if "_normlab_check_time" in frame.f_globals:
            if not frame.f_globals.get("__name__", "").startswith("triton."):
                break
            is_in_library = True
        frame = frame.f_back
    return frame, is_in_library


@functools.lru_cache(maxsize=4096)
def _drops_result(code: types.CodeType, offset: int) -> bool:
    return next(each for each in dis.get_instructions(code) if each.offset > offset).opname == "POP_TOP"


def is_result_unread() -> bool:
    """Whether the kernel's call that is now running is a statement of its own."""
    frame, is_in_library = users_frame()
    return frame is not None and not is_in_library and _drops_result(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=4096)
def place_at(file: str, line: int) -> Place:
    return Place(f"{public_path(file)}:{line}", linecache.getline(file, line).strip())


def users_place() -> Place:
    frame, _ = users_frame()
    return place_at(frame.f_code.co_filename, frame.f_lineno) if frame else Place("<unknown>:0", "")
