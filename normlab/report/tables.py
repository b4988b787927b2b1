"""The standard views of measurements."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

import pandas as pd

from normlab.core.cases import NORMS
from normlab.core.measurement import VERDICTS, Measurement, Role
from normlab.report import wording
from normlab.report.display import cell_text
from normlab.report.records import CASE_KEYS, case_record

MOST_COLUMNS = 8
_ALWAYS = ("target", "mode", "dtype")


def _telling_keys(frame: pd.DataFrame) -> list[str]:
    return [key for key in CASE_KEYS if key in _ALWAYS or frame[key].map(str).nunique() > 1]


def _error(row: Any) -> str:
    """As a multiple of its limit, so that a larger figure is worse in any dtype and tensor."""
    if row.nan or row.inf:
        return "NaN" if row.nan else "infinite"
    largest = f"off by {cell_text(float(row.max_abs))}"
    if pd.notna(row.error_ratio) and pd.notna(row.limit_ratio) and row.limit_ratio:
        share = float(row.error_ratio / row.limit_ratio)
        if (share > 1) == (row.verdict == "wrong"):
            digits = 3 if 0.95 < share < 1.05 else 2
            is_understated = (
                1 < share <= wording.SLIGHT_EXCESS and wording.grade(row._asdict()) != wording.SLIGHT
            )
            return f"{cell_text(float(f'{share:.{digits}g}'))}x limit" + f", {largest}" * is_understated
    return largest if row.max_abs else "exact"


def _verdict_cell(row: Any) -> str:
    if row.verdict == "unwritten":
        return row.verdict
    told = row.verdict if pd.isna(row.max_abs) else f"{row.verdict} ({_error(row)})"
    return ", ".join(filter(None, [told, wording.grade(row._asdict())]))


def summed_up(frame: pd.DataFrame) -> str:
    """One case's tensors that are not right, or else its first."""
    failing = frame[~frame.verdict.isin(["ok", "skipped"])]
    rows = (frame.head(1) if failing.empty else failing).itertuples()
    return "; ".join(f"{row.tensor}: {_verdict_cell(row)}" for row in rows)


def _folded(frame: pd.DataFrame) -> pd.DataFrame:
    """A model has too many tensors for a column each. Those of a kind share one, which shows the worst."""
    first_outputs = frame.tensor[frame.role == Role.OUTPUT].unique()[:2]
    kinds = frame.role.map(
        {Role.OUTPUT: "other outputs", Role.WRITTEN: "updated state", Role.GRADIENT: "gradients"}
    )
    frame = frame.assign(tensor=frame.tensor.where(frame.tensor.isin(first_outputs), kinds))
    gravity = frame.assign(
        gravity=frame.verdict.map(VERDICTS.index), error_ratio=frame.error_ratio.astype(float)
    )
    worst_first = gravity.sort_values(["gravity", "error_ratio"], ascending=False)
    keys = worst_first[[*CASE_KEYS, "tensor"]].map(str)
    return frame.loc[worst_first.index[~keys.duplicated()].sort_values()]


def verdicts(frame: pd.DataFrame) -> pd.DataFrame:
    """A row for each case: each tensor's verdict, with the size of its error in brackets."""
    if frame.empty:
        return frame
    frame = _folded(frame) if frame.tensor.nunique() > MOST_COLUMNS else frame
    rows = []
    keys = _telling_keys(frame)
    by_role = frame.sort_values("role", key=lambda roles: roles.map(list(Role).index), kind="stable")
    # An example's argument may be called `input` or `mode`, as a column is.
    columns = {name: f"`{name}`" if name in (*CASE_KEYS, "detail") else name for name in by_role.tensor}
    for _, group in frame.groupby([frame[key].map(str) for key in CASE_KEYS], sort=False):
        row = {key: group[key].iloc[0] for key in keys} | dict.fromkeys(columns.values(), "")
        row |= {columns[each.tensor]: _verdict_cell(each) for each in group.itertuples()}
        untold = group[~group.detail.str.startswith("error ratio") & (group.verdict != "unwritten")]
        breaks = [
            f"graph break: {reason}" for reason in group.graph_breaks.iloc[0][:1] if group.graphs.iloc[0]
        ]
        rows.append(row | {"detail": "; ".join(dict.fromkeys(filter(None, [*untold.detail, *breaks])))})
    table = pd.DataFrame(rows)
    if "shape" in keys and not frame.op.isin(NORMS).all():  # it need not be that of any tensor in the row
        table = table.rename(columns={"shape": "largest input"})
    return table.loc[:, (table != "").any()]


def _launches(names: tuple[str, ...]) -> tuple[str, ...]:
    own = tuple(name for name in names if not re.match(r"triton_[a-z]{3}_fused", name))
    return own if own == names else (*own, f"{len(names) - len(own)} of Inductor's own")


def evidence(measurements: Iterable[Measurement]) -> pd.DataFrame:
    rows = []
    for measurement in measurements:
        found = measurement.evidence
        floats = {
            f"{name}: {kind}"
            for types in found.scalar_types.values()
            for name, kind in types.items()
            if kind.startswith("fp")
        }
        rows.append(
            {key: case_record(measurement.case)[key] for key in _ALWAYS}
            | {
                measurement.case.output: measurement.first.verdict,
                "forward launches": _launches(found.forward_launches),
                "backward launches": _launches(found.backward_launches) if measurement.case.backward else "",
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
    before, after = (_body_of_call(measurement.evidence.programs[0]) for measurement in (kept, dropped))
    names = f"mode {kept.case.mode}", f"mode {dropped.case.mode}"
    return (
        "\n".join(difflib.unified_diff(before, after, *names, lineterm="", n=8))
        or "The programs are the same."
    )
