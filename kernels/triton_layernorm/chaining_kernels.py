"""Starting a kernel as the one before it ends. This needs sm_90, and changes no result.

A kernel that is launched this way gets its places on the GPU while the earlier one still holds some, so they
can be uneven. That would slow a bounded grid from start to end, so those are launched in the usual way.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SEVERAL_WAVES = tl.constexpr(2**22)  # elements


@triton.jit
def await_earlier_kernels(CHAINED: tl.constexpr):
    """Comes before any access to memory."""
    if CHAINED:
        gdc_wait()


@triton.jit
def admit_the_next_kernel(elements, CHAINED: tl.constexpr):
    """It may then take the places that the last wave of programs leaves, and wait there."""
    if CHAINED:  # noqa: SIM102
        if elements > SEVERAL_WAVES:
            gdc_launch_dependents()
