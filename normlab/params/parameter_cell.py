"""Reads a notebook's parameter cell, so that each parameter is written only there."""

from collections.abc import Collection
from difflib import get_close_matches

from normlab.core.errors import UsageError, unknown
from normlab.params import notebook

HEADING = "# Parameters:"  # how the cell starts, since a kernel is not told of tags
INJECTED_HEADING = "# Parameters\n"  # how papermill starts the cell that it adds


def _cell_and_later() -> list[notebook.Cell]:
    cells = notebook.cells()
    places = [place for place, cell in enumerate(cells) if cell.source.lstrip().startswith(HEADING)]
    return cells[places[-1] :] if places else []


def names() -> list[str]:
    return [name for cell in _cell_and_later()[:1] for name in cell.assignments]


def checked_names(known: Collection[str]) -> list[str]:
    """Refuses a name that is misspelt or written twice, and one that papermill passes in vain."""
    declared = names()
    if not declared:
        raise UsageError(f"run the parameter cell first; it is the one that starts with “{HEADING}”")
    for name in declared:
        if name not in known:
            hint = "".join(f" (did you mean {near}?)" for near in get_close_matches(name.lower(), known, 1))
            advice = f'if it is one of your own, say so with nl.parameters("{name}")'
            raise UsageError(f"unknown parameter {name!r}{hint}; {advice}")
        if declared.count(name) > 1:
            raise UsageError(f"the parameter cell sets {name} twice; keep one")
        if f"{name}s" in declared:
            raise UsageError(
                f"the parameter cell sets both {name} and {name}s; keep the one that it came with"
            )
    for cell in _cell_and_later()[1:2]:
        injected = cell.assignments if cell.source.startswith(INJECTED_HEADING) else []
        if strangers := [name for name in injected if name not in declared]:
            raise unknown("parameter", strangers[0], declared)
    return declared


def _holders(holder: type) -> list[str]:
    """The variables that hold what `parameters()` gave. With none, the notebook does not use this cell."""
    return [name for name, value in notebook.namespace().items() if type(value) is holder]


def state(holder: type) -> dict[str, str | None]:
    """What results depend on besides the cell that makes them: the parameters, and the kernel's cell."""
    values = {name: repr(notebook.namespace().get(name)) for name in names()} if _holders(holder) else {}
    return {**values, **notebook.chosen_sources()}


def unused(holder: type) -> list[str]:
    """The parameters that no other cell names, either bare or as an attribute of a `holder`."""
    holders = _holders(holder)
    cells = [cell for cell in notebook.cells() if not cell.source.lstrip().startswith("# Parameters")]
    used = {name for cell in cells for name in cell.names_read(holders)}
    return [name for name in names() if holders and name not in used]
