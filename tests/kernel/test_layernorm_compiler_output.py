"""The installed Triton builds every kernel for an H100, as it was designed. This needs no GPU."""

import re

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from triton_layernorm import backward_kernels, forward_kernels, plans, tuning

H100 = tuning.Hardware(processors=132, shared_bytes=227 * 1024, nvidia=True)
ARGUMENT_TYPES = {
    "Statistics": "*fp32",
    "Shares": "*fp32",
    "Mailbox": "*i64",
    "rows": "i64",
    "groups": "i64",
    "eps": "fp32",
}


def _build(kernel, width, tiling):
    flags = dict.fromkeys(("needs_dw", "needs_db", "post", "collect"), True)
    known = plans.kernel_constants(width, tiling, **flags)
    constants = {name: known[name] for name in kernel.arg_names if name in known}
    types = {
        name: "constexpr" if name in known else ARGUMENT_TYPES.get(name, "*bf16") for name in kernel.arg_names
    }
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types.values()) if kind[0] == "*"}
    source = ASTSource(kernel, types, constants, aligned)
    return triton.compile(
        source, GPUTarget("cuda", 90, 32), {"num_warps": tiling.warps, "enable_fp_fusion": False}
    ).asm["ptx"]


@pytest.mark.parametrize(
    ("width", "vector"), [(768, "v4.b32"), (1023, "v2.b32"), (50257, "evict_first.*b32"), (65536, "v4.b32")]
)
def test_forward_moves_vectors(width, vector):
    tiling = tuning.forward_tiling(width, 2, 2, H100)
    kernel = forward_kernels.layer_norm_forward_streamed if tiling.run else forward_kernels.layer_norm_forward
    ptx = _build(kernel, width, tiling)
    assert re.search(f"ld.global.*{vector}", ptx) and re.search(f"st.global.*{vector}", ptx)


@pytest.mark.parametrize("width", [768, 1023, 50257, 65536])
def test_backward_prefetches_and_has_no_atomics(width):
    tiling = tuning.backward_tiling(width, 2, H100)
    sliced = tiling.slices > 1
    kernel = backward_kernels.layer_norm_backward_sliced if sliced else backward_kernels.layer_norm_backward
    ptx = _build(kernel, width, tiling)
    assert ptx.count("cp.async.c") >= 2 * tiling.chunks * tiling.stages
    assert not re.search(r"\b(atom|red)\.", ptx)


def test_a_program_posts_before_it_waits():
    # Its first step waits for its own sums, so the other order would hang a GPU.
    ptx = _build(backward_kernels.layer_norm_backward_sliced, 65536, tuning.backward_tiling(65536, 2, H100))
    assert re.findall(r"st\.relaxed|bra poll", ptx) == ["st.relaxed", "bra poll"]
