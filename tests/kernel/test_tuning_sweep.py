"""The script that chooses tilings, as far as it goes without a clock."""

import importlib
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pandas as pd
import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def tune(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("tune")


def test_every_candidate_covers_its_row(tune, device):
    for width, direction in product(tune.WIDTHS, ("forward", "backward")):
        candidates = tune.Problem(width, "rms_norm", direction, device).candidates()
        assert len(candidates) >= 4, (width, direction)
        for each in candidates:
            lead = 0 if each.run else each.align - 1
            assert each.block * each.chunks * each.slices >= width + lead and each.warps <= 32, each


@pytest.mark.long
@pytest.mark.parametrize(("op", "direction"), [("add_rms_norm", "forward"), ("layer_norm", "backward")])
def test_a_wrong_tiling_is_never_the_fastest(op, direction, tune, device, monkeypatch):
    monkeypatch.setattr(tune, "PROGRAMS_PER_PROCESSOR", (1,))
    monkeypatch.setattr(tune, "brief_microseconds", lambda work: 1.0)
    monkeypatch.setattr(
        tune.timing, "device_seconds", lambda *_: {direction: 2.0, f"{direction}_ceiling": 1.0}
    )
    problem = tune.Problem(257, op, direction, device)
    right = next(each for each in problem.candidates() if each.align == 8 and each.chunks > 1)
    rows = tune.sweep(problem, [replace(right, chunks=1), right], elements=9 * 257)
    assert [row["microseconds"] for row in rows] == [1.0, float("inf"), 1.0]
    assert rows[0]["current"] and rows[0]["share"] == 0.5


@pytest.mark.gpu
def test_the_script_times_candidates(tmp_path):
    options = ["--ops", "add_rms_norm", "--widths", "4096", "--minutes", "2"]
    subprocess.run([sys.executable, BENCHMARKS / "tune.py", tmp_path / "out.csv", *options], check=True)
    tilings = pd.read_csv(tmp_path / "out.csv")
    assert (
        tilings.microseconds.between(10, 1e6).all()
        and tilings[tilings.current].share.between(0.05, 1.2).all()
    )
