"""Which torch and Liger releases are affected."""

import sys
from typing import Any

import pandas as pd
from packaging.version import Version

from normlab.core.cases import LigerCall
from normlab.core.errors import UsageError
from normlab.core.outcomes import FAULTS
from normlab.params.parameters import parse
from normlab.report.liger_script import liger_script, title
from normlab.report.progress import progress
from normlab.report.release_map import completed
from normlab.session import environments
from normlab.session.releases import provide_liger
from normlab.studies import version_map


def _real_releases(name: str, versions: Any) -> list[str]:
    return list(dict.fromkeys(map(environments.exact_release, parse(name, versions))))


def scan_versions(
    liger_versions: Any,
    torch_versions: Any = (),
    dtype: str = "bf16",
    ops: Any = None,
    layer_norm_torch_versions: Any = (),
) -> pd.DataFrame:
    """A row for each cell of the map. By default it takes the installed torch, compiled and in replay.

    Without `ops` it takes the LayerNorm module alone. Under `layer_norm_torch_versions`, only LayerNorm runs.
    """
    ligers = version_map.chosen_releases(parse("liger_versions", liger_versions))
    torches = _real_releases("torch_versions", torch_versions)
    further = _real_releases("layer_norm_torch_versions", layer_norm_torch_versions)
    dtype = parse("dtype", dtype)
    layer_norm = version_map.chosen_calls(["layer_norm"])
    calls = version_map.chosen_calls(parse("ops", ops)) if ops is not None else layer_norm[:1]
    real = dict.fromkeys(further, layer_norm) | dict.fromkeys(torches, calls)
    stacks: list[tuple[str | None, str, list[LigerCall]]] = []
    stacks += [] if torches else [(None, mode, calls) for mode in ("compiled", "replay")]
    stacks += [(version, "compiled", real[version]) for version in sorted(real, key=Version)]
    cells = [
        version_map.Cell(torch, mode, liger, call, dtype)
        for torch, mode, stack_calls in stacks
        for liger in ligers
        for call in stack_calls
    ]
    if real:
        print(environments.download_notice(list(real)), flush=True)
    print(version_map.time_notice(cells), flush=True)
    rows = dict(progress(version_map.scan(cells), "releases", total=len(cells), unit="cell"))
    return pd.DataFrame([rows[cell] for cell in cells])


def reproducers(cells: pd.DataFrame) -> pd.DataFrame:
    """A `title` and a `script` for each fault that is in the map's newest Liger or its newest torch."""
    cells = completed(cells)
    in_newest_liger = cells["liger"] == max(cells["liger"], key=Version)
    on_newest_torch = cells["stack"] == max(cells["torch"], key=Version)
    faults = cells[cells["outcome"].isin(FAULTS) & (in_newest_liger | on_newest_torch)]
    newest = faults.iloc[::-1].sort_values("entry", kind="stable").drop_duplicates(["op", "outcome"])
    records = [
        {str(key): value for key, value in cell.items()} for cell in newest.sort_index().to_dict("records")
    ]
    return pd.DataFrame([(title(cell), liger_script(cell)) for cell in records], columns=["title", "script"])


def use_liger(version: str = "newest") -> str:
    """Makes that release the one that `import liger_kernel` finds in this process, and gives its number."""
    (number,) = version_map.chosen_releases([parse("liger", version)])
    folder = str(provide_liger(f"liger=={number}", use_installed=False)[1])
    imported = getattr(sys.modules.get("liger_kernel"), "__path__", [folder])[0]
    if not imported.startswith(folder):
        raise UsageError(f"another Liger is imported already; restart Python to use {number}")
    sys.path[:] = dict.fromkeys([folder, *sys.path])
    return number
