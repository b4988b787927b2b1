"""What an op tells the caller's side about itself, which has no torch to ask it with."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Profile:
    call: str  # how the target is called, as Python
    trainable: tuple[str, ...]  # the operands whose gradients are judged
    parameters: tuple[str, ...]  # the operands that a model would own
    differentiable_outputs: tuple[str, ...]
    layouts: tuple[str, ...]  # such as "x transposed"; the largest operand comes first
    gaps: tuple[str, ...] = ()
    requires_gradients: bool = False  # the user asked for them, so a target without a backward is unjudged
    is_recognised: bool = True  # its signature alone shows that the target is meant to be this op
    optional: tuple[str, ...] = ()  # the parameters that it says it can do without
    has_eval_mode: bool = False  # and should give the same results in it
    kernels: tuple[str, ...] = ()  # the Triton kernels that its code names
    has_room_for_probes: bool = True  # memory would hold a few more copies of its tensors
    longest_span: int = 0  # the most elements of its storage that one input reaches over
    has_numbers: bool = False  # float arguments, which may change from call to call
    holds_fp16: bool = False  # whose range has no room for very small or large gradients

    @property
    def trainable_parameters(self) -> tuple[str, ...]:
        """What LoRA freezes."""
        return tuple(name for name in self.trainable if name in self.parameters)


@dataclass(frozen=True)
class Habits:
    """What a target does on a plain eager call. Its other calls are held to the same."""

    has_backward: bool | None = None  # None where no gradient was asked for
    products: str = ""  # as in its evidence
    left_alone: tuple[str, ...] = ()  # arguments that it leaves as they are, and returns a new tensor for
    overwritten: tuple[str, ...] = ()
    scratch: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class ScriptParts:
    """An op's share of a reproducer script."""

    helpers: str  # the source of the runner, and of whatever else the script calls
    setup: list[str]  # statements that define `function`
    call: list[str]  # the body of `call`
    earlier: list[list[str]]  # likewise, for each call that comes first
    roles: tuple[dict[str, str], dict[str, str], list[str]]  # what a Step takes
    sequence: str  # the expression that makes the step which is judged
    limits: dict[str, float]  # the RMS error that each tensor may have
    files: dict[str, bytes]  # what `load` gives
    remaking: str  # or else the source of a `load` that makes it again
    needs: tuple[str, ...]  # the user's code besides the target


@dataclass(frozen=True)
class Layer:
    """One layer of a file of captured activations."""

    name: str | None
    shape: tuple[int, ...]
    eps: float | None
    op: str | None
    dtype: str | None
    parameter_dtype: str | None


@dataclass(frozen=True)
class Glimpse:
    """A little of one eager step."""

    forms: dict[str, str]  # each result's shape and dtype
    values: dict[str, Any]  # a few of each, in an array
    batch: tuple[int, ...]  # a checksum of each input
    kernels: tuple[str, ...]
    eps: float  # of the coarsest dtype


@dataclass(frozen=True)
class ModuleCall:
    path: str  # as `named_modules` gives it; empty for the model itself
    kind: str  # the name of its class
    caller: str | None
    location: str | None  # of its forward


@dataclass(frozen=True)
class Outline:
    """What one eager step of a model goes through."""

    modules: dict[str, ModuleCall]  # in the order of their first calls
    launches: tuple[tuple[str, str], ...]  # each Triton launch, forward and then backward, and its module
    shape: tuple[int, ...]  # of its largest input
    dtype: str  # the coarsest that it computes in
    device: str
    call: str
    is_random: bool
    attends: bool  # with torch's fused attention
    is_coarse: bool  # it has 16 bits, TF32 or a router, so that the whole hides a small error in a part
    is_a_whole_step: bool  # it runs backward itself
    is_parallel: bool
    compiles_modules: bool  # itself or some of them, and not merely a helper function
    compiled_by_itself: tuple[str, ...]  # the modules that run within its own torch.compile, or call one
    backend: str
    own_settings: tuple[str, ...]  # the cures that put back each option and setting of the user's
    reference_kernels: tuple[str, ...]
    lifted: tuple[str, ...]  # the patches that the reference runs without
    other_weights: tuple[str, ...]  # than the reference's, if many are
    bytes_needed: int  # by one worker

    def children(self, path: str) -> list[str]:
        return [module.path for module in self.modules.values() if module.caller == path]

    def size(self, path: str) -> int:
        """How many modules run within it."""
        return self._sizes[path]

    @cached_property
    def _sizes(self) -> dict[str, int]:
        sizes = dict.fromkeys(self.modules, 1)
        for module in reversed(self.modules.values()):
            if module.caller is not None:
                sizes[module.caller] += sizes[module.path]
        return sizes

    def is_within(self, path: str | None, ancestors: tuple[str, ...]) -> bool:
        while path is not None and path not in ancestors:
            path = self.modules[path].caller
        return path is not None
