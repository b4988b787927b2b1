"""A function's source, with some lines marked and the reason beside each."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress

from normlab.core.tracing import Line
from normlab.report import display

SUSPECT, UNREACHED = ">", "?"
_COLOURS = {SUSPECT: "#fddbc7", UNREACHED: "#e4e4e4"}
LEGEND = f"{SUSPECT} marks a suspect line, and {UNREACHED} a path that no traced case took."
Marks = dict[int, list[tuple[str, str]]]  # by line: each sign, and its reason


def _function_around(line: Line, texts: Iterable[str]) -> tuple[int, tuple[str, ...]]:
    """Its first line's number, and its lines. A text that has been edited since no longer matches."""
    number = int(line.location.rpartition(":")[2])
    for text in texts:
        lines = text.split("\n")
        if not 0 < number <= len(lines) or lines[number - 1].strip() != line.code:
            continue
        with suppress(SyntaxError):
            functions = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef))
            for function in functions:
                if function.lineno <= number <= (function.end_lineno or 0):
                    return function.lineno, tuple(lines[function.lineno - 1 : function.end_lineno])
    return number, (line.code,)


def _listing(file: str, first: int, lines: tuple[str, ...], marks: Marks) -> display.Shown:
    rows = [(file, "")]
    for number, text in enumerate(lines, first):
        sign = marks[number][0][0] if marks[number] else " "
        rows.append((f"{sign} {number:4}  {text}", _COLOURS.get(sign, "")))
        indent = " " * (8 + len(text) - len(text.lstrip()))
        rows += [(f"{indent}^ {why}", _COLOURS[sign]) for sign, why in dict.fromkeys(marks[number])]
    return display.coloured_lines(rows)


def marked(
    suspects: Iterable[Line], unreached: Iterable[Line], texts_of: Callable[[str], list[str]]
) -> list[display.Shown]:
    """A listing for each function that has one of the lines. `texts_of` gives the texts of a file name."""
    functions: dict[tuple[str, int, tuple[str, ...]], Marks] = defaultdict(lambda: defaultdict(list))
    for sign, lines in ((SUSPECT, suspects), (UNREACHED, unreached)):
        for line in lines:
            file, _, number = line.location.rpartition(":")
            functions[file, *_function_around(line, texts_of(file))][int(number)].append((sign, line.why))
    return [_listing(*function, marks) for function, marks in functions.items()]
