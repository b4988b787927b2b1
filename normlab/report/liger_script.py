"""Writes a script for a cell of the map of releases, with nothing in it but torch and Liger."""

import ast
from pathlib import Path
from typing import Any

from normlab.core.cases import DTYPES, LigerCall
from normlab.core.outcomes import LOSES_A_WEIGHT, Outcome
from normlab.report.script_parts import comment_lines
from normlab.subjects.source import rendered, source_in

_CATALOGUE = Path(__file__).parents[1] / "subjects" / "liger.py"
_TEMPLATE = Path(__file__).with_name("templates") / "liger.py.j2"
LAST_OLD_TORCH = "2.10.0"  # what replay stands for
# The script has no float64 truth, so it shows only faults that are far beyond rounding.
TOLERANCES = {"bf16": 0.05, "fp16": 0.01, "fp32": 0.001}


def _needed(name: str, functions: dict[str, ast.FunctionDef]) -> list[str]:
    """The function, after those that it calls."""
    used = {node.id for node in ast.walk(functions[name]) if isinstance(node, ast.Name)} - {name}
    return [*(each for other in functions if other in used for each in _needed(other, functions)), name]


def title(cell: dict[str, Any]) -> str:
    setting = f" with {cell['setting']}" if cell["setting"] else ""
    torch = LAST_OLD_TORCH if cell["mode"] == "replay" else cell["torch"]
    return (
        f"Liger {cell['liger']}'s {cell['op']} {cell['entry']}{setting} on torch {torch}: {cell['outcome']}"
    )


def liger_script(cell: dict[str, Any]) -> str:
    statements = ast.parse(_CATALOGUE.read_bytes()).body
    functions = {node.name: node for node in statements if isinstance(node, ast.FunctionDef)}
    sizes = next(
        node.value for node in statements if isinstance(node, ast.Assign) and "ROWS" in ast.unparse(node)
    )
    call = LigerCall(cell["op"], cell["entry"], cell["setting"])
    is_replay = cell["mode"] == "replay"
    where = "a CPU, with Triton kernels interpreted" if cell["device"] == "cpu" else cell["device"]
    how = f"torch {cell['torch']}" + " with the kernel analysis of torch 2.10 put back" * is_replay
    paragraphs = [
        f"{title(cell)}, in {cell['pass']}. {cell['detail']}",
        f"Seen on {where}, under {how} and Triton {cell['triton']}.",
        "It needs a GPU. Without one: normlab emulate THIS_FILE",
    ]
    return rendered(
        _TEMPLATE,
        header=comment_lines(paragraphs),
        cell=cell,
        keywords=", ".join(f"{name}={value!r}" for name, value in call.keywords.items()),
        torch=LAST_OLD_TORCH if is_replay else cell["torch"],
        sizes=ast.unparse(sizes).strip("()"),
        source=source_in(_CATALOGUE, *dict.fromkeys(_needed(cell["op"], functions))),
        neighbours=source_in(_CATALOGUE.with_name("neighbours.py"), "between_layers", "with_layers"),
        donated=source_in(_CATALOGUE.with_name("neighbours.py"), "donated_storages")
        * (cell["outcome"] in LOSES_A_WEIGHT),
        dtype=DTYPES[cell["dtype"]],
        compiled=cell["outcome"] != Outcome.WRONG_IN_EAGER,
        no_grad="no_grad" in cell["pass"],
        tolerance=TOLERANCES[cell["dtype"]],
    )
