"""Short LayerNorms with one known fault each, beside the sound one. A module is named for its kind."""

import difflib
import importlib.util
import re

__all__ = ["SPECIMENS", "difference", "source", "target"]

# The modes in which each shows its kind. Replay would turn a failed analysis into a dropped kernel.
SPECIMENS = {
    "sound": ("eager", "compiled", "replay"),
    "kernel-dropped": ("eager", "replay"),
    "weight-overwritten": ("eager", "compiled"),
    "analysis-failed": ("eager", "mended"),
    "unwritten-memory": ("eager",),
    "padding-in-variance": ("eager",),
    "cancellation": ("eager",),
    "narrow-intermediate": ("eager",),
    "strides-ignored": ("eager",),
    "gradient-reduction": ("eager",),
    "input-overwritten": ("eager",),
    "degenerate-input": ("eager",),
    "other-convention": ("eager",),
    "index-overflow": ("eager",),
    "unrepeatable": ("eager",),
    "special-case": ("eager",),
    "shared-state": ("eager",),
    "gradient-missing": ("eager",),
    "gradient-formula": ("eager",),
    "out-of-bounds": ("eager",),
    "stream-ignored": ("eager",),
    "miscompiled": ("eager", "compiled"),
    "target-error": ("eager",),
    "unexplained": ("eager",),
    "rounding": ("eager", "compiled"),
    "scalar-widened": ("eager", "compiled"),
    "refused": ("eager",),
}


def _module(kind: str) -> str:
    if kind not in SPECIMENS:
        raise ValueError(f"unknown specimen {kind!r}; choose from {', '.join(SPECIMENS)}")
    return f"{__name__}.{kind.replace('-', '_')}"


def target(kind: str) -> str:
    return f"{_module(kind)}:layer_norm"


def source(kind: str) -> str:
    """Of a kind, or of another module here. It is read without importing it, and so without torch."""
    spec = importlib.util.find_spec(f"{__name__}.{kind}") or importlib.util.find_spec(_module(kind))
    assert spec is not None and spec.origin is not None
    with open(spec.origin) as file:
        return file.read()


def difference(kind: str) -> str:
    """A specimen's forward kernel against the sound one, as a diff."""
    kernels = [re.search(r"@triton.jit\n.*?\n\n\n", source(each), re.DOTALL) for each in ("sound", kind)]
    if not kernels[0] or not kernels[1]:
        raise ValueError(f"specimen {kind} has no forward kernel of its own")
    before, after = kernels[0][0].strip().splitlines(), kernels[1][0].strip().splitlines()
    return "\n".join(difflib.unified_diff(before, after, "sound", kind, lineterm="", n=len(before)))
