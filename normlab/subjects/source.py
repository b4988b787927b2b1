"""The source of normlab's own plain functions, for scripts that must run without normlab."""

import ast
import inspect
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined


def source_in(file: Path, *names: str) -> str:
    """Without annotations, which would need imports of their own. No names stand for every definition."""
    definitions = {node.name: node for node in ast.parse(file.read_bytes()).body if hasattr(node, "name")}
    names = names or tuple(definitions)
    for node in (inner for name in names for inner in ast.walk(definitions[name])):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
    return "\n\n\n".join(ast.unparse(definitions[name]) for name in names)


def source_of(*definitions: Any) -> str:
    files = (Path(inspect.getfile(inspect.unwrap(each))) for each in definitions)
    return "\n\n\n".join(
        source_in(file, each.__name__) for file, each in zip(files, definitions, strict=True)
    )


def rendered(template: Path, **values: Any) -> str:
    loader = FileSystemLoader(template.parent)
    jinja = Environment(
        loader=loader,
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        lstrip_blocks=True,
    )
    jinja.filters["repr"] = repr
    return jinja.get_template(template.name).render(values)
