"""Notices kernels that multiply fp32 matrices at TF32 precision, which is tl.dot's default."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from triton.runtime.jit import JITFunction

from normlab.worker.internals.patching import replaced

# 16-bit products carry the attribute too, where it has no effect.
_TF32_DOT = re.compile(r"tt\.dot .*inputPrecision = tf32\b[^:\n]*(?:\{.*\} )?: tensor<[\dx]+xf32>")


@dataclass
class Tf32:
    used: bool = False


@contextmanager
def watching_tf32() -> Iterator[Tf32]:
    """Reads the Triton IR of each eager launch, which the CPU emulation builds too."""
    tf32 = Tf32()
    run = JITFunction.run

    def run_and_read(kernel: Any, /, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        built = run(kernel, *args, warmup=warmup, **kwargs)
        if not warmup and _TF32_DOT.search(built.asm["ttir"]):
            tf32.used = True
        return built

    with replaced(JITFunction, "run", torch.compiler.disable(run_and_read)):
        yield tf32
