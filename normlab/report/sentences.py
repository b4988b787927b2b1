"""Results as sentences. Those that take rows work from a data file too."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from normlab.core.cases import NORMS
from normlab.core.finding import listed
from normlab.core.measurement import FAULTY, Measurement, Reason
from normlab.report import wording
from normlab.report.records import finding_record, measurement_records
from normlab.report.results import Results

Row = Mapping[str, Any]
MOST_GAPS = 2
_VERBS = {"wrong": "is wrong", "unwritten": "returns uninitialised memory"}


def _by(rows: Iterable[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return groups


def _each(rows: Iterable[Row], key: str) -> str:
    return listed((row[key] for row in rows), most=4)


def _modes(rows: Iterable[Row]) -> str:
    return listed(wording.mode(row["mode"]) for row in rows)


def _failing(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row["verdict"] not in ("ok", "skipped")]


def _rows(results: Iterable[Measurement]) -> list[dict[str, Any]]:
    return measurement_records(results)


def _failure(target: str, verdict: str, rows: list[Row]) -> str:
    grades = {wording.grade(row) for row in rows}
    how_bad = f" ({grades.pop()})" if verdict == "wrong" and len(grades) == 1 and all(grades) else ""
    what = f"{wording.name(target)} {_VERBS.get(verdict, verdict)} in {_each(rows, 'tensor')}{how_bad}"
    return wording.sentence(f"{what}, in some cases in {_each(rows, 'dtype')}, run in {_modes(rows)}")


def of_rows(rows: Sequence[Row]) -> str:
    """A sentence for each way that a target fails, and one for the targets that do not."""
    failures = _by(_failing(rows), "target", "verdict")
    told = [_failure(target, verdict, group) for (target, verdict), group in failures.items()]
    others = {key[0]: group for key, group in _by(rows, "target").items() if not _failing(group)}
    right = [name for name, group in others.items() if any(row["verdict"] == "ok" for row in group)]
    if right:
        verb = "has" if len(right) == 1 else "have"
        told.append(wording.sentence(f"{listed(map(wording.name, right))} {verb} no wrong result"))
    if unjudged := [name for name in others if name not in right]:
        told.append(f"Nothing of {listed(map(wording.name, unjudged))} could be judged.")
    return " ".join(told)


def verdicts(*results: Results) -> str:
    """Which targets are wrong, in which tensors, dtypes and modes, and which are not."""
    rows = [row for each in results for row in _rows(each)]
    is_torch_on_cpu = results[0].environment["device"] == "cpu" and ("torch",) in _by(
        _failing(rows), "target"
    )
    return of_rows(rows) + " PyTorch ran on a CPU here, and it has other kernels for a GPU." * is_torch_on_cpu


def precision(*results: Results) -> str:
    """In one sentence, which targets stay within their limits and where the others fail."""
    rows = [row for each in results for row in _rows(each)]
    right, told = [], []
    for (target,), own in _by(rows, "target").items():
        name = wording.name(target) + " on a CPU" * (
            target == "torch" and results[0].environment["device"] == "cpu"
        )
        if failing := _failing(own):
            told.append(
                f"{name} fails in {_each(failing, 'tensor')} on some {_each(failing, 'dtype')} inputs"
            )
        elif any(row["verdict"] == "ok" for row in own):
            right.append(name)
        else:
            told.append(f"{name} was not judged")
    if right:
        told.insert(
            0, f"{listed(right)} {'is' if len(right) == 1 else 'are'} within the limit in every case judged"
        )
    return f"For {wording.op_name(rows[0]['op'])}, {'; '.join(told)}."


def _spoiled_by(mode: str, rows: Sequence[Row]) -> set[tuple[Any, ...]]:
    """What is faulty in that mode, and not in eager."""
    faulty = _by((row for row in rows if row["verdict"] in FAULTY), "mode")
    there, in_eager = (_by(faulty.get((each,), []), "dtype", "tensor") for each in (mode, "eager"))
    return set(there) - set(in_eager)


def _kernel_of(finding: Row) -> str:
    name, op = wording.name(finding["target"]), finding["case"]["op"]
    if op in NORMS:
        return f"{name}'s {wording.op_name(op)} kernel"
    kernel = f"the kernel at {finding['location']}" if finding["location"] else "a kernel"
    return f"{kernel} from {name}'s {finding['module']}" if finding.get("module") else f"{kernel} from {name}"


def _dropped(finding: Row, environment: Row) -> str:
    case, kernel, installed = finding["case"], _kernel_of(finding), wording.torch_release(environment)
    release = wording.OLD_TORCH if case["mode"] == "replay" else installed
    return f"On {release}, compiling removes {kernel}, so its result is uninitialised memory."


def _lost_weight(finding: Row, environment: Row) -> str:
    release = wording.MENDED if finding["case"]["mode"] == "mended" else wording.torch_release(environment)
    fate = wording.weight_fate(finding.get("seen_in"))
    return f"With {release}, compiling keeps {_kernel_of(finding)}, but {fate}."


def of_finding(finding: Row, environment: Row) -> str:
    """What is broken, and for a dropped kernel on which torch."""
    if finding["kind"] == "kernel-dropped":
        return _dropped(finding, environment)
    if finding["kind"] == "weight-overwritten" and finding["location"]:
        return _lost_weight(finding, environment)
    place = finding.get("module") or finding.get("location")
    where = f", in {place}" if place else ""
    return wording.sentence(f"{wording.name(finding['target'])} has a fault: {finding['kind']}{where}")


def compiling(results: Results, target: str) -> str:
    """Whether compiling changes that target's result."""
    rows = _rows(results.where(target=target))
    for finding in results.faults:
        if finding.kind == "kernel-dropped" and target in (finding.case.target, finding.case.name):
            return f"Yes. {_dropped(finding_record(finding), results.environment)}"
    compiled = [row for row in rows if row["mode"] != "eager"]
    if any(_spoiled_by(mode, rows) for (mode,) in _by(compiled, "mode")):
        return f"Yes. {of_rows(rows)}"
    doubts = [row for row in compiled if row["verdict"] != "ok"]
    kept_out = [each for each in results.where(target=target) if each.because(Reason.NOT_COMPILED)]
    if doubts and len(doubts) == sum(len(each.because(Reason.NOT_COMPILED)) for each in kept_out):
        return f"No. {wording.name(target)} stays out of the compiler here, and its result is right."
    if doubts:
        first = doubts[0]
        why = f"the verdict in {wording.mode(first['mode'])} is {first['verdict']} ({first['detail']})"
        return f"This run cannot say: for {wording.name(first['target'])}, {why}."
    return f"No. The result of {wording.name(target)} is right in {_modes(compiled)}."


def first_gaps(gaps: Sequence[str]) -> str:
    """A sentence that reports no fault has to be followed by what was left out."""
    more = f"The details list {len(gaps) - MOST_GAPS} more that went unjudged." if gaps[MOST_GAPS:] else ""
    return " ".join(filter(None, [*gaps[:MOST_GAPS], more]))


def outcome(results: Results) -> str:
    """The answer of a check or an audit."""
    name = wording.name(results.measurements[0].case.name)
    kinds = list(dict.fromkeys(finding.kind for finding in results.faults))
    if results.planted:
        return f"The check finds the fault that was planted in {name} as a demonstration: {listed(kinds)}."
    if results.faults:
        first = of_finding(finding_record(results.faults[0]), results.environment)
        return f"{first} It also has {listed(kinds[1:])}." if kinds[1:] else first
    if results.unchecked:
        return f"There is no verdict on {name}. {results.unchecked}"
    return f"{results.verdict(name)} {first_gaps(results.gaps)}".strip()


def output_statistics(measurement: Measurement) -> str:
    case, output = measurement.case, measurement.first
    where = f"In {case.dtype}, in {wording.mode(case.mode)}, with fresh memory set to “{case.memory}”"
    if output.std is None:
        return f"{where}, the output has no statistics: its verdict is {output.verdict}."
    errors = f"is off by {output.max_abs:.3g} at most and {output.mean_abs:.3g} on average"
    return f"{where}, the output has standard deviation {output.std:.3g}, and {errors}."


def rounding(differences: pd.DataFrame, results: Results) -> str:
    """Whether the first row of `differences` is rounding, going by the error ratios of the same cases."""
    first, ratio = differences.iloc[0], results.table.error_ratio.max()
    if pd.isna(first.max_diff):
        return f"{first.pair}: one of them does not run here, so there is no difference to explain."
    meaning = "so this is rounding, and harmless" if ratio < 1.05 else "which is more than rounding explains"
    return (
        f"{first.pair}, in {first['dtype']}: {first.differing:.3%} of the elements differ, by at most "
        f"{first.max_diff:.3g}, at a value where the spacing is {first.spacing:.3g}. "
        f"The largest error ratio is {ratio:.2f}, {meaning}."
    )


def specimens(found: Mapping[str, Results]) -> str:
    """How many of these checks, each of the specimen of a kind, named that kind and no other fault."""

    def is_named(kind: str) -> bool:
        is_alone = all(finding.kind == kind for finding in found[kind].faults)
        return is_alone and kind in ["sound", *(finding.kind for finding in found[kind].findings)]

    missed = [kind for kind in found if not is_named(kind)]
    score = f"{len(found) - len(missed)} of {len(found)} specimens got their own kind and no other fault."
    return f"{score} Not shown here: {listed(missed)}." if missed else score * bool(found)
