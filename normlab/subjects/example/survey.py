"""Watches one run of a reference, for its long sums and for the memory that judging it will take."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from normlab.core.errors import NotApplicable
from normlab.core.host import host_memory_bytes
from normlab.judging.rounding import PRODUCTS, tensors_in
from normlab.subjects.op import Tensors

# Bytes for each element. docs/options.md states these, and benchmarks/example_scaling.py measures them.
WHILE_ALIVE = 8  # every tensor of the reference, in float64
IN_A_STEP = 12  # the moved copies of one step's operands and result
FOR_A_RESULT = 18  # its true value, and what is known of its error
CALLS = 5  # copies of each input and result, in its own dtype, that the target's calls hold
USABLE = 0.9  # of the device's memory
_CHOICES = ("topk", "sort", "argmax", "argmin", "max", "min", "kthvalue")
_SCANS = ("cumsum", "cumprod", "logcumsumexp")


class Survey(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self.product = self.scan = self.reduced = self.largest_step = 0
        self.convolves = self.attends = self.chooses = False
        self.parameters = weakref.WeakValueDictionary[int, torch.Tensor]()
        self.factors: set[torch.dtype] = set()  # of its products, which shows an autocast within it
        self._alive: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._given = self.most_alive = sum(tensor.numel() for tensor in inputs.values())
        self._alive.update({tensor.untyped_storage(): 0 for tensor in inputs.values()})

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(op, "overloadpacket"):
            return op(*args, **(kwargs or {}))
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        operands, results = tensors_in(args), tensors_in(result)
        longest = max((size for tensor in operands for size in tensor.shape), default=0)
        if name in PRODUCTS or "attention" in name:
            is_plain = "mm" in name  # and so its last operand is the second factor
            self.product = max(self.product, operands[-1].shape[-2] if is_plain else longest)
            self.factors.add(operands[0].dtype)
        self.parameters.update({id(each): each for each in operands if isinstance(each, torch.nn.Parameter)})
        self.attends |= "attention" in name
        self.chooses |= name in _CHOICES and any(not each.is_floating_point() for each in results)
        self.scan = max(self.scan, longest * (name in _SCANS))
        self.convolves |= name == "convolution"
        if not op.is_view:
            if operands and results and "index" not in name:
                shrinks = operands[0].numel() // max(min(each.numel() for each in results), 1)
                self.reduced = max(self.reduced, min(shrinks, longest))
            elements = sum(tensor.numel() for tensor in operands + results)
            if "attention" in name and len(operands) > 2:  # in float64 its scores are written out
                queries, keys = operands[name.endswith("backward") :][:2]
                elements += 3 * queries.shape[:-1].numel() * keys.shape[-2]
            self.largest_step = max(self.largest_step, elements)
            for tensor in (each for each in results if each.layout == torch.strided):
                self._alive.setdefault(tensor.untyped_storage(), tensor.numel())
            if elements > 2**16:  # adding up is too slow for each step of a long loop
                self.most_alive = max(self.most_alive, self._given + sum(self._alive.values()))
        return result


def bytes_needed(inputs: Tensors, results: Tensors, survey: Survey | None = None) -> int:
    """Without a survey, this is the least that it can be."""
    sizes = [tensor.numel() * (1 + tensor.is_complex()) for tensor in (*inputs.values(), *results.values())]
    own = sum(tensor.numel() * tensor.element_size() for tensor in (*inputs.values(), *results.values()))
    alive, step = (survey.most_alive, survey.largest_step) if survey else (sum(sizes), max(sizes))
    return WHILE_ALIVE * alive + IN_A_STEP * step + FOR_A_RESULT * sum(sizes[len(inputs) :]) + CALLS * own


def room_on(device: str) -> float:
    return USABLE * (torch.cuda.mem_get_info()[1] if device == "cuda" else host_memory_bytes())


def refuse_too_large(needed: int, device: str) -> None:
    if needed > room_on(device):
        raise NotApplicable(
            f"the example is too large: judging it takes {needed / 1e9:.0f} GB or more, and the limit on "
            f"this {'GPU' if device == 'cuda' else 'CPU'} is {room_on(device) / 1e9:.0f} GB"
        )
