"""What a trace of a Triton kernel notes. report/lines.py says what each event means."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any


class What(StrEnum):
    # At an access.
    STRAY = "stray"
    RACE = "race"
    READS_UNWRITTEN = "reads-unwritten"
    STRIDED = "strided"
    WRAPS = "wraps"
    UNLOADED = "unloaded"
    UNSTORED = "unstored"
    WROTE = "wrote"
    # In arithmetic.
    NAN = "nan"
    INFINITY = "infinity"
    CLAMP = "clamp"
    FILLER = "filler"
    NARROW = "narrow"
    FACTOR = "factor"
    # The paths that were taken.
    EMPTY_GRID = "empty-grid"
    EMPTY_LOOP = "empty-loop"
    TAKEN = "taken"
    SKIPPED = "skipped"
    PARTIAL_MASK = "partial-mask"
    WHOLE_MASK = "whole-mask"
    REPEATED = "repeated"
    UNREPEATED = "unrepeated"


@dataclass(frozen=True)
class Place:
    location: str  # file:line
    code: str


@dataclass(frozen=True)
class Event:
    what: What
    place: Place
    kernel: str
    facts: tuple[tuple[str, Any], ...] = ()
    behind: tuple[tuple[str, Place], ...] = ()  # lines that lead to it, each with its part, such as "mask"
    is_confirmed: bool = False  # undoing it makes the result right

    def fact(self, name: str) -> Any:
        return dict(self.facts).get(name)

    @property
    def key(self) -> tuple[Any, ...]:
        """The same in another case."""
        return self.what, self.place.location, self.fact("tensor")


@dataclass(frozen=True)
class Line:
    location: str
    code: str
    why: str
