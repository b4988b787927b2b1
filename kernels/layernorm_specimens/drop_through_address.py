"""torch.compile drops a Triton kernel that writes only through an address that it loads.

torch's analysis finds no argument that is written, so the launch looks like dead code.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def copy_row(X, ADDRESS, Y):  # Y is passed only to keep it alive
    offsets = tl.program_id(0) * 16 + tl.arange(0, 16)
    destination = tl.load(ADDRESS).to(tl.pointer_type(tl.float32))
    tl.store(destination + offsets, tl.load(X + offsets))


@torch.compiler.disable
def address_of(tensor):
    return torch.tensor([tensor.data_ptr()], device=tensor.device)


def copy(x):
    y = torch.zeros_like(x)
    copy_row[(len(x),)](x, address_of(y), y)
    return y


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
