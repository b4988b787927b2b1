"""The lines with which a reproducer script gets hold of the user's code."""

from pathlib import Path

from normlab.core.privacy import public_path
from normlab.core.targets import locate


def _lines_for(variable: str, target: str, op: str) -> str:
    place, name = locate(target, op)
    if Path(place).name == "notebook_cell.py":
        return f"{Path(place).read_text()}\n{variable} = {name}"
    lines, first = [], name.partition(".")[0]
    if place.endswith(".py"):
        file = Path(public_path(place))
        in_package = Path(place).with_name("__init__.py").is_file()
        lines = [f"sys.path.insert(0, {'.' if in_package else str(file.parent)!r})"]
        place = ".".join(file.with_suffix("").parts) if in_package else file.stem
    if all(part.isidentifier() for part in place.split(".")):
        return "\n".join([*lines, f"from {place} import {first}", "", f"{variable} = {name}"])
    return "\n".join([*lines, f"{variable} = __import__({place!r}).{name}"])


def import_lines(targets: dict[str, str], op: str) -> str:
    """Source that binds each key, as a variable, to its target. It may use `sys` and `torch`."""
    return "\n".join(_lines_for(variable, target, op) for variable, target in targets.items())
