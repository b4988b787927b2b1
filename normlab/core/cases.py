"""What to run: a target, a mode, a dtype, an input and a way of calling."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from normlab.core.cures import cure_named
from normlab.core.errors import UsageError, unknown
from normlab.core.modes import MODES
from normlab.core.targets import public_name, surroundings_of

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
SIXTEEN_BITS = ("bf16", "fp16")
# An example is used as given, so it may also be in float64, or hold none of these types.
EXAMPLE_DTYPES = (*DTYPES, "fp64", "other")
NORMS = ("layer_norm", "rms_norm")
REFERENCE = "reference"  # the op that a user's reference and example define
MODEL = "model"  # a model, which is judged against itself or a baseline
MEMORIES = ("poison", "zeros", "garbage", "freed result")
REPORT_SHAPE = (4, 128, 768)

OVERLAPPING, UPDATED, SECOND_BACKWARD = "overlapping", "updated", "second-backward"
AFTER_INFERENCE, AFTER_OTHER_SIZES = "after-inference", "after-other-sizes"
SECOND_SHAPE, IN_A_MODEL, OTHER_NUMBERS = "second-shape", "in-a-model", "other-numbers"
SEQUENCES = {
    OVERLAPPING: "two calls alive at once",
    UPDATED: "inputs updated in place after an earlier call",
    SECOND_BACKWARD: "a second backward through the same graph",
    AFTER_INFERENCE: "an earlier call under no_grad",
    AFTER_OTHER_SIZES: "earlier calls with other sizes",
    SECOND_SHAPE: "a second shape, which makes sizes dynamic",
    IN_A_MODEL: "between two other layers, on its second step",
    OTHER_NUMBERS: "after calls with other float arguments, with the compile caches on",
}
PLAIN_ATTENTION = "attention by torch's math backend"
NO_DROPOUT = "dropout set to 0"


@dataclass(frozen=True)
class Recipe:
    """How the input is made. The default is unit normal values for a norm, and an example as given."""

    mean: float = 0.0
    scale: float = 1.0
    outliers: float = 0.0  # added to the first, middle and last channel
    centred: bool = False  # each row's own mean is taken off
    constant_row: bool = False  # the first row holds `mean` throughout
    zero_weight: bool = False  # every other weight is exactly 0
    unit_parameters: bool = False  # as in a new module
    rounded_to: str | None = None  # values that this dtype can hold, whatever the case's dtype
    layout: str | None = None  # an operand and how it lies in memory, such as "x transposed"
    file: str | None = None  # captured activations
    layer: str | None = None  # which of the file's layers
    nan_row: bool = False  # the first row holds a NaN
    item: int | None = None  # which of a list of examples, counted from 1
    sizes: tuple[tuple[str, int], ...] = ()  # an example's sizes that are not as given
    change: tuple[str, str] | None = None  # one of its tensors, and what is done to its values
    number: tuple[str, float] | None = None  # one of its float arguments, and another value for it

    def words(self) -> list[str]:
        parts = []
        for item in fields(self):
            value, name = getattr(self, item.name), item.name.replace("_", " ")
            if value == item.default:
                continue
            if item.name in ("layout", "file", "layer"):
                parts.append(value.rpartition("/")[2])
            elif item.name == "change":
                parts.append(" ".join(value))
            elif item.name in ("sizes", "number"):
                parts += [f"{key} = {each:g}" for key, each in (value if item.name == "sizes" else [value])]
            elif value is True:
                parts.append(name)
            else:
                parts.append(f"{name} {value}" if isinstance(value, str) else f"{name} {value:g}")
        return parts

    def __str__(self) -> str:
        return ", ".join(self.words()) or "normal"


@dataclass(frozen=True)
class Usage:
    """How the target is called. The default is one training call, with every input trainable."""

    no_grad: bool = False
    frozen: tuple[str, ...] = ()  # operands that need no gradient
    parameter_dtype: str | None = None
    autocast: bool = False
    through: str | None = None  # the only output that receives a gradient
    sequence: str | None = None  # the other calls around this one, such as OVERLAPPING
    side_stream: bool = False
    bounds_checked: bool = False
    cure: str | None = None  # a change to the compiler, from core/cures.py
    inference_mode: bool = False
    eval_mode: bool = False
    omitted: tuple[str, ...] = ()  # optional parameters that are passed as None
    gradient_exponent: int = 0  # upstream gradients are multiplied by 2 to this power, which is exact
    infinite_gradient: bool = False  # as after an overflow, which a loss scaler must get to see
    gradient_offset: int = 0  # added to upstream gradients, so that their mean is not 0
    own_compile: bool = False  # only the target's own calls of torch.compile apply, with their options
    config: int | None = None  # each autotuner takes this one of the configs that survive its pruning

    def words(self) -> list[str]:
        described = [
            (self.no_grad, "under no_grad"),
            (self.inference_mode, "under inference_mode"),
            (self.eval_mode, "in eval mode"),
            (self.omitted, f"no {' or '.join(self.omitted)}"),
            (self.gradient_exponent, f"upstream gradients times 2^{self.gradient_exponent}"),
            (self.gradient_offset, f"upstream gradients plus {self.gradient_offset}"),
            (self.config is not None, f"autotune config {self.config}"),
            (self.infinite_gradient, "infinite upstream gradients"),
            (self.frozen, f"{' and '.join(self.frozen)} frozen"),
            (self.parameter_dtype, f"{self.parameter_dtype} parameters"),
            (self.autocast, "under autocast"),
            (self.through, f"a gradient for {self.through} alone"),
            (self.sequence, SEQUENCES.get(self.sequence or "", "")),
            (self.side_stream, "on a side stream"),
            (self.bounds_checked, "bounds checked"),
            (self.own_compile, "as it compiles itself"),
            (self.cure, cure_named(self.cure).words if self.cure else ""),
        ]
        return [words for applies, words in described if applies]


@dataclass(frozen=True)
class LigerCall:
    """One way to call an op of subjects/liger.py."""

    op: str
    entry: str  # module or function
    setting: str = ""  # such as casting_mode=llama

    @property
    def keywords(self) -> dict[str, str]:
        name, _, value = self.setting.partition("=")
        return {name: value} if name else {}


@dataclass(frozen=True)
class Case:
    """One experiment. Equal cases give equal inputs."""

    target: str
    mode: str = "eager"
    dtype: str = "bf16"
    shape: tuple[int, ...] = REPORT_SHAPE  # of an example, that of its largest tensor
    input: Recipe = Recipe()
    op: str = "layer_norm"
    eps: float = 1e-5
    seed: int = 42
    backward: bool = True
    memory: str = "poison"  # what fresh memory holds in the call that the figures come from
    repeat: bool = True  # judge a later call as well as the first
    fresh: bool = False  # import the target anew, so that it has no state left
    formula: Hashable = None  # one of the op's variants, to judge by in place of its standard formula
    usage: Usage = Usage()
    reference: str | None = None  # named as a target is
    example: str | None = None
    autotune: bool = True  # without it, an autotuned kernel runs its first config
    part: str | None = None  # the path of one module of a model, which gets the inputs that it had there
    baseline: str | None = None  # another model, which a model is judged against
    window: tuple[int, int] | None = None  # only these operators are compiled, counted in Dynamo's order
    excluded: tuple[str, ...] = ()  # the modules of a model that are kept out of the compiler
    steadied: str | None = None  # PLAIN_ATTENTION or NO_DROPOUT, for a model whose masks differ when compiled
    liger_call: LigerCall | None = None  # it gives the reference and the example, and the target its release

    def __post_init__(self) -> None:
        choices = {
            "mode": tuple(MODES),
            "op": (REFERENCE,) if self.reference else (MODEL,) if self.op == MODEL else NORMS,
            "dtype": tuple(DTYPES) if self.op in NORMS else EXAMPLE_DTYPES,
            "memory": MEMORIES,
        }
        for name, valid in choices.items():
            if getattr(self, name) not in valid:
                raise unknown(name, getattr(self, name), valid)
        if self.usage.parameter_dtype not in (None, *DTYPES):
            raise unknown("parameter dtype", self.usage.parameter_dtype, DTYPES)
        if self.usage.sequence not in (None, *SEQUENCES):
            raise unknown("sequence", self.usage.sequence, SEQUENCES)
        if self.usage.cure:
            cure_named(self.usage.cure)
        is_shape = isinstance(self.shape, tuple | list) and all(type(size) is int for size in self.shape)
        if not is_shape or not self.shape or min(self.shape) < 0:
            raise UsageError(
                f"a case has one shape of whole sizes, such as (4, 128, 768), not {self.shape!r}"
            )
        object.__setattr__(self, "shape", tuple(self.shape))

    @property
    def name(self) -> str:
        """The target, without the folders that lead to it."""
        return public_name(self.target)

    @property
    def sources(self) -> dict[str, str]:
        """The user's code that the case runs."""
        named = {"target": self.target, "reference": self.reference, "example": self.example}
        named |= {"baseline": self.baseline}
        return {role: source for role, source in named.items() if source}

    @property
    def programs(self) -> tuple[str, str]:
        """Names for what may patch a library or change a setting: the caller's process, and its own code."""
        builds = self.seed if self.baseline and not self.example else ""  # a baseline must be built first
        return surroundings_of(self.sources.values()), f"{self.target} {self.baseline} {builds}"

    @property
    def output(self) -> str:
        """The name of the row that stands for a call that gave nothing."""
        return "y" if self.op in NORMS else "output"

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def with_gradients(self) -> bool:
        return self.backward and not self.usage.no_grad

    @property
    def autocast_dtype(self) -> str:
        return "fp16" if self.dtype == "fp16" else "bf16"

    @property
    def input_text(self) -> str:
        values = self.input.words() or ["normal" if self.op in NORMS else "example"]
        values += [f"as {self.part} gets it"] if self.part else []
        values += [f"{len(self.excluded)} modules not compiled"] if self.excluded else []
        values += [self.steadied] if self.steadied else []
        return ", ".join(values + self.usage.words())

    def but(self, **changes: Any) -> Self:
        """A copy with some fields changed. The fields of the recipe and the usage may be named directly."""
        for part, kind in (("input", Recipe), ("usage", Usage)):
            own = {item.name: changes.pop(item.name) for item in fields(kind) if item.name in changes}
            changes[part] = replace(changes.get(part, getattr(self, part)), **own)
        return replace(self, **changes)

    def in_eager(self) -> Self:
        """The twin that a compiled case is compared with."""
        sequence = None if self.usage.sequence == SECOND_SHAPE else self.usage.sequence
        return self.but(mode="eager", memory="poison", cure=None, sequence=sequence).but(
            excluded=(), window=None, own_compile=False
        )

    def __str__(self) -> str:
        return f"{shape_text(self.shape)} {self.dtype} input ({self.input_text}) in mode {self.mode}"


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
