"""The search and the shrinker, against a stand-in for the worker."""

import random

import pytest

from normlab import Case
from normlab.core.evidence import Evidence
from normlab.core.measurement import Comparison, Measurement
from normlab.core.variety import CHANGES, Search, Space
from normlab.engine.lab import Lab
from normlab.engine.searching import search

SPACE = Space({"rows": 8, "width": 128}, ("width",), tuple(("x", change) for change in CHANGES))


def lab_for(is_wrong, takes=lambda rows, width: True, space=SPACE, excess=100.0, **settings):
    def shaped(case):
        shape = tuple((space.sizes | dict(case.input.sizes)).values())
        return case.but(shape=shape) if takes(*shape) else None

    def measure(case):
        row = Comparison("wrong" if is_wrong(case) else "ok", elements=1, error_rms=excess, limit_rms=1.0)
        evidence = Evidence(blocks=(32,), configs=(("kernel", 4, f"number {case.usage.config}"),))
        return Measurement(case, {"output": row}, evidence)

    base = Case(
        "f", dtype="fp32", shape=tuple(space.sizes.values()), op="reference", reference="r", example="e"
    )
    return Lab(lambda cases: list(map(measure, cases)), shaped, base, space, Search(**settings))


@pytest.mark.parametrize(
    ("is_wrong", "smallest"),
    [
        (lambda case: case.width.bit_count() > 1, (1, 3)),
        (lambda case: case.rows > 132, (133, 1)),
        (lambda case: case.width > 32768, (1, 32769)),
        (lambda case: case.rows == 1, (1, 1)),
        (lambda case: case.rows % 2 and case.width % 2 and min(case.shape) > 1, (3, 3)),
    ],
)
def test_a_fault_of_size_is_shrunk_to_its_edge(is_wrong, smallest):
    (failure,) = search(lab_for(is_wrong), ["fp32"])
    assert failure.shrunk.failing.shape == smallest and not is_wrong(failure.shrunk.passing)


def test_a_pair_of_changes_keeps_both():
    (failure,) = search(
        lab_for(lambda case: case.width % 2 and case.input.change == ("x", "minus 100")), ["fp32"]
    )
    assert failure.shrunk.failing.input.change and failure.shrunk.failing.shape == (1, 1)


def test_faults_of_size_config_and_value_are_three():
    lab = lab_for(
        lambda case: case.rows == 1 or case.usage.config == 3 or case.input.change == ("x", "times 64")
    )
    assert len(search(lab, ["fp32"])) == 3


def test_one_unlucky_seed_is_no_fault_and_a_steady_small_error_is():
    assert not search(lab_for(lambda case: case.rows == 3 and case.seed == 42, excess=1.1), ["fp32"])
    assert search(lab_for(lambda case: case.rows == 3, excess=1.1), ["fp32"])


@pytest.mark.parametrize("seed", range(10))
def test_only_what_is_allowed_is_run(seed):
    step = random.Random(seed).choice([1, 2, 8, 16])
    lab = lab_for(
        lambda case: False, lambda rows, width: not width % step, sizes={"rows": (2, 5)}, effort=1 + seed % 2
    )
    assert not search(lab, ["fp32"])
    assert {case.rows for case in lab.ran} == {2, 5}
    assert not any(case.width % step for case in lab.ran) and len({case.width for case in lab.ran}) > 5


def test_a_large_example_is_cut_down_and_effort_adds_cases():
    large = Space({"rows": 16384, "width": 8192}, ("width",))
    labs = [lab_for(lambda case: False, space=large, effort=effort) for effort in (1, 3)]
    assert not any(search(lab, ["fp32"]) for lab in labs)
    assert max(case.elements for case in labs[0].ran) <= 2**20 and len(labs[1].ran) > 2.5 * len(labs[0].ran)
