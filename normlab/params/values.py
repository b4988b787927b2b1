"""Reads values in every form that a command line, YAML or papermill may deliver them."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterable
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, TypeVar

from layernorm_specimens import SPECIMENS
from normlab.core.cases import DTYPES
from normlab.core.errors import UsageError, unknown
from normlab.core.privacy import public_path
from normlab.core.targets import VERSION, live_folder
from normlab.core.variety import AXES
from normlab.params import paths
from normlab.params.live import target_of
from normlab.params.targets import names_a_file, parse_target

T = TypeVar("T")
AUTO = "auto"
MAX_ELEMENTS = 2**32
MAX_WIDTH = 2**22
MAX_RANK = 8
GPT2_ACTIVATIONS = Path(__file__).with_name("gpt2.safetensors")
INPUT_SUFFIXES = (".safetensors", ".pt", ".pth", ".npy", ".npz")
MOST_COMMAS_IN_A_PATH = 8
OLDEST_TORCH = (2, 8)
_DTYPE_NAMES = {long: short for short, long in DTYPES.items()} | {"half": "fp16", "float": "fp32"}
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null", "~"))


def _bare(part: str) -> str:
    return part.strip().strip("'\"")


def _words(text: str, separators: str) -> list[str]:
    return list(filter(None, map(_bare, re.split(separators, text.strip().lstrip("[(").rstrip("])")))))


def _targets_in(text: str) -> list[str]:
    """Split at commas, but not at those in the path of a file that exists."""
    if names_a_file(text.strip()):
        return [text.strip()]
    parts, found = deque(text.strip().lstrip("[(").rstrip("])").split(",")), []
    while parts:
        joined = accumulate(islice(parts, MOST_COMMAS_IN_A_PATH + 1), "{},{}".format)
        count = next((count for count, path in enumerate(joined, 1) if names_a_file(_bare(path))), 1)
        found.append(_bare(",".join(parts.popleft() for _ in range(count))))
    return list(filter(None, found))


def _items(value: Any, separators: str) -> list[Any]:
    if _is_empty(value):
        return []
    if isinstance(value, list | tuple):
        return [item for inner in value for item in _items(inner, separators)]
    if not isinstance(value, str):
        return [value]
    return _targets_in(value) if separators == "," else _words(value, separators)


def several(
    parse: Callable[[Any], T], may_be_empty: bool = False, spaces: bool = True
) -> Callable[[Any], tuple[T, ...]]:
    """Without `spaces`, only commas separate the values, and they may be paths."""

    def parse_all(value: Any) -> tuple[T, ...]:
        parsed = tuple(dict.fromkeys(parse(item) for item in _items(value, r"[,\s]" if spaces else ",")))
        if not parsed and not may_be_empty:
            raise UsageError("at least one value is needed")
        return parsed

    return parse_all


def one_of(what: str, choices: Iterable[str]) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        by_spelling = {choice.replace("-", "_"): choice for choice in choices}
        spelling = str(value).strip().lower().replace("-", "_")
        if spelling not in by_spelling:
            raise unknown(what, value, choices)
        return by_spelling[spelling]

    return parse


def dtype(value: Any) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    return _DTYPE_NAMES.get(name) or one_of("dtype", DTYPES)(name)


def target(value: Any) -> str:
    return parse_target(value.strip() if isinstance(value, str) else target_of(value))


def whole(least: int, most: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if not re.fullmatch(r"[0-9]{1,19}", text := str(value).strip()) or not least <= int(text) <= most:
            raise UsageError(f"{text[:40]!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse


def axes(value: Any) -> tuple[str, ...]:
    names = several(one_of("thing to vary", (*AXES, "none")), may_be_empty=True)(value)
    if "none" in names and len(names) > 1:
        raise UsageError("none goes with nothing else")
    return tuple(name for name in names if name != "none")


def named_sizes(value: Any) -> dict[str, tuple[int, ...]]:
    if not isinstance(value, dict | None):
        raise UsageError(f"give a dict such as {{'width': [64, 128]}}, not {value!r:.40}")
    return {name: several(whole(1, MAX_WIDTH))(sizes) for name, sizes in (value or {}).items()}


def _one_shape(value: Any) -> tuple[int, ...]:
    sizes = [str(size) for size in _items(value, r"[,\sxX×]")]
    advice = "give whole sizes of 1 or more with the width last, such as 4,128,768 or 4x128x768"
    if not sizes or not all(re.fullmatch(r"0*[1-9][0-9]{0,18}", size) for size in sizes):
        raise UsageError(f"impossible shape {str(value)[:60]!r}; {advice}")
    parsed = tuple(map(int, sizes))
    if len(parsed) > MAX_RANK or math.prod(parsed) > MAX_ELEMENTS or parsed[-1] > MAX_WIDTH:
        limits = f"{MAX_RANK} dimensions, {MAX_ELEMENTS:,} elements and a width of {MAX_WIDTH:,}"
        raise UsageError(f"shape {str(value)[:60]} is too large; the limits are {limits}")
    return parsed


def shapes(value: Any) -> tuple[tuple[int, ...], ...]:
    """One shape, or several: [(4, 8), (2, 16)], "4x8, 2x16", "(4, 8), (2, 16)" or "4,8; 2,16"."""
    parts = [value]
    if isinstance(value, list | tuple):
        has_groups = any(
            isinstance(each, list | tuple) or re.search(r"\d\W*[,xX×]\W*\d", str(each)) for each in value
        )
        parts = list(value) if has_groups else parts
    elif isinstance(value, str) and len(groups := re.findall(r"[\[(][^][()]*[])]", value)) > 1:
        parts = groups if not re.search(r"\w", re.sub(r"[\[(][^][()]*[])]", "", value)) else parts
    elif isinstance(value, str) and re.search("[xX×]", value):
        parts = _items(re.sub(r"\s*([xX×])\s*", r"\1", value), r"[,;\s]")
        if len(parts) > 1 and not all(re.search("[xX×]", part) for part in parts):
            raise UsageError(
                f"shape {value[:60]!r} is ambiguous; write one as 4x128x768, and several as 4x8,2x16"
            )
    elif isinstance(value, str):
        parts = value.split(";")
    return tuple(dict.fromkeys(map(_one_shape, parts or [value])))


def shape(value: Any) -> tuple[int, ...] | tuple[tuple[int, ...], ...]:
    """A single shape as itself, and several as a tuple of them."""
    found = shapes(value)
    return found[0] if len(found) == 1 else found


def dtypes(value: Any) -> tuple[str, ...] | str:
    """AUTO leaves them to the input: those of an example or a captured file, and else all three."""
    return AUTO if isinstance(value, str) and value.strip().lower() == AUTO else several(dtype)(value)


def code(role: str) -> Callable[[Any], str]:
    """A reference or an example: a name as for a target, or the object itself."""

    def parse(value: Any) -> str:
        if isinstance(value, str) and ":" not in value and not live_folder(value):
            raise UsageError(
                f"{public_path(value)[:80]!r} names nothing; write FILE.py:NAME or package.module:NAME"
            )
        return parse_target(value.strip() if isinstance(value, str) else target_of(value, role))

    return parse


def positive(value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 < number < math.inf:
        raise UsageError(f"{str(value)[:40]!r} is not a positive number, such as 1e-5 or 30")
    return number


def flag(value: Any) -> bool:
    return _FLAGS[one_of("truth value", _FLAGS)(value)]


def version(value: Any) -> str:
    text = str(value).strip().lower()
    if isinstance(value, float) and re.fullmatch(r"\d+\.[1-3]", text):
        raise _ambiguous(text)
    if text != "newest" and not re.fullmatch(VERSION, text):
        raise UsageError(f"{text[:40]!r} is not a version; give one such as 0.6.2, or newest")
    return text


def exact_version(value: Any) -> str:
    if (text := version(value)) == "newest":
        raise UsageError("give the release's number, such as 0.6.2")
    return text


def torch_version(value: Any) -> str:
    text = version(value)
    if re.fullmatch(r"2\.[1-3]", text):
        raise _ambiguous(text)
    if text != "newest" and tuple(map(int, re.findall(r"\d+", text)[:2])) < OLDEST_TORCH:
        raise UsageError(f"torch {text} is too old; choose 2.8 or later")
    return text


def liger_version(value: Any) -> str:
    return "all" if str(value).strip().lower() == "all" else version(value)


def _ambiguous(text: str) -> UsageError:
    return UsageError(
        f"version {text} is ambiguous, since {text}0 read as a number becomes {text}; "
        f"""quote it, as "{text}0" in YAML or -r NAME {text}0 for papermill, or write {text}0.0"""
    )


def optional(parse: Callable[[Any], T]) -> Callable[[Any], T | None]:
    return lambda value: None if _is_empty(value) else parse(value)


def specimens(value: Any) -> tuple[str, ...]:
    kinds = several(one_of("specimen", ("all", *SPECIMENS)), may_be_empty=True)(value)
    return tuple(SPECIMENS) if "all" in kinds else kinds


def input_file(value: Any) -> str:
    name = str(value).strip()
    file = GPT2_ACTIVATIONS if name.lower() == "gpt2" else paths.find(name)
    named = paths.named_with(file, INPUT_SUFFIXES) if file else Path(name)
    if named.suffix.lower() not in INPUT_SUFFIXES:
        raise unknown("kind of input file", named.name, INPUT_SUFFIXES)
    if not file:
        raise UsageError(f"input file {public_path(name)!r} does not exist")
    return str(named)
