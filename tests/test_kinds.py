import re

import pytest
import torch

import layernorm_specimens
import normlab
from helpers import SMALL, kinds, target
from normlab.session.session import shared_session
from targets import faulty

KINDS = "|".join(kind.replace("-", "_") for kind in layernorm_specimens.SPECIMENS)
ON_A_GPU = [pytest.mark.sweep, pytest.mark.gpu]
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
    (target("correct", "with_optional_parameters"), "layer_norm"),
    (target("correct", "CachesForInference"), "layer_norm"),
]
SUMMARIES = {
    "other_convention_unbiased": "y fits a variance over n - 1,",
    "other_convention_eps_outside": "y fits eps outside the root,",
    "other_convention_eps_fixed": "y fits eps fixed at 1e-05,",
    "other_convention_rms": "y fits RMSNorm in place of LayerNorm,",
    "strides_ignored_dy": "A dense copy of dy",
    "gradient_reduction_twice": "counts them 2, 1, 1",
}
CONDITIONS = {
    "special_case_without_grad_mode": "no_grad",
    "special_case_frozen_x": "x frozen",
    "special_case_lora": "weight and bias frozen",
    "special_case_master_weights": "fp32 parameters (weights) with bf16 input",
    "special_case_autocast": "autocast",
    "special_case_rank": "rank 4",
    "special_case_wide": "a width of 16385, where 16384 is still right",
    "special_case_many_narrow_rows": "a row count of 1501, where 1500 is still right",
    "special_case_tiny_eps": "eps 1e-12",
    "special_case_nan_spreads": "a NaN in another row",
    "special_case_inference_mode": "torch.inference_mode",
    "special_case_eval_mode": "eval mode",
    "special_case_no_bias": "None for bias",
    "special_case_small_gradients": "small upstream gradients",
    "special_case_large_gradients": "large upstream gradients",
    "special_case_hides_overflow": "infinite upstream gradients",
    "special_case_scaled_row_sum": "(times 2^11), together with a width of ",
    "special_case_scaled_product": "(times 2^11), together with the input's values (scale 30)",
    "special_case_model_width": "a width of ",
    "special_case_wide_in_inference": "no_grad, together with a width of ",
    "special_case_rank_in_fine_tuning": "with bf16 input, together with an input of rank 4",
    "shared_state_second_backward": "a second backward",
    "shared_state_packed_for_eval": "updated in place",
    "shared_state_one_output": "two calls alive",
    "shared_state_stale_weight": "updated in place",
    "shared_state_keyed_by_version": "updated in place",
    "shared_state_cached_without_gradient": "an earlier call under no_grad",
    "shared_state_length_kept_for_each_batch": "earlier calls with other sizes",
    "shared_state_length_kept_globally": "earlier calls with other sizes",
    "shared_state_rows_left_in_a_workspace": "earlier calls with other sizes",
    "shared_state_in_decoding": "two calls alive",
    "special_case_eval_mode_detaches": "eval mode",
    "target_error_in_inference": "no_grad",
}
FAULTY = [name for name in vars(faulty) if re.match(KINDS, name)]
# The quick run has only these, in one dtype. The sweep has the others, in all three.
QUICK = {
    "rms_in_fp32",
    "input_overwritten_weight",
    "strides_ignored_dy",
    "gradient_reduction_twice",
    "special_case_lora",
}


def check(name, file="faulty"):
    return normlab.check(
        target(file, name),
        shape=SMALL,
        modes="eager",
        dtypes="fp32" if name in QUICK or file == "scenarios" else None,
    )


def marks(name):
    return [] if name in QUICK else [pytest.mark.sweep]


def kernels(names):
    return [pytest.param(name, marks=marks(name)) for name in names]


def kind_in(name):
    return re.match(f"{KINDS}|target_error", name)[0].replace("_", "-")


@pytest.mark.parametrize("name", kernels(name for name in FAULTY if name not in SUMMARIES | CONDITIONS))
def test_a_fault_written_another_way_gets_its_kind(name):
    # Its backward follows the usual formula, and so not its own forward.
    others = ["gradient-formula"] * (name == "other_convention_in_forward_only")
    assert kinds(check(name)) == [kind_in(name), *others]


@pytest.mark.parametrize("name", kernels(SUMMARIES))
def test_the_finding_says_what_was_seen(name):
    results = check(name)
    assert kinds(results) == [kind_in(name)]
    assert SUMMARIES[name] in results.faults[0].summary


@pytest.mark.parametrize("name", kernels(CONDITIONS))
def test_the_condition_is_named_and_the_script_meets_it(name, run_script):
    (finding,) = check(name).faults
    assert finding.kind == kind_in(name)
    assert CONDITIONS[name] in finding.condition
    with pytest.raises((AssertionError, NameError)):
        run_script(finding.script)
    sound = "Sound" if isinstance(vars(faulty)[name], type) else "_norm"
    run_script(finding.script.replace(f"import {name} as", f"import {sound} as"))


def test_a_fused_optimiser_leaves_the_version_counter_alone_as_the_probe_does():
    weight = torch.nn.Parameter(torch.ones(4))
    weight.grad = torch.ones(4)
    torch.optim.AdamW([weight], fused=True).step()
    assert weight[0] < 1 and weight._version == 0


@pytest.mark.sweep
@pytest.mark.parametrize("seed", [0, 2, 5])
def test_small_weights_are_one_cause_wherever_they_show(seed, run_script):
    results = normlab.check(target("scenarios", "rebuilds_x_from_y"), shape=SMALL, modes="eager", seed=seed)
    (finding,) = results.faults
    assert finding.kind == "degenerate-input" and "rebuilds x from y" in finding.summary
    with pytest.raises(AssertionError):
        run_script(finding.script)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "kind"),
    [("rebuilds_x_from_y", "degenerate-input"), ("rounds_twice_with_many_rows", "special-case")],
)
def test_lost_digits_in_many_rows_are_no_index_overflow(name, kind):
    results = normlab.check(target("scenarios", name), shape="32768,33", dtypes="fp32", modes="eager", seed=2)
    assert kinds(results) == [kind] and results.one().faulty


@pytest.mark.long
def test_another_convention_hides_no_second_fault():
    assert kinds(check("two_faults", "scenarios")) == ["other-convention", "strides-ignored"]


@pytest.mark.long
def test_a_stray_store_hides_no_input_that_is_really_overwritten():
    summaries = {each.kind: each.summary for each in check("strays_and_overwrites_x", "scenarios").faults}
    assert set(summaries) == {"out-of-bounds", "input-overwritten"}
    assert summaries["input-overwritten"].endswith("The call changed x.")  # and no size is blamed


@pytest.mark.long
def test_a_stray_store_hides_no_result_that_only_compiling_spoils():
    kernel = target("scenarios", "strays_into_its_output_when_compiled")
    results = normlab.check(kernel, shape=SMALL, dtypes="fp32", modes="eager,compiled")
    assert kinds(results) == ["out-of-bounds", "miscompiled"] and results.one(mode="compiled").faulty


@pytest.mark.long
@pytest.mark.parametrize(
    ("file", "name", "allowed", "faults"),
    [
        ("scenarios", "strays_into_its_output_when_compiled", "out-of-bounds", ["miscompiled"]),
        ("scenarios", "first_call_and_compiled_calls_are_wrong", "unrepeatable", ["miscompiled"]),
        ("scenarios", "overwrites_x_and_drifts_when_compiled", "input-overwritten", ["miscompiled"]),
        ("scenarios", "ignores_strides_and_drifts_when_compiled", "strides-ignored", ["miscompiled"]),
        ("faulty", "unrepeatable_noise", "unrepeatable", []),
        ("faulty", "input_overwritten_x", "input-overwritten", []),
    ],
)
def test_an_allowed_kind_does_not_pass_a_result_that_only_compiling_spoils(file, name, allowed, faults):
    kernel = target(file, name)
    results = normlab.check(kernel, shape=SMALL, dtypes="fp32", modes="eager,compiled", allow=allowed)
    assert kinds(results) == faults
    assert allowed in [finding.kind for finding in results.findings]


@pytest.mark.long
def test_a_first_call_that_is_wrong_in_each_of_several_workers_is_one_fault(monkeypatch):
    monkeypatch.setenv("NORMLAB_WORKERS", "3")
    (fault,) = check("first_call_and_compiled_calls_are_wrong", "scenarios").faults
    assert (fault.kind, fault.condition) == ("unrepeatable", None) and fault.case.width <= 64


@pytest.mark.long
def test_an_allowed_fault_near_the_limit_may_cross_it_when_compiled():
    kernel, allowed = target("scenarios", "inexact_and_past_the_limit_when_compiled"), "narrow-intermediate"
    results = normlab.check(kernel, shape=SMALL, dtypes="bf16", modes="eager,compiled", allow=allowed)
    assert results.one(mode="compiled").faulty and not results.one(mode="eager").faulty
    assert kinds(results) == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("allowed", "faults"), [("", ["miscompiled", "stream-ignored"]), ("stream-ignored", ["miscompiled"])]
)
def test_a_launch_that_a_cuda_graph_loses_is_a_fault_even_if_its_cause_is_allowed(allowed, faults):
    kernel = target("default_stream", "layer_norm")
    results = normlab.check(kernel, shape=SMALL, dtypes="fp32", modes="eager,reduce-overhead", allow=allowed)
    assert results.one(mode="reduce-overhead").faulty
    assert sorted(kinds(results)) == faults


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=ON_A_GPU) for seed in range(1, 20))])
@pytest.mark.parametrize(
    ("correct", "op"),
    [pytest.param(correct, op, marks=marks(correct.rpartition(":")[2])) for correct, op in CORRECT],
    ids=lambda value: value.rpartition(":")[2],
)
def test_a_correct_kernel_gets_no_fault(correct, op, seed):
    results = normlab.check(correct, op, shape=SMALL, modes="eager", seed=seed)
    assert {each.kind for each in results.findings} <= {"index-overflow"} and not results.faults
    assert all("y" in seen.having("ok") for seen in results)


@pytest.mark.sweep
@pytest.mark.parametrize(("correct", "op"), CORRECT[1:], ids=lambda value: value.rpartition(":")[2])
def test_no_probe_is_wrong_on_other_seeds(correct, op):
    probes = [each.case for each in normlab.check(correct, op, shape=SMALL, modes="eager").probes]
    again = normlab.judge(
        case.but(seed=seed) for seed in range(3) for case in probes if case.elements < 2**13
    )
    assert [str(each.case) for each in again if each.faulty] == []


@pytest.mark.long
def test_a_backward_that_frees_what_it_saved_is_no_fault():
    results = normlab.check(target("correct", "FreesWhatItSaved"), shape=SMALL, modes="eager")
    (note,) = results.findings
    assert note.kind == "refused" and "a second backward" in note.summary


def test_two_sums_that_are_both_near_zero_are_no_fault():
    kernel = target("correct", "RoundsTwice")
    cases = [normlab.Case(kernel, "eager", "fp16", (2050, 2), op="rms_norm", seed=seed) for seed in range(60)]
    assert all(each.having("ok") == ("y", "dx", "dw") for each in normlab.judge(cases))


def test_a_kernel_without_backward_compiles_too():
    results = normlab.judge(normlab.cases(CORRECT[4][0], "replay", shape=SMALL))
    seen = results.one()
    assert seen.having("ok") == ("y",) and seen.having("skipped") == ("dx", "dw")
    assert "_welford" in seen.evidence.launches


@pytest.mark.whole_gpu
@pytest.mark.gpu
def test_huge_finds_32_bit_offsets():
    if torch.cuda.mem_get_info()[0] < 60e9:
        pytest.skip("needs 60 GB of free GPU memory")
    results = normlab.check(
        target("scenarios", "offsets_in_32_bits"), dtypes="bf16", modes="eager", huge=True, backward=False
    )
    shared_session().close()  # it holds on to that memory
    assert kinds(results) == ["index-overflow"] and "2,147,483,648 elements" in results.faults[0].summary
