"""Compiles only some of a program's operators, and runs the others in eager."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.output_graph import OutputGraph
from torch.fx.passes.split_module import split_module

from normlab.core.privacy import public_path, scrub
from normlab.core.tracing import Line

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n\s*(.*)')


def _described(node: Any) -> Line:
    """At the innermost line that is not torch's own, if there is one."""
    frames = _FRAME.findall(node.stack_trace or "") or [("", "", "")]
    own = [each for each in frames if not re.search(r"/(torch|normlab)/", each[0])]
    file, line, code = (own or frames)[-1]
    return Line(
        file and f"{public_path(file)}:{line}",
        scrub(code),
        getattr(node.target, "__name__", str(node.target)),
    )


@contextmanager
def only_compiling(window: tuple[int, int] | None) -> Iterator[list[Line]]:
    """From the first operator up to the second. Gives every operator, with its name as the `why`."""
    operators: list[Line] = []
    hand_over, within = OutputGraph.call_user_compiler, list[bool]()

    def in_pieces(graph: Any, module: Any, *rest: Any) -> Any:
        if within or window is None:
            return hand_over(graph, module, *rest)
        nodes = [node for node in module.graph.nodes if node.op.startswith("call_")]
        piece = {node: (at >= window[0]) + (at >= window[1]) for at, node in enumerate(nodes, len(operators))}
        operators.extend(map(_described, nodes))
        split: Any = split_module(module, module, piece.__getitem__, keep_original_order=True)
        if middle := getattr(split, "submod_1", None):
            del split.submod_1  # up to torch 2.11, Dynamo skips such a module unless a function calls it
            split.submod_1 = torch.compile(lambda *args: middle(*args), backend=graph.compiler_fn)

        def run(*args: Any) -> Any:
            within.append(True)
            try:
                return split(*args)
            finally:
                within.pop()

        return run

    with patch.object(OutputGraph, "call_user_compiler", in_pieces):
        yield operators
