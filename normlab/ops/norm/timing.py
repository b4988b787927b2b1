"""How long a LayerNorm takes on the GPU, beside the time that memory alone would need, and on the host."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch import Tensor

Call = Callable[[Tensor, Tensor, Tensor], Tensor]

# A replay has a fixed cost of a few microseconds, so small inputs repeat their call within one graph.
ELEMENTS_PER_GRAPH = 2**27
MOST_CALLS_PER_GRAPH = 16
# The graphs take turns, so that a drifting clock slows an implementation and its ceiling alike.
ROUNDS = 4
SECONDS_PER_TURN = 0.008
HOST_BATCHES = 3
CALLS_PER_HOST_BATCH = 100


def device_seconds(
    call: Call, x: Tensor, weight: Tensor, bias: Tensor, dy: Tensor | None
) -> dict[str, float]:
    """Median GPU time of `forward`, `backward` and the `_ceiling` of each. Without dy, of the forward only.

    A ceiling is an elementwise op that moves the same bytes: `neg` for forward and `add` for backward. The
    calls are replayed from CUDA graphs, since timing them live would measure the host.
    """
    calls = max(1, min(MOST_CALLS_PER_GRAPH, ELEMENTS_PER_GRAPH // x.numel()))
    stream = torch.cuda.Stream(x.device)
    stream.wait_stream(torch.cuda.current_stream(x.device))
    try:
        with torch.cuda.stream(stream):
            seconds = _replay_seconds(_capture_all(call, x, weight, bias, dy, calls))
    finally:
        stream.synchronize()
        torch.cuda.empty_cache()  # each graph had a memory pool of its own
    return {name: total / calls for name, total in seconds.items()}


def host_seconds(call: Call, x: Tensor, weight: Tensor, bias: Tensor, dy: Tensor) -> dict[str, float]:
    """Median wall time of an eager call: `inference` without gradients, `training` forward and backward."""
    with torch.no_grad():
        inference = _wall_seconds(lambda: call(x, weight, bias))
    training = _wall_seconds(lambda: torch.autograd.grad(call(x, weight, bias), (x, weight, bias), dy))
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
    call: Call, x: Tensor, weight: Tensor, bias: Tensor, dy: Tensor | None, calls: int
) -> dict[str, _Graph]:
    # Autograd ties a leaf to the stream where it was first used, and a capture may touch no other stream.
    leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in (x, weight, bias)]
    plain_x = x.detach()
    for _ in range(2):  # compiling and autotuning cannot happen during a capture
        y = call(*leaves)
        if dy is not None:
            torch.autograd.grad(y, leaves, dy)
        del y
    torch.cuda.synchronize()

    graphs = {
        "forward": _Graph(lambda: [call(*leaves) for _ in range(calls)]),
        "forward_ceiling": _Graph(lambda: [torch.neg(plain_x) for _ in range(calls)]),
    }
    if dy is not None:
        # Each output is differentiated once: a compiled function with donated buffers refuses `retain_graph`.
        outputs = graphs["forward"].results
        graphs["backward"] = _Graph(lambda: [torch.autograd.grad(y, leaves, dy) for y in outputs])
        graphs["backward_ceiling"] = _Graph(lambda: [torch.add(plain_x, dy) for _ in range(calls)])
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
