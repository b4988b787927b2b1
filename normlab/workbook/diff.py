"""What changed between two sets of results."""

import itertools
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from normlab.core.errors import UsageError
from normlab.core.measurement import FAULTY
from normlab.core.outcomes import CELL_DEFAULTS, SILENTLY_WRONG, Outcome
from normlab.report.display import cell_text
from normlab.report.records import CASE_KEYS
from normlab.workbook import data

COMPARED = "Compared"  # no change, but proof that the two had something in common
ERROR_NOISE = 2.0  # the order of a sum alone moves an fp32 error ratio this far
SPEED_NOISE = {"speed": 1.05, "calls": 1.5}  # the host's times vary far more than the GPU's
_BADNESS: dict[str, float] = {"ok": 0, "skipped": 1, "raised": 2} | dict.fromkeys(FAULTY, 3)
_BADNESS |= dict.fromkeys((Outcome.CORRECT, Outcome.NOT_COMPILED, Outcome.ABSENT), 0)
_BADNESS |= dict.fromkeys((Outcome.NOT_RUN, Outcome.ANALYSIS_FAILED), 2) | {Outcome.RAISED: 2.5}
_BADNESS |= dict.fromkeys((*SILENTLY_WRONG, Outcome.WRONG_IN_EAGER), 3)
_KEYS = {
    "measurements": (*CASE_KEYS, "tensor"),
    "findings": ("target", "kind"),
    "releases": ("torch", "mode", "liger", "op", "entry", "setting"),
    "speed": ("implementation", "dtype", "rows", "width", "pass"),
    "calls": ("implementation", "dtype", "rows", "width", "pass"),
}
Rows = dict[tuple[str, ...], dict[str, Any]]


@dataclass(frozen=True)
class Change:
    topic: str
    text: str
    is_regression: bool = False


def _keyed(content: dict[str, Any], part: str, renamed: dict[str, str]) -> Rows:
    def key(row: dict[str, Any]) -> tuple[str, ...]:
        return tuple(renamed.get(value, value) for value in (str(row.get(name)) for name in _KEYS[part]))

    rows: Rows = {}
    for saved in content.get(part, []):
        row = CELL_DEFAULTS | saved if part == "releases" else saved
        # Several findings may be of one kind. Their lines move with any edit, so they are only counted.
        severity = (str(row.get("severity")),) if part == "findings" else ()
        numbered = ((*key(row), *severity, str(number)) for number in itertools.count())
        rows[next(each for each in numbered if each not in rows)] = row
    return rows


def _named(row: dict[str, Any], part: str) -> str:
    hidden = ("op", "eps", "seed", "backward", "memory") if part == "measurements" else ()
    return ", ".join(filter(None, (cell_text(row.get(name)) for name in _KEYS[part] if name not in hidden)))


def _host_drift(was: Rows, now: Rows, key: tuple[str, ...]) -> float:
    """How the other implementations' times for the same call changed. A busy host slows them all."""
    others = (each for each in was.keys() & now.keys() if each != key and each[1:] == key[1:])
    times = ((was[each].get("microseconds"), now[each].get("microseconds")) for each in others)
    return statistics.median([after / before for before, after in times if before and after] or [1.0])


def _changed_row(part: str, was: dict[str, Any], now: dict[str, Any], drift: float) -> Iterator[Change]:
    name = _named(now, part)
    for field, topic in (("verdict", "Verdicts"), ("outcome", "Releases")):
        if was.get(field) != now.get(field):
            is_worse = _BADNESS.get(now.get(field, ""), 3) > _BADNESS.get(was.get(field, ""), 3)
            yield Change(topic, f"{name}: {was.get(field)} -> {now.get(field)}", is_worse)
            return
    before, after = was.get("error_ratio"), now.get("error_ratio")
    if (
        before
        and after
        and now["verdict"] != "unwritten"
        and max(after / before, before / after) > ERROR_NOISE
    ):
        yield Change("Error", f"{name}: error ratio {before:.3g} -> {after:.3g}", after > before)
    before, after = was.get("microseconds"), now.get("microseconds")
    if before and not after:
        yield Change("Speed", f"{name}: no longer timed, {now.get('not timed')}", True)
    if before and after:
        # It must have changed both in itself and beside the others.
        ratios = after / before, after / before / drift
        if min(ratios) > SPEED_NOISE[part] or max(ratios) < 1 / SPEED_NOISE[part]:
            yield Change("Speed", f"{name}: {before:.4g} -> {after:.4g} microseconds", after > before)


def _changed_run(old: dict[str, Any], new: dict[str, Any]) -> Iterator[Change]:
    # Where one target took another's place, as in an upgrade of Liger, the two are compared.
    before, after = ({str(row.get("target")) for row in side["measurements"]} for side in (old, new))
    gone, come = before - after, after - before
    renamed = {gone.pop(): come.pop()} if len(gone) == len(come) == 1 else {}
    for old_name, new_name in renamed.items():
        yield Change("Environment", f"target: {old_name} -> {new_name}")
    stacks = old.get("environment", {}), new.get("environment", {})
    for key in dict.fromkeys([*stacks[0], *stacks[1]]):
        if key != "memory_bytes" and stacks[0].get(key) != stacks[1].get(key):
            yield Change("Environment", f"{key}: {stacks[0].get(key)} -> {stacks[1].get(key)}")
    for part in _KEYS:
        was, now = _keyed(old, part, renamed), _keyed(new, part, {})
        if part == "findings":
            for key in (key for key in was | now if key not in was or key not in now):
                row = (was | now)[key]
                text = (
                    f"{'new' if key in now else 'gone'}: {row.get('kind')} in {row.get('target')} "
                    f"({row.get('severity')})"
                )
                yield Change("Findings", text, key in now and row.get("severity") == "fault")
            continue
        if part in SPEED_NOISE and stacks[0].get("device") != stacks[1].get("device"):
            continue  # another device's times say nothing about an upgrade
        for key in (key for key in now if key in was):
            drift = _host_drift(was, now, key) if part == "calls" else 1.0
            yield from _changed_row(part, was[key], now[key], drift)
        if part == "measurements":
            yield from _faults(new, part, (row for key, row in now.items() if key not in was))
        if shared := was.keys() & now.keys():
            yield Change(COMPARED, f"{len(shared)} rows of {part}")
        for side, count in (("old", len(was.keys() - now.keys())), ("new", len(now.keys() - was.keys()))):
            if count:
                text = f"{count} rows of {part} are only in the {side} results"
                yield Change("Not compared", text, is_regression=side == "old")


def _faults(content: dict[str, Any], part: str, rows: Iterable[dict[str, Any]]) -> Iterator[Change]:
    """Among rows that have nothing to be compared with."""
    for row in data.unplanted(content | {part: list(rows)}, part):
        if row.get("severity") == "fault":
            yield Change("Findings", f"new: {row['kind']} in {row['target']} (fault)", True)
        elif row.get("verdict") in FAULTY:
            yield Change("Verdicts", f"{_named(row, part)}: new, and {row['verdict']}", True)


def _new_run(name: str, content: dict[str, Any]) -> Iterator[Change]:
    for part in ("findings", "measurements"):
        yield from (
            replace(each, text=f"{name}: {each.text}") for each in _faults(content, part, content[part])
        )


def changes(old: Path, new: Path) -> list[Change]:
    before, after = data.documents(old), data.documents(new)
    if old.is_dir() != new.is_dir():
        raise UsageError("compare two results folders or two data files, not one of each")
    found = []
    listed = data.read(new / data.MANIFEST)["runs"] if new.is_dir() else []
    unfinished = {run["name"]: run for run in listed if run["status"] != "ok" or run.get("overdue")}
    for name, run in unfinished.items():
        state = run.get("error") or "the last render stopped before it"
        found.append(Change("Runs", f"{name} has no new result: {state}", name in before))
    for name in dict.fromkeys([*before, *after]):
        if not before.get(name) or not after.get(name):
            if name not in unfinished:
                text = f"{name} is only in the {'old' if before.get(name) else 'new'} results"
                found.append(Change("Not compared", text, is_regression=name in before))
                found += _new_run(name, after[name]) if after.get(name) else ()
            continue
        for change in _changed_run(before[name], after[name]):
            text = f"{name}: {change.text}" if name and change.topic != "Environment" else change.text
            found.append(Change(change.topic, text, change.is_regression))
    if not any(
        change.topic == COMPARED or (change.topic == "Runs" and change.is_regression) for change in found
    ):
        raise UsageError("nothing could be compared: the two have no run, target, case and tensor in common")
    return [change for change in dict.fromkeys(found) if change.topic != COMPARED]
