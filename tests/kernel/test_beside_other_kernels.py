"""Backward counts on no more of the GPU than one row needs."""

import pytest
import torch
import triton
import triton.language as tl
from gpu_builds import launches_of_training
from layernorm_checks import assert_same_bits, ours, random_inputs, results
from norms import LAYER_NORM
from triton.language.extra.cuda import globaltimer

from triton_layernorm import plans, tuning
from triton_layernorm.functional import forget_plans

BF16 = torch.bfloat16


@pytest.mark.parametrize(
    ("gpu", "width", "count"), [("sm_90", 65536, 1), ("sm_90", 400_000, 2), ("gfx942", 65536, 2)]
)
def test_a_row_takes_two_launches_only_where_its_programs_cannot_wait(gpu, width, count):
    launches = launches_of_training(LAYER_NORM, width, BF16, gpu)
    assert [each.name for each in launches].count("backward_sliced") == count


@pytest.fixture
def new_plans():
    forget_plans()
    yield forget_plans
    forget_plans()


@pytest.mark.gpu
@pytest.mark.parametrize("width", [16384, 50257])
def test_two_launches_give_the_same_bits(width, new_plans, monkeypatch):
    inputs = random_inputs(700, width, BF16, "cuda")
    waiting = results(ours, inputs)
    monkeypatch.setattr(plans, "MOST_WAITING", 0)
    new_plans()
    assert_same_bits(results(ours, inputs), waiting)


@pytest.mark.gpu
def test_far_more_programs_than_can_run_at_once_do_not_block_each_other(new_plans, monkeypatch):
    inputs = random_inputs(2000, 40000, BF16, "cuda")
    usual = results(ours, inputs, ["dw", "db"])
    monkeypatch.setattr(tuning, "most_groups", lambda *_: 1000)
    new_plans()
    assert_same_bits(results(ours, inputs, ["dw", "db"]), usual)


@triton.jit(do_not_specialize=["nanoseconds"])
def _stay_resident(Ends, nanoseconds: tl.int64):
    now = globaltimer()
    end = now + nanoseconds
    while now < end:
        now = globaltimer()
    tl.store(Ends + tl.program_id(0), now)


@pytest.mark.gpu
@pytest.mark.whole_gpu
@pytest.mark.parametrize("width", [4096, 16384, 262144])
def test_backward_ends_while_another_kernel_is_resident(width):
    # The other kernel stands for a pending receive. It ends by itself, so a failure here is no hang.
    inputs = random_inputs(512, width, BF16, "cuda")
    ends = torch.empty(16, dtype=torch.int64, device="cuda")
    ours_stream, other_stream = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    # The first round loads the kernels and allocates, either of which may wait for the GPU.
    for nanoseconds in (1, 1_000_000_000):
        with torch.cuda.stream(other_stream):
            _stay_resident[(16,)](ends, nanoseconds, num_warps=16)
        with torch.cuda.stream(ours_stream):
            torch.cuda._sleep(20_000_000)  # so that the other kernel starts first
            results(ours, inputs)
        ours_stream.synchronize()
        was_still_resident = not other_stream.query()
        torch.cuda.synchronize()
    assert was_still_resident


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width"), [(4, 4096), (600, 768), (300, 16384)])
def test_a_chain_of_norms_in_a_graph_reads_what_the_one_before_wrote(rows, width):
    inputs = random_inputs(rows, width, BF16, "cuda")

    def chain(wait):
        x = inputs.x
        for _ in range(8):
            wait()
            x = results(ours, inputs._replace(x=x))["dx"]
        return x

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = chain(lambda: None)
    for _ in range(5):
        graph.replay()
        assert torch.equal(actual, expected)
