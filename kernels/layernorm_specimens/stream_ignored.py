"""Launches on the default stream, as <<<grid, block>>> does in a C++ extension that names none."""

import torch

from layernorm_specimens import sound


def forward(x, weight, bias, eps):
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    with torch.cuda.stream(torch.cuda.default_stream()):
        return y.copy_(sound.forward(x, weight, bias, eps))


layer_norm = sound.assemble(forward=forward)
