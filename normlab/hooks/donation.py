"""Finds the inputs of a forward graph that its backward is allowed to write over.

AOTAutograd donates to backward each saved tensor that is no alias of an input. It decides that on a
functional graph, where an input that a kernel is taken to write has become a new tensor. Inductor then makes
the write in place again, so the donated tensor is the input after all.
"""

from collections.abc import Iterator
from typing import Any

from torch._guards import TracingContext
from torch._inductor.ir import BaseView, IRNode, MutableBox


def buffer_name(value: Any) -> str | None:
    """Of the memory behind one of Inductor's tensors or views."""
    while isinstance(value, MutableBox | BaseView):
        value = value.data
    return getattr(value, "name", None) if isinstance(value, IRNode) else None


def donated_inputs(graph: Any) -> Iterator[tuple[str, bool]]:
    """For a graph that Inductor has lowered: each one's name, and whether it is a parameter or a buffer."""
    if graph.is_backward or graph.is_inference or not graph.bw_donated_idxs:
        return
    metadata: Any = TracingContext.get().fw_metadata
    saved = graph.graph_outputs[metadata.tensors_saved_for_backwards_slice]
    inputs = [node.target for node in graph.module.graph.find_nodes(op="placeholder")]
    for index in graph.bw_donated_idxs:  # backward takes the saved sizes first
        name = buffer_name(saved[index - metadata.num_symints_saved_for_bw])
        if name in inputs:
            yield str(name), inputs.index(name) in metadata.static_input_indices
