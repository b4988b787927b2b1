"""Kernels that people use, against references of our own: no false alarm, and no planted fault missed."""

import pytest

import normlab
from helpers import check_op, kinds, target
from normlab.studies.checking import chosen_cases

pytestmark = pytest.mark.any_device
NAMES = [
    "rms_norm",
    "fused_add",
    "swiglu",
    "geglu",
    "rope",
    "softmax",
    "cross_entropy",
    "matmul",
    "exact_matmul",
]


def judged(name, op, seeds, **options):
    code = {role: target("liger_ops", f"{op}_{role}") for role in ("reference", "example")}
    cases = [
        case
        for seed in seeds
        for case in chosen_cases(target("liger_ops", name), seed=seed, **code, **options)
    ]
    return normlab.judge(cases)


@pytest.mark.parametrize("seeds", [1, pytest.param(20, marks=[pytest.mark.sweep, pytest.mark.gpu])])
@pytest.mark.parametrize("name", NAMES)
def test_no_tensor_is_wrong(name, seeds):
    table = judged(name, name, range(seeds), dtypes="bf16,fp16,fp32", modes="eager").table
    assert set(table.verdict) == {"ok"}, table[table.verdict != "ok"].detail.tolist()
    assert set(table.role) == {"output", "gradient"} and table.groupby(["seed", "dtype"]).ngroups == 3 * seeds


@pytest.mark.parametrize("name", NAMES)
def test_one_percent_is_found_in_fp32_and_a_mistake_in_every_dtype(name):
    for fault, role in (("output_off", "output"), ("gradient_off", "gradient")):
        table = judged(f"{name}_{fault}", name, [0], modes="eager").table
        assert set(table[table.verdict == "wrong"].role) == {role}
    assert all(
        each.faulty for each in judged(f"{name}_mistaken", name, [0], dtypes="bf16,fp16,fp32", modes="eager")
    )


@pytest.mark.long
@pytest.mark.parametrize(("name", "notes"), [("matmul", ["tf32"]), ("exact_matmul", [])])
def test_tf32_is_a_note(name, notes):
    results = check_op("liger_ops", name, modes="eager")
    assert [finding.kind for finding in results.findings] == [*notes, "index-overflow"] and not results.faults


@pytest.mark.long
def test_a_backward_that_writes_over_its_inputs_is_judged_compiled_too():
    results = check_op("liger_ops", "swiglu", modes="eager,compiled", allow="input-overwritten")
    results.assert_ok()
    assert results.findings[0].kind == "input-overwritten"
    assert results.one(mode="compiled").having("ok") == ("output", "gate.grad", "up.grad")


def test_the_newest_swiglu_is_dropped_in_replay():
    judged("swiglu", "swiglu", [0], modes="eager")  # this file has put another Liger on sys.path
    results = check_op("newest_liger", "swiglu", modes="eager,replay")
    assert kinds(results)[0] == "kernel-dropped"
    assert results.faults[0].location == "liger_kernel/ops/swiglu.py:79"
