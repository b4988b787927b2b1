"""How many one-line bugs `check` finds in Liger's kernels: python benchmarks/mutants.py [OP ...]

Each mutant is made mechanically, in a temporary copy of the op's file. Only lines that the example reaches
are changed. A mutant is found if it gets a fault that the unchanged op does not have. Survivors are listed,
since some are no bugs at all.
"""

import argparse
import ast
import copy
import importlib.util
import multiprocessing
import os
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import normlab as nl
from mutant_ops import OPS
from normlab.show.records import hardware

HERE = Path(__file__).resolve().parent
TAIL = """

import sys as _sys, types as _types
from mutant_ops import OPS as _OPS
_call, reference, example = _OPS[{op!r}]
_module = _types.SimpleNamespace(**globals())
def target(*given):
    return _call(_module, *given)
"""
SWAPS: dict[type, Any] = {ast.Lt: ast.LtE, ast.Add: ast.Sub, ast.Sub: ast.Add}


def changes(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Each kind of slip that this expression invites, with the expression after it."""
    new: Any = copy.deepcopy(node)
    called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    keywords = {each.arg: each for each in getattr(new, "keywords", ())}
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt):
        yield "bound", ast.Compare(node.left, [ast.LtE()], node.comparators)
    elif isinstance(node, ast.BinOp) and type(node.op) in SWAPS:
        yield "sign", ast.BinOp(node.left, SWAPS[type(node.op)](), node.right)
    elif (
        isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in ("n_cols", "hidden_size")
    ):
        yield "block for size", ast.Name("BLOCK_SIZE")
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and "stride" in node.id:
        yield "stride", ast.Name("BLOCK_SIZE")
    elif called.endswith(".contiguous"):
        yield "no copy", new.func.value
    elif called in ("triton.cdiv", "tl.cdiv"):
        yield "rounds down", ast.BinOp(new.args[0], ast.FloorDiv(), new.args[1])
    elif called == "math.ceil":
        yield "rounds down", ast.Call(ast.Name("int"), new.args, [])
    elif called == "tl.max":
        yield "no guard", ast.BinOp(new, ast.Mult(), ast.Constant(0.0))
    elif called in ("tl.load", "tl.store") and "mask" in keywords:
        kept = [each for each in new.keywords if each.arg not in ("mask", "other")]
        yield "no mask", ast.Call(new.func, new.args, kept)
        if "other" in keywords:
            keywords["other"].value = ast.Constant(1.0)
            yield "padding", new


def mutants(source: str, launched: set[str]) -> Iterator[tuple[str, int, str]]:
    """The kind, the line and the new source, for the kernels that are launched and for their callers."""
    lines = source.splitlines(keepends=True)
    for function in (each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.FunctionDef)):
        names = {each.id for each in ast.walk(function) if isinstance(each, ast.Name)}
        # A branch may be for a setting that the op is not called with.
        skipped = {
            id(node) for each in ast.walk(function) if isinstance(each, ast.If) for node in ast.walk(each)
        }
        is_reached = function.name in launched or names & launched
        for node in ast.walk(function) if is_reached else ():
            if id(node) in skipped or not isinstance(node, ast.expr):
                continue
            for kind, new in changes(node):
                if "BLOCK_SIZE" in ast.unparse(new) and not (
                    function.name in launched and "BLOCK_SIZE" in names
                ):
                    continue
                first, last = node.lineno - 1, (node.end_lineno or 0) - 1
                before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
                middle = f"{before}({ast.unparse(new)}){after}"
                yield kind, node.lineno, "".join([*lines[:first], middle, *lines[last + 1 :]])


def run(job: tuple[str, str, str]) -> dict[str, Any]:
    op, source, liger = job
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, f"{op}_mutant.py")
        paths = f"import sys; sys.path[:0] = {[liger, str(HERE)]!r}; "
        file.write_text(paths + source + TAIL.format(op=op))
        code: dict[str, Any] = {role: f"{file}:{role}" for role in ("reference", "example")}
        try:
            results = nl.check(f"{file}:target", modes="eager", **code)
        except nl.UsageError as error:
            return {"faults": {("no answer", str(error))}, "close": False, "launched": set(), "told": []}
        plain = results.one()
        return {
            "faults": {(each.kind, each.case.input.change) for each in results.faults},
            # `atol` is the least that would pass at assert_close's rtol, against the float64 result.
            "close": all(
                row.atol is not None and row.atol <= 1e-4 and not row.nan + row.inf
                for row in plain.tensors.values()
            ),
            "launched": set(plain.evidence.launches),
            "told": [f"{each.kind}: {each.summary}" for each in results.faults],
        }


def spread(found: list[tuple[str, int, str]], count: int, seed: int) -> list[tuple[str, int, str]]:
    """Takes the kinds in turn."""
    random.Random(seed).shuffle(found)
    turns = [[each[0] for each in found[:place]].count(mutant[0]) for place, mutant in enumerate(found)]
    return [found[place] for place in sorted(range(len(found)), key=turns.__getitem__)[:count]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=list(OPS))
    parser.add_argument("--each", type=int, default=8, help="mutants of each op")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ["NORMLAB_WORKERS"] = "1"
    nl.use_liger("newest")
    spec: Any = importlib.util.find_spec("liger_kernel")
    package = Path(spec.submodule_search_locations[0])
    sources = {op: (package / "ops" / f"{op}.py").read_text() for op in arguments.ops}
    print(hardware(nl.environment()), flush=True)
    with multiprocessing.get_context("spawn").Pool(len(os.sched_getaffinity(0))) as pool:
        jobs = [(op, source, str(package.parent)) for op, source in sources.items()]
        unchanged = dict(zip(sources, pool.map(run, jobs, 1), strict=True))
        chosen = []
        for op, seen in unchanged.items():
            print(
                f"{op}, unchanged:", *seen["told"] or seen["faults"] or ["no fault"], sep="\n  ", flush=True
            )
            picked = spread(list(mutants(sources[op], seen["launched"])), arguments.each, arguments.seed)
            chosen += [(op, *mutant) for mutant in picked]
        jobs = [(op, source, str(package.parent)) for op, _, _, source in chosen]
        by_check = by_closeness = 0
        for (op, kind, line, source), seen in zip(chosen, pool.imap(run, jobs), strict=True):
            is_found = bool(seen["faults"] - unchanged[op]["faults"])
            by_check, by_closeness = by_check + is_found, by_closeness + (not seen["close"])
            if not is_found:
                print(
                    f"Survived: {op}.py:{line}, {kind}: {source.splitlines()[line - 1].strip()}", flush=True
                )
    print(
        f"Of {len(chosen)} mutants, check found {by_check}, and assert_close on the example {by_closeness}."
    )
