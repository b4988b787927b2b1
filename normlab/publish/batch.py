"""Reads a batch file into the runs that it asks for. Every error names its line."""

import ast
import itertools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nbformat
import yaml

from normlab.core.cases import shape_text
from normlab.core.errors import UsageError, unknown
from normlab.core.privacy import public_path, scrub
from normlab.core.targets import locate
from normlab.params.parameters import PARSERS, parse, refuse_unknown
from normlab.params.values import shapes

MAX_RUNS = 200
MAX_BYTES = 2**20
MAX_VALUES = 10_000  # in one parameter; YAML's aliases can nest a short file into billions
DEFAULT_TIMEOUT = 3600.0
RESERVED_NAMES = ("index", "readme", "normlab", "previous")


@dataclass(frozen=True)
class Run:
    name: str
    notebook: Path
    parameters: dict[str, Any]
    timeout: float = DEFAULT_TIMEOUT


def own_notebooks() -> Path:
    checkout = Path(__file__).parents[2] / "notebooks"
    return checkout if (checkout / "batch.yaml").is_file() else checkout.with_name("normlab_notebooks")


def parameter_cells(notebook: Path) -> list[str]:
    cells = nbformat.read(notebook, as_version=4).cells
    return [cell.source for cell in cells if "parameters" in cell.metadata.get("tags", [])]


def declared_parameters(notebook: Path) -> dict[str, Any]:
    """The names in the cell tagged `parameters`, with their defaults where those are literals."""
    try:
        body = ast.parse("\n".join(parameter_cells(notebook))).body
    except Exception as error:
        raise UsageError(f"{notebook.name} cannot be read as a notebook: {str(error)[:80]}") from None
    declared = {}
    for statement in body:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            name = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            declared[ast.unparse(name)] = (
                statement.value.value if isinstance(statement.value, ast.Constant) else None
            )
    return declared


@contextmanager
def _at(node: yaml.Node) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(
            str(error) if str(error).startswith("line ") else f"line {node.start_mark.line + 1}: {error}"
        ) from None


def _mapping(node: yaml.Node | None, keys: Any) -> dict[str, yaml.Node]:
    if node is None or node.tag.endswith(":null"):
        return {}
    with _at(node):
        if not isinstance(node, yaml.MappingNode):
            raise UsageError(f"expected lines of the form name: value, with names from {', '.join(keys)}")
    found: dict[str, yaml.Node] = {}
    for key, value in node.value:
        with _at(key):
            name = str(key.value).strip()
            refuse_unknown([name], keys)
            if name in found:
                raise UsageError(f"{name} is given twice")
        found[name] = value
    return found


def _items(node: yaml.Node) -> list[yaml.Node]:
    with _at(node):
        if not isinstance(node, yaml.SequenceNode) or not node.value:
            raise UsageError("expected a list of one or more items")
    return node.value


def _as_written(node: yaml.Node, budget: Iterator[int]) -> Any:
    """YAML would read 2.10 as 2.1, so scalars stay text until their parameter converts them."""
    if isinstance(node, yaml.MappingNode) or next(budget, None) is None:
        raise UsageError(f"expected a value, or a list of at most {MAX_VALUES:,}")
    return (
        node.value
        if isinstance(node, yaml.ScalarNode)
        else [_as_written(item, budget) for item in node.value]
    )


def _value(name: str, node: yaml.Node) -> Any:
    with _at(node):
        written = _as_written(node, iter(range(MAX_VALUES)))
        return parse(name, written) if name in PARSERS else yaml.safe_load(yaml.serialize(node))


def _find_notebook(name: str, folder: Path) -> Path:
    file = name if name.endswith(".ipynb") else f"{name}.ipynb"
    for place in (folder, own_notebooks()):
        if (place / file).is_file():
            return (place / file).resolve()
    known = {path.stem for place in (folder, own_notebooks()) for path in place.glob("*.ipynb")}
    raise unknown("notebook", name, sorted(known))


def _slug(name: str, value: Any) -> str:
    text = (
        "+".join(map(shape_text, shapes(value)))
        if name == "shape"
        else "+".join(map(str, value))
        if isinstance(value, tuple)
        else str(value)
    )
    return re.sub(r"[^\w.+]+", "-", scrub(text), flags=re.ASCII).strip("-")[-40:]


def _entry_runs(node: yaml.Node, folder: Path, room: int, timeout: float) -> list[Run]:
    is_bare = isinstance(node, yaml.ScalarNode)
    entry = (
        {"notebook": node}
        if is_bare
        else _mapping(node, ["notebook", "name", "parameters", "sweep", "timeout"])
    )
    with _at(entry.get("notebook", node)):
        if "notebook" not in entry:
            raise UsageError("this entry names no notebook")
        notebook = _find_notebook(str(entry["notebook"].value).strip(), folder)
        declared = declared_parameters(notebook)
    with _at(entry.get("name", node)):
        name = str(entry["name"].value) if "name" in entry else _slug("name", notebook.stem)
        if not re.fullmatch(r"\w[\w.+-]{0,79}", name, re.ASCII) or name.lower() in RESERVED_NAMES:
            raise UsageError(
                f"{name[:80]!r} cannot name a run; use letters, digits, _ and -, but not "
                f"{', '.join(RESERVED_NAMES)}"
            )
    fixed = {key: _value(key, value) for key, value in _mapping(entry.get("parameters"), declared).items()}
    axes = {key: _items(values) for key, values in _mapping(entry.get("sweep"), declared).items()}
    with _at(entry.get("sweep", node)):
        if both := fixed.keys() & axes.keys():
            raise UsageError(f"{min(both)} is both fixed and swept")
        if (count := math.prod(map(len, axes.values()))) > room:
            raise UsageError(
                f"this makes {MAX_RUNS - room + count:,} runs, and a batch may have at most {MAX_RUNS}"
            )
    timeout = _value("timeout", entry["timeout"]) if "timeout" in entry else timeout
    choices = [[(key, _value(key, item)) for item in items] for key, items in axes.items()]
    return [
        Run(
            "-".join([name, *(_slug(*choice) for choice in point)])[:200],
            notebook,
            fixed | dict(point),
            timeout,
        )
        for point in itertools.product(*choices)
    ]


def _runs(text: bytes, folder: Path) -> list[Run]:
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"line {line}: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        line = text[: error.position].count(b"\n") + 1
        raise UsageError(f"line {line}: {error.reason}; save the file as UTF-8") from None
    top = _mapping(root, ["notebooks", "timeout"])
    if "notebooks" not in top:
        raise UsageError("line 1: there is no list called notebooks")
    timeout = _value("timeout", top["timeout"]) if "timeout" in top else DEFAULT_TIMEOUT
    runs: dict[str, Run] = {}
    for node in _items(top["notebooks"]):
        for run in _entry_runs(node, folder, MAX_RUNS - len(runs), timeout):
            with _at(node):
                if runs.setdefault(run.name.lower(), run) is not run:
                    raise UsageError(f"two runs are called {run.name}; give one a name of its own")
    return list(runs.values())


def read_batch(path: Path) -> list[Run]:
    if not path.is_file():
        raise UsageError(f"batch file {public_path(path)} does not exist")
    if path.suffix == ".ipynb":
        return [Run(_slug("name", path.stem), path.resolve(), {})]
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(f"batch file {path.name} is larger than the limit of 1 MiB")
    try:
        return _runs(path.read_bytes(), path.parent)
    except UsageError as error:
        raise UsageError(f"{path.name}, {error}") from None
    except RecursionError:
        raise UsageError(f"{path.name}: its lists are nested too deeply") from None


def selected(runs: list[Run], only: list[str]) -> list[Run]:
    """A name picks the run of that name, every run of that notebook, or the runs that start with it."""
    picked: set[str] = set()
    for name in (name.removesuffix(".ipynb") for name in only):
        exact = {run.name for run in runs if name in (run.name, run.notebook.stem)}
        loose = {
            run.name for run in runs if run.name.startswith(name) or run.notebook.stem.endswith(f"_{name}")
        }
        if not exact and not loose:
            raise unknown("run", name, [run.name for run in runs])
        picked |= exact or loose
    return [run for run in runs if run.name in picked or not only]


def _typed(text: str) -> Any:
    """For a parameter of the user's own: a number or a truth value where it reads as one."""
    with suppress(yaml.YAMLError):
        if isinstance(value := yaml.safe_load(text), int | float | list):
            return value
    return text


def overridden(runs: list[Run], overrides: dict[str, str]) -> list[Run]:
    """Each override goes to the notebooks that have such a parameter."""
    declared = {
        notebook: declared_parameters(notebook) for notebook in dict.fromkeys(run.notebook for run in runs)
    }
    refuse_unknown(overrides, {name: None for names in declared.values() for name in names})
    given = {name: parse(name, text) if name in PARSERS else _typed(text) for name, text in overrides.items()}
    changed = []
    for run in runs:
        parameters = run.parameters | {
            name: value for name, value in given.items() if name in declared[run.notebook]
        }
        effective = declared[run.notebook] | parameters
        for target in parse("targets", effective.get("targets") or effective.get("target") or "torch"):
            try:
                locate(target, effective.get("op") or "layer_norm")
            except UsageError as error:
                raise UsageError(f"run {run.name}: {error}, or give it other targets") from None
        changed.append(replace(run, parameters=parameters))
    return changed
