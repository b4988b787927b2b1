"""The words for each reason that torch's analysis of a launch fails, or misses a write.

What they say of a torch release is measured by tests/test_old_torch.py and tests/test_dropped.py.
"""

from dataclasses import dataclass

from normlab.core.evidence import Cause
from normlab.core.finding import listed

_HIDE_IT = "wrap the call in torch.library.custom_op or torch.compiler.disable."
_NOT_YOURS = f"If the kernel is not yours, upgrade its package, or {_HIDE_IT}"
_KEPT_SINCE_2_11 = "torch 2.11 keeps the launch, but may then write over a weight that the kernel reads."
_STILL_DROPPED = "Upgrading does not help: torch 2.14 drops it too."
_KEPT_BY_2_16 = "torch 2.14 drops it too, and torch 2.16 gets it right."


@dataclass(frozen=True)
class Explanation:
    why: str
    remedy: str
    upgrading: str = ""  # what a newer torch does with a launch that was dropped


_EXPLANATIONS = {
    "scalar": Explanation(
        "Up to torch 2.11 the analysis passes a scalar argument as a Python number, which lacks the method "
        "or attribute that the kernel uses.",
        "In the kernel, treat a scalar argument as a plain number: write tl.cast(n, tl.float32), not "
        f"n.to(tl.float32). {_NOT_YOURS}",
        _KEPT_SINCE_2_11,
    ),
    "constant": Explanation(
        "Up to torch 2.11 the analysis makes each scalar argument a constant, and the kernel does not build "
        "that way.",
        "At the top of the kernel, turn the scalar into a run-time value, as in n = tl.cast(n, tl.int32). "
        f"{_NOT_YOURS}",
        _KEPT_SINCE_2_11,
    ),
    "default": Explanation(
        "The launch relies on the default value of {culprits}, and the analysis needs every argument.",
        f"Pass {{culprits}} in the launch. {_NOT_YOURS}",
        _KEPT_SINCE_2_11,
    ),
    "asm": Explanation(
        "The analysis gives up on inline assembly that is not marked as pure.",
        f"Pass is_pure=True if the assembly has no side effects. Otherwise {_HIDE_IT}",
        _KEPT_SINCE_2_11,
    ),
    "string": Explanation(
        "The launch passes a string for {culprits}, which the analysis accepts only for a tl.constexpr.",
        f"Annotate {{culprits}} with tl.constexpr, or {_HIDE_IT}",
        "Upgrading does not help: torch 2.11 and 2.14 raise on this launch.",
    ),
    "symbolic": Explanation(
        "With dynamic shapes, the analysis puts 2 in place of {culprits}, and at that value the kernel "
        "skips its store.",
        "Put the condition in the store's mask instead of an if statement, or compile with dynamic=False. "
        f"{_NOT_YOURS}",
        "torch 2.11 drops the launch too, and torch 2.14 keeps it.",
    ),
    "operation": Explanation(
        "The kernel writes through {culprits}, which the analysis does not know as a write.",
        f"Write through a pointer with tl.store or tl.atomic_add, or {_HIDE_IT}",
    ),
    "address": Explanation(
        "The kernel writes through an address that comes from no tensor argument, so the analysis finds no "
        "tensor that is written.",
        f"Pass the tensors that it writes as arguments, or {_HIDE_IT}",
        _STILL_DROPPED,
    ),
    "harmless": Explanation(
        "This release then takes every tensor to be written, which is safe but may add copies. The analysis "
        "of torch 2.10 does not fail on this launch.",
        f"None is needed. To avoid the copies, {_HIDE_IT}",
    ),
    "unknown": Explanation("The reason is none that normlab knows.", f"To keep the launch, {_HIDE_IT}"),
}


def explain(cause: Cause) -> Explanation:
    words, culprits = _EXPLANATIONS[cause.name], listed(cause.culprits)
    upgrading = _KEPT_BY_2_16 if cause.culprits == ("tt.descriptor_reduce",) else words.upgrading
    return Explanation(words.why.format(culprits=culprits), words.remedy.format(culprits=culprits), upgrading)
