"""Notices kernels whose matrix products are less exact than fp32, through no fault of their own."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from normlab.core.measurement import Reason
from normlab.hooks.launching import Launch, Proceed, around

_DOTS = {
    Reason.FP8: re.compile(r"tt\.dot[^\n]*: tensor<[\dx]+xf8E"),
    # 16-bit products carry the attribute too, where it has no effect.
    Reason.TF32: re.compile(r"tt\.dot .*inputPrecision = tf32\b[^:\n]*(?:\{.*\} )?: tensor<[\dx]+xf32>"),
}


@contextmanager
def watching_products() -> Iterator[set[Reason]]:
    """Reads the Triton IR of each eager launch, which the CPU emulation builds too."""
    used: set[Reason] = set()

    def read(launch: Launch, proceed: Proceed) -> Any:
        built = proceed(launch)
        used.update(
            kind for kind, dot in _DOTS.items() if not launch.warmup and dot.search(built.asm["ttir"])
        )
        return built

    with around(read):
        yield used
