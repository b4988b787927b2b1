"""The lines with which a reproducer script gets hold of the user's code."""

import ast
import base64
import builtins
import itertools
import json
import re
import symtable
import zlib
from pathlib import Path
from typing import Any

from normlab.core.privacy import public_path
from normlab.core.targets import live_folder, locate
from normlab.params.imports import package_root

MAX_EMBEDDED_BYTES = 16 * 2**20
_PROVISIONAL_NAME = re.compile(r"\b(\w+?)__[0-9a-f]{8}__")
_DECODE = '''import base64
import zlib

import numpy


def _decoded(device, text):
    """The memory of a tensor, from its compressed bytes."""
    content = numpy.frombuffer(zlib.decompress(base64.urlsafe_b64decode(text)), numpy.uint8)
    return torch.tensor(content, device=device).untyped_storage()
'''


def _named_lines(variable: str, target: str, op: str) -> str:
    place, name = locate(target, op)
    lines, first = [], name.partition(".")[0]
    if place.endswith(".py"):
        file, root = Path(place), package_root(Path(place))
        parts = file.relative_to(root).with_suffix("").parts
        shown = Path(public_path(place)).parts
        lines = [f"sys.path.insert(0, {str(Path(*shown[: -len(parts)]))!r})"]
        place = ".".join(parts).removesuffix(".__init__")
    if all(part.isidentifier() for part in place.split(".")):
        rest = name.removeprefix(first)
        lines.append(f"from {place} import {first}" + f" as {variable}" * (first != variable))
        return "\n".join(lines + [f"{variable} = {variable}{rest}"] * bool(rest))
    return "\n".join([*lines, f"{variable} = __import__('importlib').import_module({place!r}).{name}"])


def _storage_lines(variable: str, source: dict[str, Any]) -> list[str]:
    name, storages = source["storage_list"], source["storages"]
    if sum(Path(file).stat().st_size for file, _ in storages) > MAX_EMBEDDED_BYTES:
        return [
            f"# The {variable}'s tensors are too large to embed. Save them beside this script with\n"
            f'#     from normlab.params.live import save_tensors; save_tensors({variable}, "{variable}.pt")\n'
            f'{name} = [each.untyped_storage() for each in torch.load("{variable}.pt")]'
        ]
    entries = ""
    for file, device in storages:
        text = base64.urlsafe_b64encode(zlib.compress(Path(file).read_bytes(), 1)).decode()
        entries += f'    _decoded("{device}", "{text}"),\n'
    return [_DECODE, f"{name} = [\n{entries}]"] if storages else []


def _with_final_names(source: str, taken: set[str]) -> str:
    """Each definition keeps its own name, unless that would hide or be hidden by something else."""
    taken = taken | {"sys", "torch"} | set(vars(builtins))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Name | ast.arg):
            taken.add(node.id if isinstance(node, ast.Name) else node.arg)
    names: dict[str, str] = {}
    for match in _PROVISIONAL_NAME.finditer(source):
        if match[0] not in names:
            choices = itertools.chain([match[1]], (f"{match[1]}_{number}" for number in itertools.count(2)))
            names[match[0]] = next(name for name in choices if name not in taken)
            taken.add(names[match[0]])
    return _PROVISIONAL_NAME.sub(lambda match: names[match[0]], source)


def _kept_apart(source: str, variable: str) -> str:
    """Gives new tags to the definitions of an object that was copied at another time than the others."""
    return re.sub(
        r"__[0-9a-f]{8}__", lambda tag: f"__{zlib.crc32((tag[0] + variable).encode()):08x}__", source
    )


def _live_lines(folders: dict[str, str], variables: set[str]) -> str:
    definitions: dict[str, str] = {}
    storage_lines, bindings = [], []
    for variable, folder in folders.items():
        source = json.loads(Path(folder, "source.json").read_text())
        if any(definitions.get(name, text) != text for name, text in source["definitions"].items()):
            source = json.loads(_kept_apart(json.dumps(source), variable))
        definitions |= source["definitions"]
        storage_lines += _storage_lines(variable, source)
        bindings.append(f"{variable} = {source['expression']}")
    imports = sorted(
        text for text in definitions.values() if text.startswith("import ") and text != "import torch"
    )
    statements = [text for text in definitions.values() if not text.startswith("import ")]
    parts = ["\n".join(imports), *dict.fromkeys(storage_lines), *statements, "\n".join(bindings)]
    return _with_final_names("\n\n".join(filter(None, parts)), variables)


def import_lines(targets: dict[str, str], op: str, rest_of_script: str = "") -> str:
    """Source that binds each key, as a variable, to its target. It may use `sys` and `torch`."""
    folders = {variable: folder for variable, target in targets.items() if (folder := live_folder(target))}
    parts = [
        _named_lines(variable, target, op) for variable, target in targets.items() if variable not in folders
    ]
    # The script's own globals must not overwrite one of the user's.
    taken = set(symtable.symtable(rest_of_script, "script", "exec").get_identifiers()) | set(targets)
    return "\n".join(parts + ([_live_lines(folders, taken)] if folders else []))
