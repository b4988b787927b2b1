"""The words that pages use for targets, releases and sizes of error."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

SPECIMEN_PREFIX = "layernorm_specimens."
OLD_TORCH = "torch 2.10 and older"  # the releases that replay stands for
MENDED = "the analysis of torch 2.11"
# They give a size and no cause: a wrong mask can cost as little as a lost digit does.
SLIGHT, GARBAGE = "near its limit", "garbage"
GARBAGE_SHARE = 0.1  # of the values' own size: past it, not even the first digit holds
SLIGHT_EXCESS = 10  # times the limit, which is one digit
GRADES_NOTE = (
    f"A wrong result is “{SLIGHT}” if it is within {SLIGHT_EXCESS} times the limit and no error exceeds a "
    f"tenth of the values' size. It is “{GARBAGE}” if the mean error does."
)
LIMIT_NOTE = (
    "In brackets is the RMS error over the most that rounding explains, so a larger figure is worse. "
    "“Off by” gives the largest error, where the RMS error understates it."
)
UNWRITTEN_NOTE = "“Unwritten” means that a result is whatever its memory held before."
_NAMES = {
    "triton": "our Triton kernel",
    "torch": "PyTorch",
    "liger": "Liger",
    "inductor": "Inductor",
    "cudnn": "cuDNN",
    "two-launch": "ours in two launches",
}
_OPS = {"layer_norm": "LayerNorm", "rms_norm": "RMSNorm"}


def name(target: str) -> str:
    """A target or an implementation, such as `triton (compiled)` or `liger==0.6.2`, as a reader knows it."""
    if target.startswith("notebook_cell.py:"):
        return target.partition(":")[2]
    if known := re.fullmatch(rf"({'|'.join(_NAMES)})(?:==([\w.]+))?( \(.+\))?", target):
        return " ".join(filter(None, [_NAMES[known[1]], known[2]])) + (known[3] or "")
    return target


def mode(mode: str) -> str:
    """Replay names its releases, or a reader would blame the torch that is installed."""
    return f"replay of {OLD_TORCH}" if mode == "replay" else mode


def op_name(op: str) -> str:
    return _OPS.get(op, op)


def torch_release(environment: Mapping[str, Any]) -> str:
    return f"torch {environment['torch'].partition('+')[0]}"


def weight_fate(seen_in: str | None) -> str:
    if seen_in == "values":
        return "its backward writes over the layer's weight, so every step after the first is wrong"
    return "the compiler's evidence shows that its backward may write over the layer's weight"


def sentence(text: str) -> str:
    """For text that starts with a `name`. A user's name for something keeps its case."""
    return re.sub(r"^our(?= )", "Our", text) + "."


def _number(row: Mapping[str, Any], key: str) -> float:
    return math.nan if row.get(key) is None else row[key]


def grade(row: Mapping[str, Any]) -> str:
    """How bad a measurement's row is: SLIGHT, GARBAGE, or "" for anything between and for no fault."""
    if row["verdict"] != "wrong":
        return GARBAGE if row["verdict"] == "unwritten" else ""
    bearable = GARBAGE_SHARE * math.hypot(_number(row, "mean"), _number(row, "std"))
    if row.get("nan") or row.get("inf") or _number(row, "mean_abs") > bearable:
        return GARBAGE
    is_near_limit = _number(row, "error_ratio") <= SLIGHT_EXCESS * _number(row, "limit_ratio")
    return SLIGHT if is_near_limit and _number(row, "max_abs") <= bearable else ""


def legend(rows: Sequence[Mapping[str, Any]]) -> str:
    """What a reader needs to know of a table of these rows' verdicts."""
    notes = [LIMIT_NOTE, *[UNWRITTEN_NOTE] * any(row["verdict"] == "unwritten" for row in rows)]
    if any(row["verdict"] == "wrong" and grade(row) for row in rows):
        notes.append(GRADES_NOTE)
    return " ".join(notes)
