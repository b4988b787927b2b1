"""Makes one-line slips in a file of Triton kernels, of the sorts that people make."""

import ast
import copy
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

SWAPS: dict[type, Any] = {ast.Add: ast.Sub, ast.Sub: ast.Add}
WRAPS = "32-bit offset"


@dataclass(frozen=True)
class Mutant:
    sort: str
    line: int
    source: str

    @property
    def code(self) -> str:
        return self.source.splitlines()[self.line - 1].strip()


def _of_a_call(node: Any) -> Iterator[tuple[str, ast.AST]]:
    called, keywords = ast.unparse(node.func), {each.arg: each for each in node.keywords}
    if called.endswith(".contiguous"):
        yield "no copy", node.func.value
    elif called.endswith(".to") and ast.unparse(node).endswith(("(tl.float32)", "(tl.int64)")):
        yield "no upcast" if "float32" in ast.unparse(node.args[0]) else WRAPS, node.func.value
    elif called in ("triton.cdiv", "tl.cdiv"):
        yield "rounds down", ast.BinOp(node.args[0], ast.FloorDiv(), node.args[1])
    elif called == "math.ceil":
        yield "rounds down", ast.Call(ast.Name("int"), node.args, [])
    elif called == "tl.max":
        yield "no guard", ast.BinOp(node, ast.Mult(), ast.Constant(0.0))
    elif called == "tl.atomic_add":
        yield "race", ast.Call(ast.parse("tl.store", mode="eval").body, node.args, [])
    elif called in ("tl.load", "tl.store") and "mask" in keywords:
        yield (
            "no mask",
            ast.Call(
                node.func, node.args, [each for each in node.keywords if each.arg not in ("mask", "other")]
            ),
        )
        if "other" in keywords:
            keywords["other"].value = ast.Constant(1.0)
            yield "padding", node


def _slips(node: Any, sizes: set[str], block: str | None) -> Iterator[tuple[str, ast.AST]]:
    """Each with the expression after it. `sizes` are the names that a mask compares with."""
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt):
        yield "bound", ast.Compare(node.left, [ast.LtE()], node.comparators)
    elif isinstance(node, ast.BinOp) and type(node.op) in SWAPS:
        yield "sign", ast.BinOp(node.left, SWAPS[type(node.op)](), node.right)
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        yield "lost factor", node.left
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and block:
        if node.id in sizes or "stride" in node.id:
            yield "block for size" if node.id in sizes else "block for stride", ast.Name(block)
    elif isinstance(node, ast.Call):
        yield from _of_a_call(copy.deepcopy(node))


def mutants(source: str, launched: set[str]) -> Iterator[Mutant]:
    """In the kernels that are launched and in their callers. A branch may be for another setting."""
    lines = source.splitlines(keepends=True)
    for function in (each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.FunctionDef)):
        nodes = [node for statement in function.body for node in ast.walk(statement)]
        skipped = {id(node) for each in nodes if isinstance(each, ast.If) for node in ast.walk(each)}
        if function.name not in launched and not launched & {getattr(each, "id", "") for each in nodes}:
            continue
        parameters = [each.arg for each in function.args.args if function.name in launched]
        block = next(
            (
                name
                for name in parameters
                if re.fullmatch(r"BLOCK_SIZE|B[A-Z]?", name) and f"arange(0, {name})" in source
            ),
            None,
        )
        sizes = {ast.unparse(each.comparators[0]) for each in nodes if isinstance(each, ast.Compare)} & set(
            parameters
        )
        for node in (each for each in nodes if isinstance(each, ast.expr) and id(each) not in skipped):
            for sort, new in _slips(node, sizes, block):
                first, last = node.lineno - 1, (node.end_lineno or 0) - 1
                before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
                changed = [*lines[:first], f"{before}({ast.unparse(new)}){after}", *lines[last + 1 :]]
                yield Mutant(sort, node.lineno, "".join(changed))


def spread(found: list[Mutant], count: int, seed: str) -> list[Mutant]:
    """A random choice that takes the sorts in turn."""
    random.Random(seed).shuffle(found)
    turns = [sum(each.sort == mutant.sort for each in found[:place]) for place, mutant in enumerate(found)]
    return [found[place] for place in sorted(range(len(found)), key=turns.__getitem__)[:count]]
