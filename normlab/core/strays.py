"""A memory access that leaves its tensor."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stray:
    kernel: str
    access: str  # "load" or "store"; an atomic counts as a store
    location: str  # file:line, in the user's own code
    source_line: str
