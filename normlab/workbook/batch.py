"""Reads a batch file into the runs that it asks for. Every error names its line."""

import ast
import itertools
import math
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nbformat
import yaml

from normlab.core.cases import shape_text
from normlab.core.errors import UsageError, unknown
from normlab.core.files import read_at_most
from normlab.core.privacy import public_path, scrub
from normlab.core.targets import locate
from normlab.params import paths
from normlab.params.parameters import PARSERS, parse, refuse_unknown
from normlab.params.values import flag, shapes
from normlab.workbook import yaml_nodes
from normlab.workbook.yaml_nodes import at, items, text_of

MAX_RUNS = 200
MAX_MEBIBYTES = 1
DEFAULT_TIMEOUT = 3600.0
RESERVED_NAMES = ("index", "readme", "normlab", "previous")


@dataclass(frozen=True)
class Run:
    name: str
    notebook: Path
    parameters: dict[str, Any]
    timeout: float = DEFAULT_TIMEOUT
    together: bool = False  # whether it may run beside other notebooks

    @property
    def folders(self) -> tuple[Path, Path]:
        """A path written in the notebook means the file beside it, as in JupyterLab, if there is one."""
        return self.notebook.parent, Path.cwd()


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


def _mapping(node: yaml.Node | None, keys: Collection[str]) -> dict[str, yaml.Node]:
    found = yaml_nodes.pairs(node, keys)
    for name, (key, _) in found.items():
        with at(key):
            refuse_unknown([name], list(keys))
    return {name: value for name, (_, value) in found.items()}


def _value(name: str, node: yaml.Node) -> Any:
    with at(node):
        return parse(name, yaml_nodes.as_written(node)) if name in PARSERS else yaml_nodes.as_typed(node)


def _find_notebook(name: str, folder: Path) -> Path:
    file = name if name.lower().endswith(".ipynb") else f"{name}.ipynb"
    with paths.searching(folder, own_notebooks()):
        if found := paths.find(file):
            return paths.named_with(found, (".ipynb",))
    known = {path.stem for place in (folder, own_notebooks()) for path in place.glob("*.ipynb")}
    raise unknown("notebook", name, sorted(known))


def _slug(name: str, value: Any) -> str:
    if name == "shape":
        value = tuple(map(shape_text, shapes(value)))
    parts = value if isinstance(value, tuple) else [value]
    text = "+".join(scrub(str(part)) for part in parts)
    return re.sub(r"[^\w.+]+", "-", text, flags=re.ASCII).strip("-")[-40:]


def _default_name(notebook: Path) -> str:
    name = _slug("name", notebook.stem).lstrip(".+-") or "notebook"
    return f"{name}-notebook" if name.lower() in RESERVED_NAMES else name


def _entry_runs(node: yaml.Node, folder: Path, room: int, timeout: float) -> list[Run]:
    is_bare = isinstance(node, yaml.ScalarNode)
    entry = (
        {"notebook": node}
        if is_bare
        else _mapping(node, ["notebook", "name", "parameters", "sweep", "timeout", "together"])
    )
    with at(entry.get("notebook", node)):
        if "notebook" not in entry:
            raise UsageError("this entry names no notebook")
        notebook = _find_notebook(text_of(entry["notebook"]), folder)
        declared = declared_parameters(notebook)
    with at(entry.get("name", node)):
        name = text_of(entry["name"]) if "name" in entry else _default_name(notebook)
        if not re.fullmatch(r"\w[\w.+-]{0,79}", name, re.ASCII) or name.lower() in RESERVED_NAMES:
            raise UsageError(
                f"{name[:80]!r} cannot name a run; use letters, digits, _ and -, but not "
                f"{', '.join(RESERVED_NAMES)}"
            )
    fixed = _mapping(entry.get("parameters"), declared)
    axes = {key: items(values) for key, values in _mapping(entry.get("sweep"), declared).items()}
    with at(entry.get("sweep", node)):
        if both := fixed.keys() & axes.keys():
            raise UsageError(f"{min(both)} is both fixed and swept")
        if (count := math.prod(map(len, axes.values()))) > room:
            raise UsageError(
                f"this makes {MAX_RUNS - room + count:,} runs, and a batch may have at most {MAX_RUNS}"
            )
    timeout = _value("timeout", entry["timeout"]) if "timeout" in entry else timeout
    with at(entry.get("together", node)):
        together = "together" in entry and flag(text_of(entry["together"]))
    with paths.searching(Path.cwd(), folder, notebook.parent):
        parameters = {key: _value(key, value) for key, value in fixed.items()}
        choices = [[(key, _value(key, item)) for item in axis] for key, axis in axes.items()]
    return [
        Run(
            "-".join([name, *(_slug(*choice) for choice in point)])[:200],
            notebook,
            parameters | dict(point),
            timeout,
            together,
        )
        for point in itertools.product(*choices)
    ]


def _top(root: yaml.Node | None) -> dict[str, yaml.Node]:
    """A key of any other name may hold anchors, provided that the batch uses one of them."""
    keys = ["notebooks", "timeout"]
    found = yaml_nodes.pairs(root, keys)
    top = {name: value for name, (_, value) in found.items() if name in keys}
    used = {node for value in top.values() for node in yaml_nodes.within(value)}
    for name, (key, value) in found.items():
        with at(key):
            if used.isdisjoint(yaml_nodes.within(value)):
                raise unknown("key", name, keys)
    if "notebooks" not in top:
        raise UsageError("line 1: there is no list called notebooks")
    return top


def _runs(text: bytes, folder: Path) -> list[Run]:
    top = _top(yaml_nodes.compose(text))
    timeout = _value("timeout", top["timeout"]) if "timeout" in top else DEFAULT_TIMEOUT
    runs: dict[str, Run] = {}
    for node in items(top["notebooks"]):
        for run in _entry_runs(node, folder, MAX_RUNS - len(runs), timeout):
            with at(node):
                if runs.setdefault(run.name.lower(), run) is not run:
                    raise UsageError(f"two runs are called {run.name}; give one a name of its own")
    return list(runs.values())


def read_batch(path: Path) -> list[Run]:
    if path.suffix.lower() == ".ipynb" and path.is_file():
        return [Run(_default_name(path), paths.named_with(path, (".ipynb",)), {})]
    try:
        text = read_at_most(path, MAX_MEBIBYTES)
    except UsageError as error:
        raise UsageError(f"{public_path(path)} cannot be read: {error}") from None
    try:
        return _runs(text, path.parent)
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
    with suppress(UsageError, RecursionError):
        node = yaml_nodes.compose(text)
        if node and isinstance(value := yaml_nodes.as_typed(node), int | float | list):
            return value
    return text


def overridden(runs: list[Run], overrides: dict[str, str]) -> list[Run]:
    """Each override goes to the notebooks that have such a parameter."""
    declared = {
        notebook: declared_parameters(notebook) for notebook in dict.fromkeys(run.notebook for run in runs)
    }
    refuse_unknown(overrides, {name: None for names in declared.values() for name in names})
    with paths.searching(Path.cwd(), *(notebook.parent for notebook in declared)):
        given = {
            name: parse(name, text) if name in PARSERS else _typed(text) for name, text in overrides.items()
        }
    changed = []
    for run in runs:
        parameters = run.parameters | {
            name: value for name, value in given.items() if name in declared[run.notebook]
        }
        effective = declared[run.notebook] | parameters
        with paths.searching(*run.folders):
            targets = parse("targets", effective.get("targets") or effective.get("target") or "torch")
        for target in targets:
            try:
                locate(target, effective.get("op") or "layer_norm")
            except UsageError as error:
                raise UsageError(f"run {run.name}: {error}, or give it other targets") from None
        together = run.together and parameters == run.parameters  # another value may need the whole machine
        changed.append(replace(run, parameters=parameters, together=together))
    return changed
