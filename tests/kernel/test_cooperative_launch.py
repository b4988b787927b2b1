"""When the wide backward may wait for the whole GPU, and that it otherwise does not."""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from gpu_builds import launches_of
from layernorm_checks import assert_same_bits, ours, random_inputs, results
from triton.language.extra.cuda import globaltimer

from triton_layernorm import plans
from triton_layernorm.cooperation import SWITCH
from triton_layernorm.functional import forget_plans

WIDE = 16384


@pytest.fixture(autouse=True)
def one_gpu_and_no_switch(monkeypatch):
    monkeypatch.delenv(SWITCH, raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


@contextmanager
def _in_a_job():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _step():
    results(ours, random_inputs(3, WIDE, torch.bfloat16, "cpu"))


def _which_cooperate(work, gpu="sm_90"):
    wide = [launch for launch in launches_of(work, gpu) if launch.name == "backward_sliced"]
    return [launch.options.get("launch_cooperative_grid", False) for launch in wide]


def test_joining_a_job_ends_cooperation_even_for_a_plan_already_in_use():
    def before_and_after_joining():
        _step()
        with _in_a_job():
            _step()

    assert _which_cooperate(before_and_after_joining) == [True, False, False]


def test_a_process_with_several_gpus_does_not_cooperate(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert _which_cooperate(_step) == [False, False]


def test_the_switch_overrides_the_default_either_way(monkeypatch):
    monkeypatch.setenv(SWITCH, "0")
    assert _which_cooperate(_step) == [False, False]
    monkeypatch.setenv(SWITCH, "1")
    with _in_a_job():
        assert _which_cooperate(_step) == [True]
    assert _which_cooperate(_step, "gfx942") == [False, False]


def test_a_mistyped_switch_is_refused(monkeypatch):
    monkeypatch.setenv(SWITCH, "off")
    with pytest.raises(ValueError, match=f"{SWITCH} must be 0, 1 or unset, not 'off'"):
        _which_cooperate(_step)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [WIDE, 50257])
def test_both_paths_give_the_same_bits(width, monkeypatch):
    inputs = random_inputs(700, width, torch.bfloat16, "cuda")
    cooperative = results(ours, inputs)
    monkeypatch.setenv(SWITCH, "0")
    assert_same_bits(results(ours, inputs), cooperative)


@pytest.mark.gpu
def test_a_refused_cooperative_launch_falls_back_and_keeps_the_bits():
    forget_plans()
    inputs = random_inputs(2000, 40000, torch.bfloat16, "cuda")
    waiting = results(ours, inputs, ["dw", "db"])
    forget_plans()
    layout = plans.Layout(inputs.x.device, 40000, *[torch.bfloat16] * 4)
    plan = plans.backward_plan(layout, False, True, False, False)
    assert plan.walk._may_wait
    plan._most_groups = 2000  # far more programs than can run at once
    assert_same_bits(results(ours, inputs, ["dw", "db"]), waiting)
    assert not plan.walk._may_wait
    forget_plans()


@triton.jit(do_not_specialize=["nanoseconds"])
def _stay_resident(Ends, nanoseconds: tl.int64):
    now = globaltimer()
    end = now + nanoseconds
    while now < end:
        now = globaltimer()
    tl.store(Ends + tl.program_id(0), now)


@pytest.mark.gpu
def test_in_a_job_backward_ends_while_another_kernel_is_resident():
    # The other kernel stands for a pending receive. It ends by itself, so a failure here is no hang.
    inputs = random_inputs(1024, WIDE, torch.bfloat16, "cuda")
    ends = torch.empty(16, dtype=torch.int64, device="cuda")
    ours_stream, other_stream = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with _in_a_job():
        # The first round loads the kernels and allocates, either of which may wait for the GPU.
        for nanoseconds in (1, 2_000_000_000):
            with torch.cuda.stream(other_stream):
                _stay_resident[(16,)](ends, nanoseconds, num_warps=16)
            with torch.cuda.stream(ours_stream):
                torch.cuda._sleep(20_000_000)  # so that the other kernel starts first
                results(ours, inputs)
            ours_stream.synchronize()
            was_still_resident = not other_stream.query()
            torch.cuda.synchronize()
    assert was_still_resident
