"""Reads YAML as nodes, which know their lines and keep each value as it was written."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from normlab.core.errors import UsageError

MAX_VALUES = 10_000  # in one list
MAX_CHARACTERS = 2**20  # in the whole file, with its aliases written out
_STANDARD = "tag:yaml.org,2002:"
_TYPED_TAGS = ("int", "float", "bool", "null")
_TUPLE_TAG = "python/tuple"  # yaml.dump writes it for a shape
_TAGS = (*_TYPED_TAGS, _TUPLE_TAG, "str", "seq", "map", "merge", "timestamp", "value")
_EXPONENT = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+")  # PyYAML takes 1e-5 for text


@contextmanager
def at(node: Node) -> Iterator[None]:
    """Gives an error the node's line, unless it has one."""
    try:
        yield
    except UsageError as error:
        if str(error).startswith("line "):
            raise
        raise UsageError(f"line {node.start_mark.line + 1}: {error}") from None


def _tag(node: Node) -> str:
    return node.tag.removeprefix(_STANDARD)


def _children(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [each for pair in node.value for each in pair]
    return node.value if isinstance(node, SequenceNode) else []


def _checked_size(node: Node, sizes: dict[Node, int | None]) -> int:
    """Its length with every alias written out. Each node is visited once, however many aliases it has."""
    if node not in sizes:
        sizes[node] = None
        own = 1 + len(node.value) if isinstance(node, ScalarNode) else 1
        sizes[node] = own + sum(_checked_size(child, sizes) for child in _children(node))
    size = sizes[node]
    with at(node):
        if _tag(node) not in _TAGS:
            raise UsageError(
                f"the tag {node.tag.replace(_STANDARD, '!!')[:60]!r} is not read; write the value"
            )
        if size is None:
            raise UsageError("this holds an alias of itself")
        if size > MAX_CHARACTERS:
            raise UsageError("with its aliases written out, this is larger than the limit of 1 MiB")
    return size


def _unseen_cause(error: yaml.MarkedYAMLError) -> str:
    """Characters that look like spaces, which YAML may notice only on a later line."""
    mark: Any = error.problem_mark
    for number, line in enumerate(mark.buffer.splitlines()[: mark.line + 1], 1):
        if found := re.search(r"^ *\t|:\xa0|^[ -]*\xa0", line):
            kind = "tab" if "\t" in found[0] else "no-break space"
            return f"; line {number} has a {kind} where YAML needs a plain space"
    return ""


def compose(text: bytes | str) -> Node | None:
    """What it returns is safe to walk, since a short file whose aliases make billions of nodes is refused."""
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise UsageError(f"line {line}: {problem}{_unseen_cause(error)}") from None
    except yaml.reader.ReaderError as error:
        line = len(text[: error.position + 1].splitlines())
        raise UsageError(f"line {line}: {error.reason}; save the file as UTF-8") from None
    if root:
        _checked_size(root, {})
    return root


def within(node: Node) -> set[Node]:
    return {node}.union(*map(within, _children(node)))


def text_of(node: Node) -> str:
    with at(node):
        if not isinstance(node, ScalarNode):
            raise UsageError("expected a name, not a list or a mapping")
    return str(node.value).strip()


def items(node: Node) -> list[Node]:
    with at(node):
        if not isinstance(node, SequenceNode) or not node.value:
            raise UsageError("expected a list of one or more items")
    return node.value


def pairs(node: Node | None, expected: Collection[str]) -> dict[str, tuple[Node, Node]]:
    """The key and the value for each name of a mapping. Its own names win over those that `<<` merges in."""
    if node is None or (isinstance(node, ScalarNode) and _tag(node) == "null"):
        return {}
    with at(node):
        if not isinstance(node, MappingNode):
            raise UsageError(f"expected lines of the form name: value, with names from {', '.join(expected)}")
    own: dict[str, tuple[Node, Node]] = {}
    merged: dict[str, tuple[Node, Node]] = {}
    for key, value in node.value:
        with at(key):
            if _tag(key) == "merge":
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    merged |= {
                        name: pair for name, pair in pairs(source, expected).items() if name not in merged
                    }
            elif text_of(key) in own:
                raise UsageError(f"{text_of(key)[:80]} is given twice")
            else:
                own[text_of(key)] = key, value
    return merged | own


def _converted(node: Node, convert: Any, budget: Iterator[int]) -> Any:
    if isinstance(node, MappingNode) or next(budget, None) is None:
        raise UsageError(f"expected a value, or a list of at most {MAX_VALUES:,}")
    if isinstance(node, ScalarNode):
        return convert(node)
    return [_converted(item, convert, budget) for item in node.value]


def as_written(node: Node) -> Any:
    """YAML would read 2.10 as 2.1, so scalars stay text until their parameter converts them."""
    return _converted(node, lambda scalar: scalar.value, iter(range(MAX_VALUES)))


def _typed_scalar(node: ScalarNode) -> Any:
    if node.style is None and _EXPONENT.fullmatch(node.value):
        return float(node.value)
    if _tag(node) not in _TYPED_TAGS:
        return node.value
    with suppress(ValueError, LookupError):
        return yaml.constructor.SafeConstructor().construct_object(node)
    raise UsageError(f"{node.value[:40]!r} cannot be read as {_tag(node)}; put it in quotes")


def as_typed(node: Node) -> Any:
    """Numbers, truth values and null as YAML reads them. All else is text, dates included."""
    return _converted(node, _typed_scalar, iter(range(MAX_VALUES)))
