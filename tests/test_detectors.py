import re

import pytest
import torch

import layernorm_specimens
import normlab
from helpers import SMALL, kinds, target
from normlab.session.session import shared_session
from targets import faulty

KINDS = "|".join(kind.replace("-", "_") for kind in layernorm_specimens.SPECIMENS)
CORRECT = [
    ("triton", "layer_norm"),
    (target("correct", "torch_in_fp32"), "layer_norm"),
    (target("correct", "by_hand"), "layer_norm"),
    (target("correct", "SumsRowByRow"), "layer_norm"),
    (target("correct", "welford_without_bias_or_backward"), "layer_norm"),
    (target("correct", "rms_in_fp32"), "rms_norm"),
    (target("correct", "RoundsTwice"), "rms_norm"),
    (target("correct", "with_options"), "layer_norm"),
    (target("correct", "widens_its_output"), "layer_norm"),
    (target("correct", "NamesItsOwnEps"), "layer_norm"),
]


def check(name):
    return normlab.check(target("faulty", name), shape=SMALL, modes="eager")


@pytest.mark.parametrize("name", [name for name in vars(faulty) if re.match(KINDS, name)])
def test_a_fault_written_another_way_gets_its_kind(name):
    assert kinds(check(name)) == [re.match(KINDS, name)[0].replace("_", "-")]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("other_convention_unbiased", "y fits a variance over n - 1,"),
        ("other_convention_eps_outside", "y fits eps outside the root,"),
        ("other_convention_eps_fixed", "y fits eps fixed at 1e-05,"),
        ("other_convention_rms", "y fits RMSNorm in place of LayerNorm,"),
        ("strides_ignored_dy", "A dense copy of dy"),
        ("gradient_reduction_twice", "counts them 2, 1, 1"),
    ],
)
def test_the_finding_says_what_was_seen(name, words):
    assert words in check(name).faults[0].summary


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("special_case_without_grad_mode", "no_grad"),
        ("special_case_frozen_x", "x frozen"),
        ("special_case_lora", "weight and bias frozen"),
        ("special_case_master_weights", "fp32 parameters (weights) with bf16 input"),
        ("special_case_autocast", "autocast"),
        ("special_case_rank", "rank 4"),
        ("special_case_wide", "a width of 16385, where 16384 is still right"),
        ("special_case_many_narrow_rows", "a row count of 1501, where 1500 is still right"),
        ("special_case_tiny_eps", "eps 1e-12"),
        ("special_case_nan_spreads", "a NaN in another row"),
        ("shared_state_one_output", "two calls alive"),
        ("shared_state_stale_weight", "updated in place"),
        ("target_error_in_inference", "no_grad"),
    ],
)
def test_the_condition_is_named_and_the_script_meets_it(name, words, run_script):
    (finding,) = check(name).faults
    assert words in finding.condition
    with pytest.raises((AssertionError, NameError)):
        run_script(finding.script)
    run_script(finding.script.replace(f"import {name} as", "import _norm as"))


def test_another_convention_hides_no_second_fault():
    assert kinds(check("two_faults")) == ["other-convention", "strides-ignored"]


@pytest.mark.parametrize("seeds", [1, pytest.param(20, marks=[pytest.mark.long, pytest.mark.gpu])])
@pytest.mark.parametrize(("correct", "op"), CORRECT, ids=lambda value: value.rpartition(":")[2])
def test_a_correct_kernel_gets_no_fault(correct, op, seeds):
    for seed in range(seeds):
        results = normlab.check(correct, op, shape=SMALL, modes="eager", seed=seed)
        assert not results.findings and all("y" in seen.having("ok") for seen in results), f"seed {seed}"


@pytest.mark.long
@pytest.mark.parametrize(("correct", "op"), CORRECT[1:], ids=lambda value: value.rpartition(":")[2])
def test_no_probe_is_wrong_on_other_seeds(correct, op):
    probes = [each.case for each in normlab.check(correct, op, shape=SMALL, modes="eager").probes]
    again = normlab.judge(
        case.but(seed=seed) for seed in range(3) for case in probes if case.elements < 2**13
    )
    assert [str(each.case) for each in again if each.faulty] == []


def test_two_sums_that_are_both_near_zero_are_no_fault():
    kernel = target("correct", "RoundsTwice")
    cases = [normlab.Case(kernel, "eager", "fp16", (2050, 2), op="rms_norm", seed=seed) for seed in range(60)]
    assert all(each.having("ok") == ("y", "dx", "dw") for each in normlab.judge(cases))


def test_a_kernel_without_backward_compiles_too():
    results = normlab.judge(normlab.cases(CORRECT[4][0], "replay", shape=SMALL))
    seen = results.one()
    assert seen.having("ok") == ("y",) and seen.having("skipped") == ("dx", "dw")
    assert "_welford" in seen.evidence.launches


@pytest.mark.gpu
def test_huge_finds_32_bit_offsets():
    if torch.cuda.mem_get_info()[0] < 60e9:
        pytest.skip("needs 60 GB of free GPU memory")
    results = normlab.check(
        target("faulty", "offsets_in_32_bits"), dtypes="bf16", modes="eager", huge=True, backward=False
    )
    shared_session().close()  # it holds on to that memory
    assert kinds(results) == ["index-overflow"] and "2,147,483,648 elements" in results.faults[0].summary
