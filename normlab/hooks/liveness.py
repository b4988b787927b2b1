"""Finds the launches in an AOTAutograd graph whose results are read."""

from collections.abc import Collection
from typing import Any

import torch
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_functional
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from normlab.core.evidence import ELSEWHERE


def launches_in(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.target is triton_kernel_wrapper_functional]


def _storages(nodes: Collection[Any]) -> set[StorageWeakRef]:
    values = [node.meta.get("val") for node in nodes if isinstance(node, Node)]
    dense = [value for value in values if isinstance(value, torch.Tensor) and value.layout == torch.strided]
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in dense}


def needed_launches(graph: Graph, writes: dict[Node, set[str]]) -> set[Node]:
    """The launches that must stay, if each writes the arguments that `writes` names.

    A write that torch knows of is an output of the launch's node. One that it missed is not, so there the
    test is whether a later node, or the caller, can read that storage.
    """
    read_later = _storages(graph.find_nodes(op="placeholder"))
    live, needed = set(), set()
    for node in reversed(graph.nodes):
        users = [user for user in node.users if user in live]
        if node in writes:
            written = writes[node]
            missed = written - set(node.kwargs["tensors_to_clone"])
            buffers = _storages([node.kwargs["kwargs"].get(name) for name in missed])
            is_read = any(user.args[-1] in written for user in users)
            if is_read or buffers & read_later or ELSEWHERE in written:
                needed.add(node)
        if users or node in needed or node.is_impure():
            live.add(node)
            read_later |= _storages(node.all_input_nodes)
    return needed
