"""The standard views of measurements."""

import difflib
import re
from collections.abc import Iterable

import pandas as pd

from normlab.core.cases import TENSORS
from normlab.core.measurement import Measurement
from normlab.show.display import cell_text
from normlab.show.records import CASE_KEYS, case_record

_ALWAYS = ("target", "mode", "dtype")


def _telling_keys(frame: pd.DataFrame) -> list[str]:
    return [key for key in CASE_KEYS if key in _ALWAYS or frame[key].map(str).nunique() > 1]


def verdicts(frame: pd.DataFrame) -> pd.DataFrame:
    """A row for each case: each tensor's verdict, with its error ratio in brackets."""
    if frame.empty:
        return frame
    rows = []
    keys = _telling_keys(frame)
    for _, group in frame.groupby([frame[key].map(str) for key in CASE_KEYS], sort=False):
        row = {key: group[key].iloc[0] for key in keys} | dict.fromkeys(TENSORS, "")
        for seen in group.itertuples():
            has_ratio = seen.verdict != "unwritten" and pd.notna(seen.error_ratio)
            row[seen.tensor] = (
                f"{seen.verdict} ({cell_text(float(seen.error_ratio))})" if has_ratio else seen.verdict
            )
        untold = group[~group.detail.str.startswith("error ratio") & (group.verdict != "unwritten")]
        breaks = [
            f"graph break: {reason}" for reason in group.graph_breaks.iloc[0][:1] if group.graphs.iloc[0]
        ]
        rows.append(row | {"detail": "; ".join(dict.fromkeys(filter(None, [*untold.detail, *breaks])))})
    table = pd.DataFrame(rows)
    return table.loc[:, (table != "").any()]


def _launches(names: tuple[str, ...]) -> tuple[str, ...]:
    own = tuple(name for name in names if not re.match(r"triton_[a-z]{3}_fused", name))
    return own if own == names else (*own, f"{len(names) - len(own)} of Inductor's own")


def evidence(measurements: Iterable[Measurement]) -> pd.DataFrame:
    rows = []
    for seen in measurements:
        found = seen.evidence
        floats = {
            f"{name}: {kind}"
            for types in found.scalar_types.values()
            for name, kind in types.items()
            if kind.startswith("fp")
        }
        rows.append(
            {key: case_record(seen.case)[key] for key in _ALWAYS}
            | {
                "y": seen.tensors["y"].verdict,
                "forward launches": _launches(found.forward_launches),
                "backward launches": _launches(found.backward_launches) if seen.case.backward else "",
                "analysis failed at": tuple(failure.location for failure in found.analysis_failures),
                "float scalars": tuple(sorted(floats)),
                "graph breaks": found.graph_breaks,
            }
        )
    table = pd.DataFrame(rows)
    constant = [key for key in ("target", "dtype") if table[key].nunique() == 1]
    return table.loc[:, (table != "").any()].drop(columns=constant)


def _body_of_call(program: str) -> list[str]:
    """The statements that allocate and launch, without the checks and comments around them."""
    body = re.search(r"def call\((?:self, )?args\):\n(.*?\n +return [^\n]*)", program, re.DOTALL)
    lines = [line.strip() for line in body[1].splitlines()] if body else []
    return [line for line in lines if line and not line.startswith(("#", "assert_", "args.clear", "del "))]


def program_diff(kept: Measurement, dropped: Measurement) -> str:
    """The forward programs that Inductor generated for two cases, as a unified diff."""
    if not kept.evidence.programs or not dropped.evidence.programs:
        return "Inductor generated no program for one of the two cases."
    before, after = (_body_of_call(seen.evidence.programs[0]) for seen in (kept, dropped))
    names = f"mode {kept.case.mode}", f"mode {dropped.case.mode}"
    return (
        "\n".join(difflib.unified_diff(before, after, *names, lineterm="", n=8))
        or "The programs are the same."
    )
