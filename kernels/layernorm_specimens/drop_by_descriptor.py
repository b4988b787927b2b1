"""torch.compile drops a Triton kernel whose only write is an atomic_add on a tensor descriptor.

torch's analysis does not count that operation as a write, so the launch looks like dead code.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def add_row(X, Y, rows):
    row = tl.program_id(0)
    tiles = tl.make_tensor_descriptor(Y, [rows, 16], [16, 1], [1, 16])
    tiles.atomic_add([row, 0], tl.load(X + row * 16 + tl.arange(0, 16))[None, :])


def copy(x):
    y = torch.zeros_like(x)
    add_row[(len(x),)](x, y, len(x))
    return y


# On a GPU, a descriptor that a kernel makes needs scratch memory.
triton.set_allocator(lambda size, alignment, stream: torch.empty(size, device="cuda", dtype=torch.int8))


def reference(x):
    return x.clone()


def example(device):
    return [(torch.randn(8, 16, device=device),)]


if __name__ == "__main__":
    compiled = torch.compile(copy)
    for (x,) in example("cuda" if torch.cuda.is_available() else "cpu"):
        assert torch.equal(copy(x), x), "eager is wrong"
        assert torch.equal(compiled(x), x), "the launch was dropped"
    print("passed")
