"""Recognising, in one call to torch, tensors like some that have passed every check.

Training runs a norm's Python once between long pauses, with cold caches. Asking each tensor a few questions
then costs as much as launching the kernels.
"""

from math import gcd
from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.autograd import forward_ad

_guards: Any = torch._C._dynamo.guards
_address = Tensor.data_ptr


class Precedent:
    """Of tensors that were plain and packed. Absent ones must stay absent.

    Dynamo's guard compares type, dtype, device, shape, strides and dispatch keys. The keys also tell of
    negated or batched tensors, of functorch's transforms and of `jit.trace`.
    """

    def __init__(self, tensors: tuple[Tensor | None, ...]) -> None:
        present = [tensor for tensor in tensors if tensor is not None]
        self._match = _guards.TensorGuards(*present, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def covers(self, tensors: tuple[Tensor | None, ...]) -> bool:
        present = [tensor for tensor in tensors if tensor is not None]
        for tensor in present:
            if getattr(tensor, "is_nested", False):  # the guard would abort the process
                return False
        return (
            self._match(*present)
            and not _len_torch_dispatch_stack()
            and forward_ad._current_level < 0
            and gcd(16, *(addresses := [*map(_address, present)])) == 16
            and all(addresses)  # a storage may have been freed
        )
