"""Looks for tilings that beat those in the shared kernels' tuning.py. It needs a GPU to itself.

    python benchmarks/tune.py tilings.csv

Candidates are built on every core for up to half of the time. Each is then compared with the current tiling's
result and timed briefly. The fastest and the current one are timed again, by the speed study's method. The
file gets every candidate, and the fastest are printed. No source is changed.
"""

import argparse
import multiprocessing
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from unittest.mock import patch

import pandas as pd
import torch
from torch import Tensor

import triton_layernorm
from normlab.subjects.norm import timing
from tilings import backward_tilings, forward_tilings, prefetching_tilings
from triton_layernorm import plans
from triton_layernorm.functional import forget_plans
from triton_layernorm.launch import hardware_of
from triton_layernorm.tuning import Tiling

OPS = ("rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm")
WIDTHS = (50257, 4096, 8192, 5120, 16384, 1024, 128, 65536)  # what is last is lost if time runs out
DTYPE = torch.bfloat16
STAGES = (2, 3, 4)
PROGRAMS_PER_PROCESSOR = (0.87, 1, 1.5, 1.75, 2, 3, 3.5, 4, 6, 7, 8)
BRIEF_CALLS = 8


class Problem(NamedTuple):
    width: int
    op: str
    direction: str
    device: str = "cuda"

    @property
    def adds(self) -> bool:
        return self.op.startswith("add_")

    def tensors(self, rows: int) -> tuple[list[Tensor], list[Tensor]]:
        """The leaves, and for backward the upstream gradients."""
        normal = partial(torch.randn, device=self.device, dtype=DTYPE)
        inputs, upstream = ([normal(rows, self.width) for _ in range(1 + self.adds)] for _ in range(2))
        parameters = [normal(self.width) for _ in range(1 + self.op.endswith("layer_norm"))]
        leaves = [each.requires_grad_() for each in inputs + parameters]
        return leaves, upstream if self.direction == "backward" else []

    def call(self, *leaves: Tensor) -> Sequence[Tensor]:
        inputs, parameters = leaves[: 1 + self.adds], leaves[1 + self.adds :]
        outputs = getattr(triton_layernorm, self.op)(*inputs, (self.width,), *parameters)
        return outputs if self.adds else [outputs]

    def one_pass(self, leaves: list[Tensor], upstream: list[Tensor]) -> Callable[[], Sequence[Tensor]]:
        if self.direction == "forward":
            return partial(self.call, *leaves)
        return partial(torch.autograd.grad, self.call(*leaves), leaves, upstream, retain_graph=True)

    def current(self) -> Tiling:
        added = DTYPE if self.adds else None
        dtypes = DTYPE, DTYPE, None, DTYPE, added, added
        layout = plans.Layout(torch.device(self.device), self.width, *dtypes, self.op.endswith("layer_norm"))
        return getattr(plans, f"{self.direction}_tiling")(layout)

    def candidates(self) -> list[Tiling]:
        if self.direction == "forward":
            return list(forward_tilings(self.width, DTYPE.itemsize))
        tilings = backward_tilings(self.width, DTYPE.itemsize)
        plain = [replace(tiling, stages=stages) for tiling, stages in product(tilings, STAGES)]
        can_prefetch = hardware_of(torch.device(self.device)).h100
        return plain + list(prefetching_tilings(self.current()) if can_prefetch else ())

    @contextmanager
    def tiled(self, tiling: Tiling) -> Iterator[None]:
        try:
            forget_plans()
            with patch.object(plans, f"{self.direction}_tiling", lambda layout: tiling):
                yield
        finally:
            forget_plans()


def _build(job: tuple[Problem, Tiling]) -> tuple[Problem, Tiling, str]:
    """A small call leaves its kernels in Triton's cache. Gives any error, such as a lack of memory."""
    problem, tiling = job
    try:
        with problem.tiled(tiling):
            problem.one_pass(*problem.tensors(rows=2))()[0].sum().item()
    except Exception as error:
        return problem, tiling, type(error).__name__
    return problem, tiling, ""


def build_all(problems: list[Problem], deadline: float) -> dict[Problem, list[Tiling]]:
    jobs = [(problem, tiling) for problem in problems for tiling in problem.candidates()]
    random.Random(0).shuffle(jobs)  # so that a lack of time costs every problem alike
    jobs = [(problem, problem.current()) for problem in problems] + jobs
    outcomes = []
    workers = min(16, multiprocessing.cpu_count())  # each has a CUDA context
    with multiprocessing.get_context("spawn").Pool(workers) as pool, suppress(multiprocessing.TimeoutError):
        pending = pool.imap_unordered(_build, jobs)
        for _ in jobs:
            outcomes.append(pending.next(timeout=max(0, deadline - time.monotonic())))
    errors = [error for *_, error in outcomes if error]
    print(
        f"Tried to build {len(outcomes)} of {len(jobs)}; {len(errors)} failed {sorted(set(errors))}",
        flush=True,
    )
    return {
        each: [tiling for problem, tiling, error in outcomes if problem == each and not error]
        for each in problems
    }


def brief_microseconds(work: Callable[[], Any]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(4_000_000)  # lets the host run ahead
    start.record()
    for _ in range(BRIEF_CALLS):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / BRIEF_CALLS


def _agree(results: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Another order of summing changes a few elements by one rounding."""
    limit = torch.finfo(DTYPE).eps / 2
    return all(torch.dist(a, b) <= limit * b.norm() for a, b in zip(results, expected, strict=True))


def sweep(problem: Problem, built: list[Tiling], elements: int) -> list[dict[str, Any]]:
    leaves, upstream = problem.tensors(max(1, elements // problem.width))
    expected, current = problem.one_pass(leaves, upstream)(), problem.current()
    if problem.direction == "backward":
        built = [
            replace(each, programs_per_processor=n) for each, n in product(built, PROGRAMS_PER_PROCESSOR)
        ]
    times = {}
    for tiling in dict.fromkeys([current, *built]):
        with problem.tiled(tiling):
            work = problem.one_pass(leaves, upstream)
            times[tiling] = brief_microseconds(work) if _agree(work(), expected) else float("inf")

    fastest, shares = min(times, key=times.__getitem__), {}
    for tiling in {current, fastest}:
        with problem.tiled(tiling):
            seconds = timing.device_seconds(problem.call, leaves, upstream, problem.adds)
        shares[tiling] = seconds[f"{problem.direction}_ceiling"] / seconds[problem.direction]
    told = f"{problem.op} {problem.direction} {problem.width}: {shares[current]:.3f} of the ceiling now"
    print(f"{told}, {shares[fastest]:.3f} with {fastest}", flush=True)
    return [
        problem._asdict()
        | asdict(tiling)
        | {"current": tiling == current, "microseconds": taken, "share": shares.get(tiling)}
        for tiling, taken in times.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", help="a CSV file; a tiling with a wrong result has an infinite time")
    parser.add_argument("--ops", nargs="+", choices=OPS, default=OPS)
    parser.add_argument("--widths", nargs="+", type=int, default=WIDTHS)
    parser.add_argument("--minutes", type=float, default=9, help="no new problem is started after this")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is nothing to time without a GPU")

    start, seconds = time.monotonic(), options.minutes * 60
    problems = [Problem(*each) for each in product(options.widths, options.ops, ("forward", "backward"))]
    rows: list[dict[str, Any]] = []
    pd.DataFrame(rows).to_csv(options.out)  # a bad path fails before the work
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    for problem, built in build_all(problems, start + seconds / 2).items():
        if time.monotonic() > start + seconds:
            print(f"No time was left for {problem.op} {problem.direction} {problem.width}")
            continue
        rows += sweep(problem, built, timing.ELEMENTS_PER_GRAPH)
        pd.DataFrame(rows).to_csv(options.out, index=False)


if __name__ == "__main__":
    main()
