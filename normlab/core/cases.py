"""What to run: a target, a mode, a dtype, a shape and a recipe for the input."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from normlab.core.targets import public_name

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
OPS = ("layer_norm", "rms_norm")
TENSORS = ("y", "dx", "dw", "db")
MEMORIES = ("poison", "zeros", "garbage", "freed result")
REPORT_SHAPE = (4, 128, 768)


@dataclass(frozen=True)
class Recipe:
    """How the input is made. The default is unit normal x, weight, bias and upstream gradient."""

    mean: float = 0.0
    scale: float = 1.0
    outliers: float = 0.0  # added to the first, middle and last channel
    centred: bool = False  # each row's own mean is taken off
    constant_row: bool = False  # the first row holds `mean` throughout
    zero_weight: bool = False  # every other weight is exactly 0
    unit_parameters: bool = False  # weight 1 and bias 0, as in a new module
    rounded_to: str | None = None  # values that this dtype can hold, whatever the case's dtype
    layout: str | None = None  # an operand and how it lies in memory, such as "x transposed"
    file: str | None = None  # captured activations
    layer: str | None = None  # which of the file's layers

    def __str__(self) -> str:
        parts = []
        for item in fields(self):
            value, words = getattr(self, item.name), item.name.replace("_", " ")
            if value == item.default:
                continue
            if item.name in ("layout", "file", "layer"):
                parts.append(value.rpartition("/")[2])
            elif value is True:
                parts.append(words)
            else:
                parts.append(f"{words} {value}" if isinstance(value, str) else f"{words} {value:g}")
        return ", ".join(parts) or "normal"


@dataclass(frozen=True)
class Formula:
    """A departure from the standard formula, to test whether a target follows that one."""

    swap_centring: bool = False
    unbiased: bool = False
    eps: float | None = None
    eps_outside: bool = False
    gain_offset: float = 0.0
    ignore_weight: bool = False
    ignore_bias: bool = False
    eps_as_floor: bool = False
    mean_dtype: str | None = None
    rstd_dtype: str | None = None


@dataclass(frozen=True)
class Case:
    """One experiment. Equal cases give equal inputs."""

    target: str
    mode: str = "eager"
    dtype: str = "bf16"
    shape: tuple[int, ...] = REPORT_SHAPE
    input: Recipe = Recipe()
    op: str = "layer_norm"
    eps: float = 1e-5
    seed: int = 42
    backward: bool = True
    memory: str = "poison"  # what fresh memory holds in the call that the figures come from
    repeat: bool = True  # judge a later call as well as the first
    fresh: bool = False  # import the target anew, so that it has no state left
    formula: Formula = Formula()

    @property
    def name(self) -> str:
        """The target, without the folders that lead to it."""
        return public_name(self.target)

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def but(self, **changes: Any) -> Self:
        """A copy with some fields changed. The recipe's fields may be named directly."""
        recipe = {item.name: changes.pop(item.name) for item in fields(Recipe) if item.name in changes}
        changes["input"] = replace(changes.get("input", self.input), **recipe)
        return replace(self, **changes)

    def __str__(self) -> str:
        return f"{shape_text(self.shape)} {self.dtype} input ({self.input}) in mode {self.mode}"


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
