"""Whether a mutant is really wrong, without normlab's search or judge: mutant_oracle.py OP ORIGINAL MUTANT

It compares the mutant with the unchanged op on many inputs, and prints the first result that silently
differs or access that leaves its tensor. An input that either refuses does not count.
"""

import itertools
import runpy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from mutant_ops import OPS
from normlab.core.tracing import What
from normlab.emulation import driver
from normlab.emulation.checking import Trace, tracing
from normlab.hooks.autotuning import one_config

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = [(8, 128), (1, 2), (3, 38), (5, 200), (9, 1022), (150, 6), (2, 5000), (2, 66000)]
VALUES = [(1.0, 0.0), (50.0, 0.0), (1.0, -120.0), (0.01, 0.0)]  # a scale and an offset for the first tensor
# Errors add up along a row, so a 16-bit result is held to a few roundings of its largest element.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 2**-5}


def results(
    target: Any, op: str, shape: tuple[int, int], scale: float, offset: float, is_strided: bool
) -> Any:
    def laid_out(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.mT.contiguous().mT if is_strided and tensor.ndim > 1 else tensor

    torch.manual_seed(0)
    first, *others = OPS[op].make(DEVICE, *shape)
    given = [(first.detach() * scale + offset).requires_grad_(first.requires_grad), *others]
    with tracing(Trace(), seconds=1) as trace, one_config(0):
        outputs = [
            each
            for each in tree_leaves(target(*(laid_out(each.clone()) for each in given)))
            if each is not None
        ]
        kept, sources = (
            [each.detach().clone() for each in outputs],
            [each for each in outputs if each.requires_grad],
        )
        if sources:
            torch.autograd.backward(sources, [laid_out(torch.randn_like(each)) for each in sources])
    return [*kept, *(each.grad for each in given if each.grad is not None)], len(
        trace.noted(What.STRAY, What.RACE)
    )


def differences(op: str, original: Any, mutant: Any) -> Iterator[str]:
    plain = [(shape, *values, False) for values, shape in itertools.product(VALUES, SHAPES)]
    for case in [(SHAPES[2], 1.0, 0.0, True), *plain]:
        try:
            (expected, usual), (got, strays) = results(original, op, *case), results(mutant, op, *case)
        except Exception:
            continue
        for own, true in zip(got, expected, strict=True):
            if (
                true.isfinite().all()
                and not (own - true).abs().max() <= TOLERANCES[true.dtype] * true.abs().max()
            ):
                yield f"a result differs at {case}"
        if strays > usual:
            yield f"an access strays or races at {case}"


if __name__ == "__main__":
    if DEVICE == "cpu":
        driver.enable()
    torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty then gives NaN
    targets = [runpy.run_path(file)["target"] for file in sys.argv[2:]]
    print(next(differences(sys.argv[1], *targets), "no difference"))
