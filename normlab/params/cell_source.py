"""Finds the source that a live function was compiled from, in a file or in a notebook's cells."""

import ast
import dis
import functools
import linecache
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

from normlab.core.privacy import public_path


def running_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def executed_cells() -> list[str]:
    """The cells run so far, or the running script as one cell."""
    if shell := running_shell():
        return list(shell.history_manager.input_hist_parsed)
    script = getattr(sys.modules["__main__"], "__file__", "")
    return [Path(script).read_text()] if script.endswith(".py") else []


def statements_run() -> list[tuple[ast.stmt, str]]:
    """Each top-level statement of the cells run so far, or of the running script, with its text."""
    shell = running_shell()
    found = []
    for cell in shell.history_manager.input_hist_raw if shell else executed_cells():
        with suppress(SyntaxError, ValueError):
            lines = re.sub(r"(?m)^[%!].*", "", cell).splitlines()
            for statement in ast.parse("\n".join(lines)).body:
                first = min(each.lineno for each in [statement, *getattr(statement, "decorator_list", [])])
                text = "\n".join(lines[first - 1 : statement.end_lineno])
                is_alone = ";" not in text
                found.append((statement, text if is_alone else ast.unparse(statement)))
    return found


def file_name(code: CodeType) -> str:
    """The name to show. A cell's own name changes each time that it is run."""
    is_file = os.path.isfile(code.co_filename) and "/ipykernel_" not in code.co_filename
    return public_path(os.path.abspath(code.co_filename)) if is_file else "notebook_cell.py"


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _operands(code: CodeType) -> list[str]:
    """What the code does, less the details that depend on the statements compiled along with it."""
    steps = [step for part in nested_code(code) for step in dis.get_instructions(part)]
    steps = [step for step in steps if step.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP")]
    return [
        step.opname if step.arg is None or step.opcode in dis.hasjrel else repr(step.argval)
        for step in steps
        if not isinstance(step.argval, CodeType)
    ]


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> list[CodeType]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(nested_code(compile(text, "", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return []


def _magic_cells() -> Iterator[str]:
    """The bodies of cells under a magic such as %%time, which Python keeps no source for."""
    for cell in reversed(running_shell().history_manager.input_hist_raw if running_shell() else []):
        if cell.lstrip().startswith("%%"):
            yield "\n" + cell.lstrip().partition("\n")[2]


def source_of(code: CodeType) -> tuple[str, CodeType] | None:
    """The text of the file or cell, and the code as it lies there. None if that text is gone."""
    linecache.checkcache(code.co_filename)
    own = "".join(linecache.getlines(code.co_filename))
    is_rewritten = any("@pytest_ar" in part.co_names for part in nested_code(code))  # pytest's asserts
    operands = _operands(code)
    for text in [own] if own else _magic_cells():
        namesakes = [each for each in _compiled(text) if each.co_name == code.co_name]
        for each in sorted(namesakes, key=lambda each: abs(each.co_firstlineno - code.co_firstlineno)):
            if is_rewritten or _operands(each) == operands:
                return text, each
    return None
