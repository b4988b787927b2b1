"""Results as sentences, for a notebook's answer and conclusions."""

from normlab.report.cause_sentences import (
    both_faults,
    drops,
    first_stage,
    lost_weight,
    lucky_pass,
    remedies,
    root_cause,
    safe_casts,
    still_dropped,
    swallowed_error,
    training,
)
from normlab.report.release_sentences import map_advice, map_answer
from normlab.report.sentences import (
    compiling,
    outcome,
    output_statistics,
    precision,
    rounding,
    specimens,
    verdicts,
)
from normlab.report.speed_sentences import call_cost, real_shapes, speed

__all__ = [
    "both_faults",
    "call_cost",
    "compiling",
    "drops",
    "first_stage",
    "lost_weight",
    "lucky_pass",
    "map_advice",
    "map_answer",
    "outcome",
    "output_statistics",
    "precision",
    "real_shapes",
    "remedies",
    "root_cause",
    "rounding",
    "safe_casts",
    "specimens",
    "speed",
    "still_dropped",
    "swallowed_error",
    "training",
    "verdicts",
]
