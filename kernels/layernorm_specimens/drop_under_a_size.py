"""With dynamic shapes, torch.compile drops a Triton kernel that stores only when a size is above 2.

torch's analysis puts 2 in place of a symbolic size, and then finds no store.
The second shape is what makes the size symbolic.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def copy_row(X, Y, rows):
    offsets = tl.program_id(0) * 16 + tl.arange(0, 16)
    if rows > 2:
        tl.store(Y + offsets, tl.load(X + offsets))


def copy(x):
    y = torch.zeros_like(x)
    copy_row[(len(x),)](x, y, len(x))
    return y


def reference(x):
    return x.clone()


def example(device):
    return [(torch.randn(rows, 16, device=device),) for rows in (8, 12)]


if __name__ == "__main__":
    compiled = torch.compile(copy)
    for (x,) in example("cuda" if torch.cuda.is_available() else "cpu"):
        assert torch.equal(copy(x), x), "eager is wrong"
        assert torch.equal(compiled(x), x), "the launch was dropped"
    print("passed")
