"""What can be varied in an example, and how much of that a check is asked to try."""

from dataclasses import dataclass, field

AXES = ("sizes", "values", "configs", "layouts", "calls")
# The changes to one tensor's values. subjects/example/varying.py makes them.
SCALES = {"times 64": 64.0, "times 4096": 4096.0, "over 1024": 2.0**-10}
OFFSETS = {"plus 100": 100.0, "minus 100": -100.0}
ZERO_ROW, CONSTANT_ROW = "with a row of zeros", "with a constant row"
REPEATED, MASKED = "with repeated values", "with -inf in most of a row"
SPARSE = "with zeros in most of a row"  # for probabilities, which then sum to 1 again
# For a tensor that has one value throughout, such as a new weight or an initial state.
UNEVEN, FLIPPED = "with uneven values", "with zeros and ones"
FIRST_INDEX = "with an index of 0"  # which a few random indices seldom have
CHANGES = (*SCALES, *OFFSETS, ZERO_ROW, CONSTANT_ROW, REPEATED, MASKED)


@dataclass(frozen=True)
class Space:
    sizes: dict[str, int] = field(default_factory=dict)  # by name, as the example has them
    innermost: tuple[str, ...] = ()  # those that are some tensor's last dimension
    changes: tuple[tuple[str, str], ...] = ()  # a tensor, and a change that stays within its domain
    numbers: dict[str, float] = field(default_factory=dict)  # the float arguments
    has_products: bool = False  # of matrices, for which a long dimension is costly


@dataclass(frozen=True)
class Trial:
    """The probes that had one value of one thing, such as `x.shape[1]` at 33."""

    varied: str
    value: str
    passed: int
    failed: int


@dataclass(frozen=True)
class Search:
    axes: tuple[str, ...] = AXES
    sizes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the only values to try for these
    effort: int = 1
