"""What the records of a data file must hold for normlab to read them. Any other key is left alone."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from normlab.core.errors import UsageError

MAX_MEBIBYTES = 256


@dataclass(frozen=True)
class Field:
    wanted: str
    accepts: Callable[[Any], bool]
    is_required: bool = True


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _is_file_name(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"[\w.+-]{0,240}", value, re.ASCII))


def _names_hardware(value: Any) -> bool:
    keys = ("device", "processor", "torch", "triton")
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in keys)


def _optional(field: Field) -> Field:
    return replace(field, is_required=False)


_TEXT = Field("text", lambda value: isinstance(value, str))
_NUMBER = Field("a number or null", lambda value: value is None or _is_number(value), is_required=False)
_RECORD = Field("a record", lambda value: isinstance(value, dict))
_RECORDS = Field("a list of records", lambda value: _is_list_of(value, dict))
_SENTENCES = Field("a list of sentences", lambda value: _is_list_of(value, str), is_required=False)
_SHAPE = Field("a list of sizes", lambda value: _is_list_of(value, int))

DOCUMENT = (
    {"environment": _optional(_RECORD), "measurements": _RECORDS, "findings": _RECORDS}
    | dict.fromkeys(("probes", "releases", "speed", "calls", "other_drops"), _optional(_RECORDS))
    | dict.fromkeys(("gaps", "calls_made", "conclusions"), _SENTENCES)
)
MANIFEST = {"runs": _RECORDS}
_MEASUREMENT = dict.fromkeys(("target", "mode", "dtype", "input", "tensor", "verdict"), _TEXT)
_MEASUREMENT |= {"shape": _SHAPE, "error_ratio": _NUMBER}
_FIELDS_IN = {
    "measurements": _MEASUREMENT,
    "probes": _MEASUREMENT,
    "findings": dict.fromkeys(("target", "kind", "severity"), _TEXT),
    "releases": {"outcome": _optional(_TEXT)},
    "other_drops": dict.fromkeys(("kernel", "torch", "device"), _TEXT),
    "speed": {"microseconds": _NUMBER},
    "calls": {"microseconds": _NUMBER},
    "runs": {
        "name": Field("the name of a run", _is_file_name),
        "status": _TEXT,
        "command": _TEXT,
        "environment": Field("a description of a machine", _names_hardware),
    },
}


def check(record: dict[str, Any], fields: dict[str, Field], place: str = "") -> None:
    for key, field in fields.items():
        if key not in record and field.is_required:
            raise UsageError(f"{place}{key} is missing")
        if key in record and not field.accepts(record[key]):
            raise UsageError(f"{place}{key} is not {field.wanted}")
        for number, inner in enumerate(record.get(key, []) if key in _FIELDS_IN else []):
            check(inner, _FIELDS_IN[key], f"{key}[{number}].")
