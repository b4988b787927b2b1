"""Times targets beside their peers. A result is judged before it is timed."""

import importlib.util
from dataclasses import replace
from itertools import product
from typing import Any

import pandas as pd

from normlab.core.cases import Case
from normlab.core.errors import JobFailed, UsageError
from normlab.core.measurement import Measurement
from normlab.core.targets import public_name
from normlab.params.parameters import parse
from normlab.params.real_shapes import REAL_SHAPES
from normlab.report.progress import progress
from normlab.report.wording import op_name
from normlab.session import limits
from normlab.session.pool import MOST_WORKERS
from normlab.session.session import shared_session
from normlab.studies.judging import environment
from normlab.worker.jobs import Time

Implementations = dict[str, tuple[str, str]]  # a name, to a target and a mode
CALL_SHAPE = (512, 768)
# The host's speed drifts from second to second, so implementations take turns.
CALL_TURNS = 5
JOBS_PER_BUILDER = 3  # for fewer, a worker takes longer to start than it saves
# In place of a mode: eager, with the backward that the shared kernel uses on AMD and for the widest rows.
TWO_LAUNCHES = "two launches"


def implementations(
    targets: Any, modes: Any = "eager", peers: Any = (), tuned: bool = False
) -> Implementations:
    """What to time. cuDNN is left out where it is not installed."""
    chosen = {
        public_name(target) + (f" ({mode})" if mode != "eager" else ""): (target, mode)
        for target in parse("targets", targets)
        for mode in parse("modes", modes)
    }
    known = {"torch": ("torch", "eager"), "inductor": ("torch", "compiled"), "liger": ("liger", "eager")}
    known["two-launch"] = ("triton", TWO_LAUNCHES)
    if importlib.util.find_spec("cudnn"):
        known["cudnn"] = ("cudnn", "eager")
    chosen |= {peer: known[peer] for peer in parse("peers", peers) if peer in known}
    return chosen | ({"inductor (tuned)": ("torch", "tuned")} if parse("tuned", tuned) else {})


def _job(
    how: tuple[str, str], dtype: str, shape: tuple[int, int], op: str, fused_add: bool, host: bool
) -> Time:
    target, mode = how
    case = Case(target, "eager" if mode == TWO_LAUNCHES else mode, dtype, shape, op=parse("op", op))
    return Time(case, host, 0, parse("fused_add", fused_add), two_launches=mode == TWO_LAUNCHES)


def _build_ahead(jobs: list[Time]) -> None:
    """Building takes far longer than timing, and only timing needs the GPU to itself."""
    session = shared_session()
    room = min((limits.side_by_side(job.case, session.environment) for job in jobs), default=0)
    if (workers := min(room, MOST_WORKERS, len(jobs) // JOBS_PER_BUILDER)) > 1:
        with session.workers(workers):
            session.expect_many_cases()
            session.ahead([replace(job, is_rehearsal=True) for job in jobs])


def _timed(named: list[tuple[str, Time]], turns: int = 1) -> pd.DataFrame:
    session = shared_session()
    if not session.has_gpu:
        raise UsageError("there is nothing to time without a GPU")
    session.prepare(job.case for _, job in named)
    _build_ahead([job for _, job in named if not job.on_host])
    rows = []
    lost: dict[Time, tuple[Measurement, dict[str, float]]] = {}
    for turn, (name, job) in progress(list(product(range(turns), named)), "timing", unit="case"):
        case, host = job.case, job.on_host
        try:
            # A target that hung once would cost a whole time limit in each turn.
            measurement, seconds = lost.get(job) or session.remembered(replace(job, turn=turn))
        except JobFailed as error:
            measurement, seconds = lost[job] = Measurement.without_result(case, "crashed", str(error)), {}
        problem = next(
            (f"{n} {f.verdict}: {f.detail}" for n, f in measurement.tensors.items() if f.verdict != "ok"), ""
        )
        for use in ("inference", "training") if host else ("forward", "backward"):
            time = seconds.get(use, float("nan"))
            row = {"implementation": name, "dtype": case.dtype, "rows": case.rows, "width": case.width}
            row |= {"elements": case.elements, "pass": use, "microseconds": time * 1e6}
            row |= {} if host else {"share": seconds.get(f"{use}_ceiling", time) / time}
            rows.append(
                row | {"not timed": "" if use in seconds else problem or "it has no weight or no bias"}
            )
    times = pd.DataFrame(rows)
    times.attrs["environment"] = environment()
    return times


def _over_turns(turns: pd.DataFrame) -> pd.DataFrame:
    """A row for each implementation and pass. A result that was wrong in any turn has no time."""
    keys = ["implementation", "pass"]
    same = turns.groupby(keys)
    problem = same["not timed"].transform("max")
    figures = {"microseconds": "median", "fastest": "min", "slowest": "max"}
    times = {name: same["microseconds"].transform(how).where(problem == "") for name, how in figures.items()}
    return turns.assign(**times, **{"not timed": problem}).drop_duplicates(keys, ignore_index=True)


def time_kernels(
    chosen: Implementations,
    widths: Any,
    dtypes: Any = "bf16",
    elements: int = 2**27,
    op: str = "layer_norm",
    fused_add: bool = False,
) -> pd.DataFrame:
    """GPU time and share of the memory ceiling, forward and backward, at about `elements` elements.

    With `fused_add` a residual is added first: inside the kernel for `triton`, and by torch for the others.
    """
    elements = parse("elements", elements)
    named = [
        (name, _job(how, dtype, (max(1, elements // width), width), op, fused_add, host=False))
        for dtype in parse("dtypes", dtypes)
        for width in parse("widths", widths)
        for name, how in chosen.items()
    ]
    times = _timed(named)
    times.attrs["op"] = op_name(parse("op", op)) + " with a fused add" * parse("fused_add", fused_add)
    return times


def time_real_shapes(chosen: Implementations, dtype: str = "bf16") -> pd.DataFrame:
    """GPU time of all four ops at real models' shapes. `held_out` marks those that were not tuned on."""
    calls = [(shape, name) for shape in REAL_SHAPES for name in chosen]
    dtype = parse("dtype", dtype)
    jobs = [
        (name, _job(chosen[name], dtype, (s.rows, s.width), s.op, s.fused_add, host=False))
        for s, name in calls
    ]
    times = _timed(jobs)
    shapes = [shape for shape, _ in calls for _ in ("forward", "backward")]
    times.insert(0, "model", [shape.model for shape in shapes])
    times.insert(1, "op", ["add_" * shape.fused_add + shape.op for shape in shapes])
    times["held_out"] = [shape.is_held_out for shape in shapes]
    return times


def time_calls(
    chosen: Implementations, dtype: str = "bf16", op: str = "layer_norm", fused_add: bool = False
) -> pd.DataFrame:
    """Wall time of one small call, for inference and for training: the median and the range of its turns."""
    dtype = parse("dtype", dtype)
    named = [(name, _job(how, dtype, CALL_SHAPE, op, fused_add, host=True)) for name, how in chosen.items()]
    return _over_turns(_timed(named, turns=CALL_TURNS))
