"""What gets timed, and how the times are summed up."""

import pandas as pd
import pytest

import normlab
from normlab import plots
from normlab.studies.speed import _over_turns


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
