"""Which torch and Liger releases are affected."""

import itertools
import sys
from typing import Any

import pandas as pd

from normlab.core.errors import UsageError
from normlab.params.parameters import parse
from normlab.session import environments
from normlab.session.releases import provide_liger
from normlab.session.session import shared_session
from normlab.show.progress import progress
from normlab.studies import version_map


def scan_versions(liger_versions: Any, torch_versions: Any = (), dtype: str = "bf16") -> pd.DataFrame:
    """A row for each cell of the map. By default it takes the installed torch, compiled and in replay."""
    ligers = version_map.chosen_releases(parse("liger_versions", liger_versions))
    torches = list(dict.fromkeys(map(environments.exact_release, parse("torch_versions", torch_versions))))
    dtype = parse("dtype", dtype)
    if torches:
        print(environments.download_notice(torches), flush=True)
        shared_session().close()  # one torch in memory at a time
        scans = [version_map.scan_torch(version, ligers, dtype) for version in torches]
    else:
        scans = [version_map.scan_installed(shared_session(), ligers, dtype)]
    total = len(ligers) * (len(torches) or 2)
    return pd.DataFrame(list(progress(itertools.chain(*scans), "releases", total=total, unit="cell")))


def affected_releases(cells: pd.DataFrame) -> list[str]:
    """The map in sentences. Torch releases with the same outcomes share one."""
    stacks: dict[str, list[str]] = {}
    for (torch, mode), row in cells.groupby(["torch", "mode"], sort=False):
        spans: dict[str, list[str]] = {}
        for outcome, group in itertools.groupby(row.itertuples(), key=lambda cell: cell.outcome):
            first, *rest = (cell.liger for cell in group)
            span = f"{first} to {rest[-1]}" if len(rest) > 2 else ", ".join([first, *rest])
            spans.setdefault(outcome, []).append(span)
        told = "; ".join(
            f"{outcome} in {', '.join(spans[outcome])}"
            for outcome in version_map.OUTCOMES
            if outcome in spans
        )
        stacks.setdefault(told, []).append(f"{torch} in replay" if mode == "replay" else str(torch))
    return [
        f"On torch {', '.join(torches)}, of the Liger releases tried: {text}."
        for text, torches in stacks.items()
    ]


def use_liger(version: str = "newest") -> str:
    """Makes that release the one that `import liger_kernel` finds in this process, and gives its number."""
    (number,) = version_map.chosen_releases([parse("liger", version)])
    folder = str(provide_liger(f"liger=={number}", use_installed=False)[1])
    imported = getattr(sys.modules.get("liger_kernel"), "__path__", [folder])[0]
    if not imported.startswith(folder):
        raise UsageError(f"another Liger is imported already; restart Python to use {number}")
    sys.path[:] = dict.fromkeys([folder, *sys.path])
    return number
