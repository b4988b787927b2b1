"""How long a norm takes on the GPU, beside the time that memory alone would need, and on the host."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch import Tensor

from normlab.subjects.norm.op import NormOp

Call = Callable[..., Any]  # from the leaves, of which the first has the shape of x, to the outputs

# A replay has a fixed cost of a few microseconds, so small inputs repeat their call within one graph.
ELEMENTS_PER_GRAPH = 2**27
MOST_CALLS_PER_GRAPH = 16
# The graphs take turns, so that a drifting clock slows an implementation and its ceiling alike.
ROUNDS = 4
SECONDS_PER_TURN = 0.008
HOST_BATCHES = 3
CALLS_PER_HOST_BATCH = 100


def operand_names(op: NormOp) -> list[str]:
    """Those of the whole norm. A target that lacks one does less in backward, which is then not timed."""
    has_bias = op.case.op == "layer_norm" or "bias" in op.gradient_names
    return ["x", "weight", "bias"] if has_bias else ["x", "weight"]


def device_seconds(
    call: Call, leaves: list[Tensor], upstream: list[Tensor], adds: bool = False
) -> dict[str, float]:
    """Median GPU time of `forward`, of `backward` if there are upstream gradients, and of each `_ceiling`.

    A ceiling is an elementwise op that moves the same bytes: `neg` for forward and `add` for backward. A norm
    that `adds` its first two leaves moves four tensors each way, so its ceilings are 4/3 of an `add`. The
    calls are replayed from CUDA graphs, since timing them live would measure the host.
    """
    x = leaves[0]
    calls = max(1, min(MOST_CALLS_PER_GRAPH, ELEMENTS_PER_GRAPH // x.numel()))
    stream = torch.cuda.Stream(x.device)
    stream.wait_stream(torch.cuda.current_stream(x.device))
    try:
        with torch.cuda.stream(stream):
            seconds = _replay_seconds(_capture_all(call, leaves, upstream, adds, calls))
    finally:
        stream.synchronize()
        torch.cuda.empty_cache()  # each graph had a memory pool of its own
    scales = {name: 4 / 3 if adds and name.endswith("_ceiling") else 1 for name in seconds}
    return {name: total * scales[name] / calls for name, total in seconds.items()}


def host_seconds(call: Call, leaves: list[Tensor], upstream: list[Tensor]) -> dict[str, float]:
    """Median wall time of an eager call: `inference` without gradients, `training` forward and backward."""
    with torch.no_grad():
        inference = _wall_seconds(lambda: call(*leaves))
    training = _wall_seconds(lambda: torch.autograd.grad(call(*leaves), leaves, upstream))
    return {"inference": inference, "training": training}


class _Graph:
    """Captured work, with its results kept alive so that nothing else is given their memory."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin()
        try:
            self.results = work()
        finally:
            self._graph.capture_end()

    def seconds(self, replays: int) -> list[float]:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        self._graph.replay()  # keeps the GPU busy while the host queues the rest
        marks[0].record()
        for mark in marks[1:]:
            self._graph.replay()
            mark.record()
        marks[-1].synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in zip(marks, marks[1:], strict=False)]


def _capture_all(
    call: Call, leaves: list[Tensor], upstream: list[Tensor], adds: bool, calls: int
) -> dict[str, _Graph]:
    # Autograd ties a leaf to the stream where it was first used, and a capture may touch no other stream.
    leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in leaves]
    x, second = (leaf.detach() for leaf in leaves[:2])
    for _ in range(2):  # compiling and autotuning cannot happen during a capture
        y = call(*leaves)
        if upstream:
            torch.autograd.grad(y, leaves, upstream)
        del y
    torch.cuda.synchronize()

    graphs = {
        "forward": _Graph(lambda: [call(*leaves) for _ in range(calls)]),
        "forward_ceiling": _Graph(
            lambda: [torch.add(x, second) if adds else torch.neg(x) for _ in range(calls)]
        ),
    }
    if upstream:
        # Each output is differentiated once: a compiled function with donated buffers refuses `retain_graph`.
        outputs = graphs["forward"].results
        graphs["backward"] = _Graph(lambda: [torch.autograd.grad(y, leaves, upstream) for y in outputs])
        graphs["backward_ceiling"] = _Graph(lambda: [torch.add(x, upstream[0]) for _ in range(calls)])
    return graphs


def _replay_seconds(graphs: dict[str, _Graph]) -> dict[str, float]:
    replays = {
        name: max(3, round(SECONDS_PER_TURN / min(graph.seconds(2)))) for name, graph in graphs.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(ROUNDS):
        for name, graph in graphs.items():
            samples[name] += graph.seconds(min(replays[name], 100))
    return {name: median(times) for name, times in samples.items()}


def _wall_seconds(work: Callable[[], Any]) -> float:
    batches = []
    for _ in range(1 + HOST_BATCHES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS_PER_HOST_BATCH):
            work()
        torch.cuda.synchronize()
        batches.append((time.perf_counter() - start) / CALLS_PER_HOST_BATCH)
    return median(batches[1:])  # the first batch warms up
