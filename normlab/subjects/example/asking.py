"""Watches the steps of a reference while it is asked about other sizes and values."""

from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from normlab.judging.rounding import tensors_in
from normlab.subjects.example.arguments import Example
from normlab.subjects.example.varying import is_index

_NO_WORK = ("new_", "set", "_to_copy")  # they make the copies that the reference gets, or cast them
_INDEX_PARAMETERS = ("index", "indices", "target")  # as torch's operators name them
_ALONG_A_DIMENSION = ("cumsum", "cumprod", "logcumsumexp", "_softmax", "_safe_softmax", "_log_softmax")


class Work(NamedTuple):
    elements: int  # of the step's operands and results
    sums: int  # how many separate sums it would take, if it takes any


class Answer(NamedTuple):
    example: Example
    results: list[torch.Tensor]
    work: list[Work]


def sums_more(short: list[Work], long: list[Work], factor: float) -> bool:
    """Whether a size that is `factor` times larger makes some sum longer, at no more than that cost."""
    if len(short) != len(long):  # a loop in Python
        return False
    pairs = list(zip(short, long, strict=True))
    is_linear = all(new.elements <= 2 * factor * old.elements for old, new in pairs)
    return is_linear and any(new.elements > old.elements and new.sums == old.sums for old, new in pairs)


class Steps(TorchDispatchMode):
    """With `is_guess`, an index is first tried on the CPU. One that is out of range would break a GPU."""

    def __init__(self, is_guess: bool = False) -> None:
        super().__init__()
        self._is_guess = is_guess
        self.names: set[str] = set()
        self.work: list[Work] = []
        self.constants: set[float] = set()
        self.indices: list[torch.Tensor] = []  # with which it picks or places elements
        self.broadcasts: set[tuple[str, int, int]] = (
            set()
        )  # the step, its operand, and a dimension from the end

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_guess and any(
            each.device.type != "cpu" and is_index(each) for each in tensors_in(args)[1:]
        ):
            on_cpu = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs or {}))
            op(*on_cpu[0], **on_cpu[1])
        name, result = op.overloadpacket.__name__.rstrip("_"), op(*args, **(kwargs or {}))
        self.names.add(name)
        named = zip(op._schema.arguments, args, strict=False)
        self.indices += filter(
            is_index, tensors_in([own for of, own in named if of.name in _INDEX_PARAMETERS])
        )
        if not op.is_view and not name.startswith(_NO_WORK) and (results := tensors_in(result)):
            is_scan = name in _ALONG_A_DIMENSION and results[0].ndim
            sums = min(each.numel() for each in results) // max(
                results[0].shape[args[1]] if is_scan else 1, 1
            )
            self.work.append(Work(sum(each.numel() for each in tensors_in(args) + results), sums))
        if (torch.Tag.pointwise in op.tags or name in ("expand", "copy")) and isinstance(
            result, torch.Tensor
        ):
            self.constants |= {
                round(each, 6)
                for each in args
                if type(each) in (int, float) and torch.Tag.pointwise in op.tags
            }
            for place, operand in enumerate(tensors_in(args)):
                sizes = enumerate(zip(operand.shape[::-1], result.shape[::-1], strict=False))
                self.broadcasts |= {(name, place, at) for at, (own, full) in sizes if own < full}
        return result
