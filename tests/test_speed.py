"""What gets timed, and how the times are summed up."""

from contextlib import nullcontext
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

import normlab
from normlab import plots, sentences
from normlab.core.errors import JobFailed
from normlab.params.real_shapes import REAL_SHAPES, RealShape
from normlab.studies import speed
from normlab.studies.speed import _over_turns
from normlab.subjects.norm import fused_add, timing
from normlab.subjects.norm.binding import bind
from normlab.subjects.norm.op import NormOp
from normlab.worker.benchmark import checked_times
from triton_layernorm import LayerNorm, RMSNorm, plans

MODULES = {
    "triton": {"layer_norm": LayerNorm, "rms_norm": RMSNorm},
    "torch": {"layer_norm": torch.nn.LayerNorm, "rms_norm": torch.nn.RMSNorm},
}


def test_a_timed_target_is_named_with_its_mode():
    chosen = normlab.implementations("liger==0.6.2,triton", "eager,replay")
    assert list(chosen) == ["liger==0.6.2", "liger==0.6.2 (replay)", "triton", "triton (replay)"]


@pytest.mark.gpu
def test_a_dropped_kernel_is_not_timed():
    chosen = normlab.implementations("liger==0.6.2,triton", "replay")
    times = normlab.time_kernels(chosen, 768, elements=2**22).set_index("implementation")
    assert times.loc["liger==0.6.2 (replay)", "microseconds"].isna().all()
    assert (times.loc["triton (replay)", "microseconds"] > 0).all()


@pytest.mark.gpu
def test_a_call_is_timed_afresh_in_each_turn():
    calls = normlab.time_calls(normlab.implementations("triton", peers="torch"))
    assert (
        len(calls) == 4
        and ((calls.fastest < calls.microseconds) & (calls.microseconds < calls.slowest)).all()
    )


def test_a_call_that_was_wrong_in_one_turn_has_no_time():
    turns = pd.DataFrame(
        [("sound", time, "") for time in (9.0, 1.0, 2.0)] + [("racy", 1.0, ""), ("racy", None, "y wrong")],
        columns=["implementation", "microseconds", "not timed"],
    ).assign(**{"pass": "inference"}, rows=512, width=768)
    turns.attrs["environment"] = None
    calls = _over_turns(turns)
    sound, racy = calls[["microseconds", "fastest", "slowest"]].to_numpy().tolist()
    assert sound == [2, 1, 9] and pd.isna(racy).all() and list(calls["not timed"]) == ["", "y wrong"]
    assert "2.0" in [text.get_text() for text in plots.call_cost(calls).axes[0, 0].texts]


@pytest.fixture
def study(monkeypatch):
    """The study in this process, on CPU tensors, with a clock by which every graph takes a millisecond."""
    seen = SimpleNamespace(jobs=[], switches=[])

    class Graph:
        def __init__(self, work):
            self.results = work()
            seen.switches.append((plans.MOST_WAITING > 0, torch.distributed.is_initialized()))

        def seconds(self, replays):
            return [1e-3] * replays

    def answer(job):
        seen.jobs.append(job)
        case = job.case
        if case.target == "liger":
            raise JobFailed("it hung")
        op = NormOp(bind(MODULES[case.target][case.op], case, "cpu"), case, "cpu")
        return checked_times(op, job)

    stream = SimpleNamespace(wait_stream=id, synchronize=lambda: None)
    cuda = {
        "Stream": lambda _: stream,
        "stream": nullcontext,
        "current_stream": id,
        "synchronize": lambda: None,
    }
    for name, stand_in in cuda.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(timing, "_Graph", Graph)
    monkeypatch.setattr(timing, "MOST_CALLS_PER_GRAPH", 1)
    monkeypatch.setattr(timing, "CALLS_PER_HOST_BATCH", 1)
    monkeypatch.setattr(speed, "CALL_SHAPE", (4, 32))
    monkeypatch.setattr(speed, "environment", lambda: None)
    session = SimpleNamespace(has_gpu=True, prepare=list, remembered=answer, environment={"memory_bytes": 0})
    session.workers, session.expect_many_cases = nullcontext, lambda: None
    session.ahead = lambda jobs: [answer(job) for job in jobs]
    monkeypatch.setattr(speed, "shared_session", lambda: session)
    seen.environment = session.environment
    return seen


REAL_OPS = [(op, adds) for op in ("layer_norm", "rms_norm") for adds in (False, True)]
on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the study itself")


@on_a_cpu
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("modes", ["eager", pytest.param("aot_eager", marks=pytest.mark.long)])
def test_each_op_is_judged_and_timed_against_its_own_ceiling(modes, op, adds, study):
    with torch._dynamo.config.patch(error_on_recompile=True):  # the program that is timed was judged
        times = normlab.time_kernels(
            normlab.implementations("triton,torch", modes), 32, "fp32", 128, op, adds
        )
    assert list(times["not timed"]) == [""] * 4
    assert list(times.share) == pytest.approx([4 / 3 if adds else 1] * 4)
    assert {job.case.op for job in study.jobs} == {op}


@on_a_cpu
@pytest.mark.parametrize("spoil", [lambda total: total * 2, torch.detach], ids=["value", "gradient"])
def test_a_wrong_sum_is_not_timed(spoil, study, monkeypatch):
    def with_add(op):
        return lambda residual, x: (op.function(x + residual), spoil(x + residual) + 0 * x)

    monkeypatch.setattr(fused_add, "with_add", with_add)
    times = normlab.time_kernels(normlab.implementations("torch"), 32, "fp32", 128, "rms_norm", True)
    assert times.microseconds.isna().all() and times["not timed"].str.startswith("sum wrong").all()


@on_a_cpu
@pytest.mark.parametrize(("memory", "rehearsed"), [(2**30, 6), (2**14, 0)])
def test_kernels_are_built_ahead_where_there_is_room_and_nothing_is_timed_then(memory, rehearsed, study):
    study.environment["memory_bytes"] = memory
    times = normlab.time_kernels(normlab.implementations("torch"), "2,4,8,16,32,64", "fp32", 128)
    assert [job.is_rehearsal for job in study.jobs] == [True] * rehearsed + [False] * 6
    assert len(study.switches) == 6 * 4 and times.share.notna().all()


@on_a_cpu
def test_all_are_timed_in_a_process_group_and_one_peer_never_waits(study):
    chosen = normlab.implementations("torch", peers="two-launch")
    normlab.time_kernels(dict(reversed(chosen.items())), 32, "fp32", 128)
    assert study.switches == [(False, True)] * 4 + [(True, True)] * 4


@on_a_cpu
def test_a_target_that_hangs_is_tried_in_one_turn_only(study):
    calls = normlab.time_calls(normlab.implementations("torch,liger"), "fp32", "rms_norm", fused_add=True)
    assert [job.case.target for job in study.jobs].count("liger") == 1
    assert list(calls.microseconds.notna()) == [True, True, False, False]


@pytest.mark.gpu
@pytest.mark.parametrize("adds", [False, True])
def test_rms_norm_is_timed_on_both_backward_paths(adds):
    chosen = normlab.implementations("triton", peers="inductor,two-launch")
    times = normlab.time_kernels(chosen, 16384, op="rms_norm", fused_add=adds)
    assert times.share.between(0.05, 1.2).all(), times


@on_a_cpu
def test_real_shapes_are_set_beside_the_best_peer_and_only_those_held_out_count(study, monkeypatch):
    shapes = [
        RealShape(f"model {at}", op, adds, 3, 16 + at, at > 0) for at, (op, adds) in enumerate(REAL_OPS)
    ]
    monkeypatch.setattr(speed, "REAL_SHAPES", shapes)
    times = normlab.time_real_shapes(normlab.implementations("triton", peers="torch,liger"), "fp32")
    assert [(job.case.op, job.fused_add) for job in study.jobs[::3]] == REAL_OPS
    is_own = times.implementation == "triton"
    times.loc[is_own, "microseconds"] /= times.width[is_own].map({16: 100, 17: 8, 18: 2, 19: 0.5})
    assert "At 3 shapes" in (told := sentences.real_shapes(times, "triton"))
    assert "2.00 forward, and 0.50 at the worst" in told
    times.attrs["environment"] = normlab.environment()
    assert len(plots.real_shapes(times, "triton").axes[0, 0].patches) == 4


def test_half_of_the_real_shapes_of_each_op_are_held_out():
    assert len({(each.rows, each.width) for each in REAL_SHAPES}) == len(REAL_SHAPES) >= 30
    for op in REAL_OPS:
        held_out = [each.is_held_out for each in REAL_SHAPES if (each.op, each.fused_add) == op]
        assert 2 * sum(held_out) == len(held_out) > 0
