"""What can come of compiling one of Liger's ops. The values are saved in data files."""

from enum import StrEnum


class Outcome(StrEnum):
    DROPPED = "kernel dropped"
    OVERWRITTEN = "weight overwritten"  # seen in its values
    AT_RISK = "weight at risk"  # the compiler may write over it, by its own evidence
    WRONG = "wrong"  # only when compiled, with every launch present
    RAISED = "compile raised"
    NOT_RUN = "could not run"
    WRONG_IN_EAGER = "wrong in eager too"
    ANALYSIS_FAILED = "analysis failed"  # but the launch was kept, and the result is right
    UNEXAMINED = "analysis failed, compiled alone"  # how such a cell reads if it had no layers around it
    CORRECT = "correct"
    NOT_COMPILED = "correct, not compiled"
    ABSENT = "absent"


LOSES_A_WEIGHT = (Outcome.OVERWRITTEN, Outcome.AT_RISK)
SILENTLY_WRONG = (Outcome.DROPPED, *LOSES_A_WEIGHT, Outcome.WRONG)
BROKEN_BY_COMPILING = (*SILENTLY_WRONG, Outcome.RAISED)
FAULTS = (*BROKEN_BY_COMPILING, Outcome.WRONG_IN_EAGER)
# What a row means if it lacks these keys, as those of older data files do.
CELL_DEFAULTS = {"op": "layer_norm", "entry": "module", "setting": "", "pass": "", "location": "", "steps": 1}
