"""Results as sentences, for a notebook's answer and conclusions."""

from normlab.show.release_sentences import map_advice, map_answer
from normlab.show.sentences import (
    compiling,
    outcome,
    output_statistics,
    precision,
    rounding,
    specimens,
    verdicts,
)
from normlab.show.speed_sentences import call_cost, speed

__all__ = [
    "call_cost",
    "compiling",
    "map_advice",
    "map_answer",
    "outcome",
    "output_statistics",
    "precision",
    "rounding",
    "specimens",
    "speed",
    "verdicts",
]
