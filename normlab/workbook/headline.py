"""The first screen of an index: what is broken, why, who is affected and what to do."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from normlab.core.errors import UsageError
from normlab.core.finding import listed
from normlab.core.measurement import FAULTY
from normlab.core.outcomes import LOSES_A_WEIGHT, SILENTLY_WRONG, Outcome
from normlab.core.targets import is_liger
from normlab.report import sentences, wording
from normlab.report.cause_sentences import other_drops
from normlab.report.release_sentences import affected_table, map_advice, map_scope, upgrade_advice
from normlab.workbook import data

Record = dict[str, Any]
_FIRST_KINDS = {
    "kernel-dropped": -2,
    "weight-overwritten": -1,
    "analysis-failed": 1,
}  # the last spoils no result
_MAP_KEYS = {"torch", "mode", "liger", "outcome"}
_WHY_LOST = (
    "torch 2.11 takes it to write every tensor, so the weight that is saved for backward counts as an "
    "intermediate, whose memory may be reused."
)


@dataclass(frozen=True)
class ReleaseMap:
    cells: list[Record]
    page: str  # from the index's folder
    device: str

    @property
    def source_page(self) -> str:
        """What a README links to, since a code host does not render HTML files."""
        page = Path(self.page)
        return str(page.with_name("README.md") if page.parent.name else page.with_suffix(".ipynb"))

    @cached_property
    def affected(self) -> tuple[list[str], list[list[str]]]:
        return affected_table(pd.DataFrame(self.cells))

    @property
    def scope(self) -> list[str]:
        return map_scope(pd.DataFrame(self.cells))


@dataclass(frozen=True)
class Headline:
    what: str
    run: Record | None = None  # the one whose figure shows it
    why: str = ""
    who: list[str] = field(default_factory=list)
    remedy: str = ""
    releases: ReleaseMap | None = None  # its table of affected releases comes before `who`
    other_drops: str = ""  # kernels that lose their launch for another cause, also on a newer torch
    left_out: str = ""  # where `what` reports no fault


def _map_of(content: Record, page: str) -> list[ReleaseMap]:
    cells = content.get("releases")
    if not isinstance(cells, list) or not all(
        isinstance(each, dict) and set(each) >= _MAP_KEYS for each in cells
    ):
        return []
    return [ReleaseMap(cells, page, content["environment"]["device"])] if cells else []


def _runs_beside(folder: Path, table: str) -> list[tuple[Record, str]]:
    """The data and the page of each run that has this table, in the folders next to this one."""
    found = []
    for manifest in sorted(folder.parent.glob(f"*/{data.MANIFEST}")):
        with suppress(UsageError, KeyError, TypeError):  # another folder's damage is not this one's
            for run in data.read(manifest)["runs"] if manifest.parent != folder else []:
                # Only a map's runs had parameters to know them by before a run listed its tables.
                tables = run.get("tables", ["releases"] * ("torch_versions" in run["parameters"]))
                if run["status"] == "ok" and table in tables:
                    content = data.read(manifest.with_name(f"{run['name']}.json"))
                    found.append((content, f"../{manifest.parent.name}/{run['name']}.html"))
    return found


def _maps_beside(folder: Path) -> list[ReleaseMap]:
    return [each for content, page in _runs_beside(folder, "releases") for each in _map_of(content, page)]


def _other_drops(runs: list[Record], folder: Path) -> str:
    contents = [run["content"] for run in runs] + [each for each, _ in _runs_beside(folder, "other_drops")]
    return other_drops([row for content in contents for row in content.get("other_drops", [])])


def _own_maps(runs: list[Record]) -> list[ReleaseMap]:
    return [each for run in runs for each in _map_of(run["content"], f"{run['name']}.html")]


def _fullest(maps: list[ReleaseMap]) -> ReleaseMap | None:
    return max(maps, key=lambda each: len(each.cells), default=None)


def _why_dropped(exception: str, place: str) -> str:
    return (
        f"torch analyses each Triton kernel to learn which tensors it writes. That raises {exception} at "
        f"{place}, so {wording.OLD_TORCH} take the kernel to write nothing, and remove it as dead code."
    )


def _why(finding: Record) -> str:
    swallowed = finding.get("swallowed")
    if not swallowed or finding["kind"] != "kernel-dropped":
        return f"{finding['cause']} {finding['summary']}"
    return _why_dropped(swallowed["type"], f"{swallowed['code']} ({finding['location']})")


def _why_in_map(cells: list[Record]) -> str:
    spoiled = [cell for cell in cells if cell["outcome"] in SILENTLY_WRONG]
    failures = [
        (swallowed["type"], f"{swallowed['location']} in Liger {cell['liger']}")
        for cell in spoiled
        if cell["outcome"] in (Outcome.DROPPED, *LOSES_A_WEIGHT)
        if (swallowed := cell.get("swallowed"))
    ]
    if not failures:
        return ""
    exceptions, places = zip(*failures, strict=True)
    why = _why_dropped(listed(exceptions), f"lines such as {places[0]}")
    why += f" {_WHY_LOST}" * any(cell["outcome"] in LOSES_A_WEIGHT for cell in spoiled)
    if len(failures) == len(spoiled):
        return why
    return f"{why} That explains {len(failures)} of the {len(spoiled)} cells with a wrong result."


def _lost_weight_beside(dropped: Record, runs: list[Record]) -> tuple[Record, Record] | None:
    """The other consequence of the same failed analysis, with its environment."""
    found = (
        (each, run["environment"])
        for run in runs
        for each in data.unplanted(run["content"], "findings")
        if (dropped["kind"], each["kind"]) == ("kernel-dropped", "weight-overwritten")
        if (each["target"], each["location"]) == (dropped["target"], dropped["location"])
    )
    return max(found, key=lambda pair: pair[0].get("seen_in") == "values", default=None)


def _of_finding(finding: Record, run: Record, runs: list[Record], folder: Path) -> Headline:
    rows = [row for row in run["content"]["measurements"] if row["target"] == finding["target"]]
    in_liger = is_liger(finding["target"]) or (finding["location"] or "").startswith("liger_kernel/")
    is_mapped = in_liger and finding["kind"] in _FIRST_KINDS
    releases = _fullest(_own_maps(runs) + _maps_beside(folder)) if is_mapped else None
    faulty = [row for row in rows if row["verdict"] in FAULTY]
    seen_here = sentences.of_rows(faulty) or f"Users of {wording.name(finding['target'])}."
    who = releases.scope if releases else [seen_here]
    what, why = sentences.of_finding(finding, run["environment"]), _why(finding)
    if lost := _lost_weight_beside(finding, runs):
        what, why = f"{what} {sentences.of_finding(*lost)}", f"{why} {_WHY_LOST}"
    advice = upgrade_advice(pd.DataFrame(releases.cells)) if releases else []
    drops = _other_drops(runs, folder) if is_mapped else ""
    return Headline(what, run, why, who, " ".join([*advice, finding["remedy"]]), releases, drops)


def _of_measurements(runs: list[Record]) -> Headline:
    rows = [row for run in runs for row in data.unplanted(run["content"], "measurements")]
    for run in runs:
        if any(row["verdict"] in FAULTY for row in data.unplanted(run["content"], "measurements")):
            advice = "Run normlab check on each target that is wrong, which names the cause and its fix."
            return Headline(sentences.of_rows(rows), run, remedy=advice)
    gaps = list(dict.fromkeys(gap for run in runs for gap in run["content"].get("gaps", [])))
    return Headline(sentences.of_rows(rows), runs[0], left_out=sentences.first_gaps(gaps))


def _of_answer(answer: str, run: Record) -> Headline:
    releases = _fullest(_own_maps([run]))
    if not releases:
        return Headline(answer, run)
    who = [text for text in releases.scope if text.lower() not in answer.lower()]
    remedy = map_advice(pd.DataFrame(releases.cells))[0]
    return Headline(answer, run, _why_in_map(releases.cells), who, remedy, releases)


def headline(runs: list[Record], folder: Path) -> Headline:
    """It tells of the gravest fault. Each run holds its data file as `content`."""
    findings = [(each, run) for run in runs for each in data.unplanted(run["content"], "findings")]
    if faults := [pair for pair in findings if pair[0]["severity"] == "fault"]:
        finding, run = min(faults, key=lambda pair: _FIRST_KINDS.get(pair[0]["kind"], 0))
        return _of_finding(finding, run, runs, folder.resolve())
    if measured := [run for run in runs if data.unplanted(run["content"], "measurements")]:
        return _of_measurements(measured)
    for run in runs:
        if conclusions := run["content"].get("conclusions"):
            return _of_answer(conclusions[0], run)
    return Headline(f"There is no result from {listed((run['name'] for run in runs), most=3)}.")
