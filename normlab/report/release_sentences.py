"""The map of releases in words: who is affected, and what to do."""

import pandas as pd
from packaging.version import Version

from normlab.core.finding import listed
from normlab.core.outcomes import BROKEN_BY_COMPILING, FAULTS, LOSES_A_WEIGHT, SILENTLY_WRONG, Outcome
from normlab.report.overwriting import KEEP_THE_WEIGHTS
from normlab.report.release_map import CALL, completed, qualifier, spans, torch_names

KEEP_OUT = (
    "module.forward = torch.compiler.disable(module.forward) for a module, "
    "or f = torch.compiler.disable(f) for a function"
)
_ALL_RIGHT = "every result is right"
_UNSAFE = (*FAULTS, Outcome.UNEXAMINED, Outcome.NOT_RUN)
_HAPPENS = {
    Outcome.DROPPED: "compiling drops a kernel of",
    Outcome.OVERWRITTEN: "a compiled backward writes over the weight of",
    Outcome.AT_RISK: "a compiled backward may write over the weight of",
    Outcome.UNEXAMINED: "the weights were not examined after a failed analysis of",
    Outcome.WRONG: "compiling spoils the result of",
    Outcome.RAISED: "compiling raises for",
    Outcome.WRONG_IN_EAGER: "even eager is wrong for",
    Outcome.NOT_RUN: "there is no result for",
}
_CONSEQUENCES = {
    (Outcome.DROPPED, Outcome.WRONG): "compiling gives wrong results, with no error,",
    LOSES_A_WEIGHT: "a compiled backward can write over a layer's weight",
}


def _scope(table: pd.DataFrame) -> str:
    ops = table["op"].unique()
    if len(ops) > 2:
        return f"{len(ops)} ops"
    return listed(ops) + "'s module" * (set(table["entry"]) == {"module"})


def _releases(table: pd.DataFrame) -> str:
    count = table["liger"].nunique()
    return f"{count} Liger releases" if count > 1 else f"Liger {table['liger'].iloc[0]}"


def _releases_of_op(calls: pd.DataFrame, outcome: str) -> list[str]:
    by_qualifier: dict[str, list[str]] = {}
    for liger, whole in calls.groupby("liger", sort=False):
        if len(some := whole[whole["outcome"] == outcome]):
            by_qualifier.setdefault(qualifier(some, whole), []).append(str(liger))
    tried = list(calls["liger"].unique())
    return [spans(ligers, tried) + words for words, ligers in by_qualifier.items()]


def _what_happens(table: pd.DataFrame, outcome: Outcome) -> str:
    ops: dict[str, list[str]] = {}
    for op, calls in table.groupby("op", sort=False):
        if releases := ", and in ".join(_releases_of_op(calls, outcome)):
            ops.setdefault(releases, []).append(str(op))
    parts = [f"{listed(names)} in Liger {releases}" for releases, names in ops.items()]
    return f"{_HAPPENS[outcome]} {'; '.join(parts)}" if parts else ""


def affected_releases(cells: pd.DataFrame) -> list[str]:
    """The map in sentences. Torch releases with the same outcomes share one."""
    sentences: dict[tuple[str, str], list[str]] = {}
    cells = completed(cells)
    for stack, table in cells.groupby("stack", sort=False):
        happenings = filter(None, (_what_happens(table, outcome) for outcome in _HAPPENS))
        told = ". Also, ".join(happenings) or _ALL_RIGHT
        tried = f"{_scope(table)} tried in {_releases(table)}"
        sentences.setdefault((tried, told), []).append(str(stack))
    faults_first = sorted(sentences.items(), key=lambda pair: pair[0][1] == _ALL_RIGHT)
    return [
        f"On {torch_names(stacks, cells)}, with {tried}, {told}." for (tried, told), stacks in faults_first
    ]


def affected_table(cells: pd.DataFrame) -> tuple[list[str], list[list[str]]]:
    """Its header and rows. Torch releases that break an op in the same Liger releases share a row."""
    cells = completed(cells)
    stacks: dict[tuple[str, str, str], list[str]] = {}
    for (op, stack), calls in cells.groupby(["op", "stack"], sort=False):
        for outcome in _UNSAFE:
            if ligers := "; ".join(_releases_of_op(calls, outcome)):
                stacks.setdefault((str(op), ligers, outcome), []).append(str(stack))

    def where(op: str, outcome: str, names: list[str]) -> str:
        """A release with this outcome for another op would otherwise read as safe for this one."""
        alike = cells[(cells["outcome"] == outcome) & (cells["mode"] != "replay")]
        untried = set(alike["stack"]) - set(cells["stack"][cells["op"] == op])
        return torch_names(names, cells) + (
            f"; not tried on {torch_names(untried, cells)}" if untried else ""
        )

    rows = [
        [op, ligers, where(op, outcome, names), outcome] for (op, ligers, outcome), names in stacks.items()
    ]
    return ["op", "Liger releases", "on", "outcome"], rows


def _where_all_is_right(cells: pd.DataFrame) -> list[str]:
    sound = set(cells["stack"]) - set(cells[cells["outcome"].isin(_UNSAFE)]["stack"])
    return [f"on {torch_names(sound, cells)}, everything that was tried is right"] if sound else []


def _as_a_sentence(clauses: list[str]) -> str:
    told = "; ".join(clauses)
    return f"{told[:1].upper()}{told[1:]}."


def map_scope(cells: pd.DataFrame) -> list[str]:
    """What `affected_table` leaves unsaid: where all is right, and what was tried."""
    cells = completed(cells)
    stacks: dict[str, list[str]] = {}
    for stack, table in cells.groupby("stack", sort=False):
        stacks.setdefault(_scope(table), []).append(str(stack))
    narrower = [
        f"On {torch_names(names, cells)}, it has only {scope}."
        for scope, names in stacks.items()
        if scope != _scope(cells)
    ]
    all_right = [_as_a_sentence([clause]) for clause in _where_all_is_right(cells)]
    return [*all_right, f"The map has {_scope(cells)} in {_releases(cells)}.", *narrower]


def map_answer(cells: pd.DataFrame) -> str:
    """In one sentence, with the gravest outcome first."""
    cells = completed(cells)
    clauses = []
    for outcomes, happens in _CONSEQUENCES.items():
        if len(some := cells[cells["outcome"].isin(outcomes)]):
            ligers = f"{some['liger'].nunique()} of the {cells['liger'].nunique()} Liger releases tried"
            clauses.append(
                f"{happens} on {torch_names(some['stack'], cells)} ({listed(some['op'])}, across {ligers})"
            )
    for outcome in (Outcome.RAISED, Outcome.WRONG_IN_EAGER, Outcome.UNEXAMINED):
        if len(some := cells[cells["outcome"] == outcome]):
            clauses.append(f"{_HAPPENS[outcome]} {listed(some['op'])} on {torch_names(some['stack'], cells)}")
    if unknown := (cells["outcome"] == Outcome.NOT_RUN).sum():
        clauses.append(f"{unknown} of the {len(cells)} cells could not run")
    return _as_a_sentence(clauses + _where_all_is_right(cells))


def broken_ops(release: pd.DataFrame, outcomes: tuple[str, ...] = _UNSAFE) -> list[str]:
    """Of one Liger release under one torch."""
    return [
        f"{op}{qualifier(some, whole)}"
        for op, whole in release.groupby("op", sort=False)
        if len(some := whole[whole["outcome"].isin(outcomes)])
    ]


def _nearest(releases: dict[str, pd.DataFrame]) -> list[str]:
    """Those for which no other release gets the same calls right, and more."""
    right = {
        liger: set(
            release[~release["outcome"].isin((*_UNSAFE, Outcome.ABSENT))][CALL].itertuples(index=False)
        )
        for liger, release in releases.items()
    }
    return [liger for liger, calls in right.items() if not any(calls < other for other in right.values())]


def _choice_of_liger(table: pd.DataFrame) -> str:
    releases = {str(liger): release for liger, release in table.groupby("liger", sort=False)}
    tried = list(releases)
    if safe := [liger for liger, release in releases.items() if not broken_ops(release)]:
        which = "every Liger release tried" if safe == tried else f"Liger {spans(safe, tried)}"
        return f"you can use {which} for {_scope(table)}."
    by_loss: dict[str, list[str]] = {}
    for liger in _nearest(releases):
        by_loss.setdefault(listed(broken_ops(releases[liger])), []).append(liger)
    nearest = (
        f"{spans(ligers, tried)}, which you can use for all but {ops}" for ops, ligers in by_loss.items()
    )
    return f"no Liger release tried is safe for every op. Nearest are {'; '.join(nearest)}."


def workarounds(cells: pd.DataFrame) -> str:
    told = f"keep each broken op out of the compiler: {KEEP_OUT}."
    if cells["outcome"].isin(LOSES_A_WEIGHT).any():
        told += f" Where only a weight is at risk, it is enough to {KEEP_THE_WEIGHTS}."
    return told


def upgrade_advice(cells: pd.DataFrame) -> list[str]:
    """The oldest real torch that gets every spoiled call right, where no newer one has a fault."""
    cells, keys = completed(cells), ["liger", *CALL]
    spoiled = cells[cells["outcome"].isin(SILENTLY_WRONG)]
    real = cells[cells["stack"] != "replay"]
    cure = None
    for stack in sorted(real["stack"].unique(), key=Version, reverse=True):
        table = real[real["stack"] == stack]
        if table["outcome"].isin(_UNSAFE).any():
            break
        if set(spoiled[keys].itertuples(index=False)) <= set(table[keys].itertuples(index=False)):
            cure = stack
    told = [f"Move to torch {cure} or later: it is the oldest release here that gets all of these right."]
    told = told if cure and len(spoiled) else []
    if len(risky := real[real["outcome"].isin(LOSES_A_WEIGHT)]):
        told.append(f"Do not stop at {torch_names(risky['stack'], cells)}, where a weight can be lost.")
    return [" ".join(told)] if told else []


def map_advice(cells: pd.DataFrame) -> list[str]:
    """For each torch, the Liger releases that are safe. Then what to do for those who can't move."""
    cells = completed(cells)
    choices: dict[str, list[str]] = {}
    for stack, table in cells.groupby("stack", sort=False):
        untried = " The other ops were not tried there." * (table["op"].nunique() < cells["op"].nunique())
        choices.setdefault(_choice_of_liger(table) + untried, []).append(str(stack))
    advice = [f"On {torch_names(stacks, cells)}, {choice}" for choice, stacks in choices.items()]
    if not cells["outcome"].isin(BROKEN_BY_COMPILING).any():
        return advice
    return [*upgrade_advice(cells), *advice, f"If you can change neither release, {workarounds(cells)}"]
