"""The names of targets, and where their source lies."""

import ast
import functools
import hashlib
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path

from .errors import UsageError, unknown
from .privacy import public_path

FORMS = ("torch", "triton", "liger", "liger==VERSION", "cudnn", "package.module:name", "path/to/file.py:name")
_BUILT_IN = {
    "torch": {"layer_norm": "torch.nn:LayerNorm", "rms_norm": "torch.nn:RMSNorm"},
    "triton": {"layer_norm": "triton_layernorm:LayerNorm"},
    "cudnn": {"layer_norm": "normlab.run.cudnn_peer:layer_norm"},
    "liger": {
        "layer_norm": "liger_kernel.transformers.layer_norm:LigerLayerNorm",
        "rms_norm": "liger_kernel.transformers.rms_norm:LigerRMSNorm",
    },
}
VERSION = r"\d+(?:\.\d+){1,3}(?:(?:a|b|rc|\.post|\.dev)\d+)?"
_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"


def is_liger(target: str) -> bool:
    return bool(re.fullmatch(rf"liger(=={VERSION})?", target))


def locate(target: str, op: str = "layer_norm") -> tuple[str, str]:
    """The module or file that holds a target, and its name there."""
    family = "liger" if is_liger(target) else target
    if family in _BUILT_IN and op not in _BUILT_IN[family]:
        raise UsageError(f"target {target} has no {op}; choose from {', '.join(_BUILT_IN[family])}")
    place, _, name = (_BUILT_IN[family][op] if family in _BUILT_IN else target).rpartition(":")
    return place, name


def parse_target(text: str) -> str:
    """The target's canonical name. Nothing is imported."""
    compact = text.lower().replace(" ", "")
    if compact in _BUILT_IN or is_liger(compact):
        return compact
    if text.endswith(".py"):
        raise UsageError(f"name the function or class in the file too, as in {public_path(text)}:layer_norm")
    place, name = locate(text)
    if place.endswith(".py") and re.fullmatch(_DOTTED, name):
        file = Path(place).expanduser()
        if not file.is_file():
            raise UsageError(f"target file {public_path(place)!r} does not exist")
        return f"{file.resolve()}:{name}"
    if re.fullmatch(_DOTTED, place) and re.fullmatch(_DOTTED, name):
        if _package_path(place) is None:
            raise UsageError(f"target {text!r}: no package {place.partition('.')[0]!r} is installed")
        return text
    raise unknown("target", text, FORMS)


def public_name(target: str) -> str:
    place, _, name = target.rpartition(":")
    return f"{public_path(place)}:{name}" if place else target


def _package_path(module: str) -> Path | None:
    top = module.partition(".")[0]
    if Path(f"{top}.py").is_file():
        return Path(f"{top}.py")
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # __main__
        return None
    if spec is None:
        return Path(top) if Path(top).is_dir() else None
    return Path(next(iter(spec.submodule_search_locations or [spec.origin or top])))


def _with_neighbours(file: Path, seen: set[Path]) -> Iterator[Path]:
    """The file, and the modules beside it that it imports."""
    if file in seen or not file.is_file():
        return
    seen.add(file)
    yield file
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):
        return
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    for top in sorted({name.partition(".")[0] for name in names} - {""}):
        yield from _with_neighbours(file.with_name(f"{top}.py"), seen)
        yield from sorted(file.with_name(top).rglob("*.py"))


def fingerprint(target: str) -> str:
    """Changes when the target's source is edited."""
    place, _ = locate(target)
    if is_liger(target) or place.partition(".")[0] in ("torch", "normlab"):
        return ""
    root = Path(place) if place.endswith(".py") else _package_path(place)
    if root is None:
        return ""
    package = root.parent if (root.parent / "__init__.py").is_file() else root
    digest = hashlib.sha256()
    for file in sorted(package.rglob("*.py")) if package.is_dir() else _with_neighbours(root, set()):
        digest.update(file.read_bytes())
    return digest.hexdigest()


@functools.cache
def own_fingerprint(*stages: str) -> str:
    """Changes with normlab's own source, or with that of the stages named."""
    root = Path(__file__).parents[1]
    files = [file for stage in stages or [""] for file in sorted((root / stage).rglob("*"))]
    return hashlib.sha256(
        b"".join(f.read_bytes() for f in files if f.suffix in (".py", ".j2", ".css"))
    ).hexdigest()
