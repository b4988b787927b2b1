"""The comparison on its own, over many plain ops: sound ways pass, and spoilt results do not."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from normlab import Case
from normlab.core.measurement import Reason
from normlab.judging.spread import Spread
from normlab.subjects.norm.binding import bind
from normlab.subjects.norm.op import NormOp
from plain_ops import DEVICE, OPS, Judge, example, in_fp32, sound_ways

pytestmark = pytest.mark.any_device
BF16, FP16, FP32 = DTYPES = torch.bfloat16, torch.float16, torch.float32
SEEDS = [range(3), *(pytest.param(range(n, n + 10), marks=pytest.mark.sweep) for n in (3, 13))]
# On a CPU, torch keeps these ops' means in 16 bits for backward, which is a fault once a mean is large.
NARROW_MEANS = ("layer norm", "variance")


def randn(*shape, dtype=FP32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def verdicts(compared):
    return {each.verdict for each in compared.values()}


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
@pytest.mark.parametrize("name", OPS)
def test_no_sound_way_is_wrong(name, seeds):
    op = OPS[name]
    for seed in seeds:
        pick, dtype = random.Random(f"{name} {seed}").choice, DTYPES[seed % 3]
        shape, scale = (pick([1, 7, 32, 100]), pick([5, 33, 128, 768])), pick([1, 2**-10, 0.1, 8])
        offset = pick([0, 10, 2000] if dtype == FP32 else [0] if name in NARROW_MEANS else [0, 1, 10])
        reference = pick([op.steps, in_fp32(op.steps), op.fused or op.steps])
        judge = Judge(reference, example(op, shape, dtype, scale, offset, seed))
        for way, function in sound_ways(op).items():
            if (name, way, DEVICE) == ("layer norm", "fused", "cpu") and dtype != FP32:
                continue  # it adds up the weight's gradient in 16 bits
            assert "wrong" not in verdicts(judge(function)), (way, shape, dtype, scale, offset)


@pytest.mark.parametrize("scale", [64, 4096])
def test_a_saved_log_sum_exp_is_sound_for_large_logits(scale):
    op = OPS["cross entropy"]
    assert "wrong" not in verdicts(Judge(op.fused, example(op, (4, 1024), FP32, scale))(op.reordered))


def test_a_result_may_underflow():
    judge = Judge(F.silu, (randn(4, 64) - 100,))
    assert "wrong" not in verdicts(judge(lambda x: x * x.sigmoid().where(x > -88, 0.0)))


def spoilt(tensor):
    """With its largest element's row or column, or its second half, off by half."""
    grid = tensor.reshape(-1, *tensor.shape[-1:]).reshape(-1, tensor.shape[-1:].numel())
    row, column = divmod(int(grid.abs().argmax()), grid.shape[1])
    for place in (row, (slice(None), column), (slice(None), slice(grid.shape[1] // 2, None))):
        copy = grid.clone()
        copy[place] *= 1.5
        yield from [] if copy.equal(grid) else [copy.view_as(tensor)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OPS)
def test_a_result_passes_until_it_is_spoilt(name, dtype):
    reference = in_fp32(OPS[name].steps)
    judge = Judge(reference, example(OPS[name], (32, 96), dtype))
    judge.op._truth.refine = lambda: False  # only quicker: the next test has the further runs
    for tensor, result in judge.results(reference).items():
        passed = judge.compare({tensor: result})[tensor]
        assert passed.verdict == "ok" and passed.sensitivity < (1e-4 if dtype == FP32 else 0.02)
        for each in [*spoilt(result), result * (1 + 1.5 * passed.sensitivity + torch.finfo(dtype).eps)]:
            assert verdicts(judge.compare({tensor: each})) == {"wrong"}


@pytest.mark.parametrize(("dtype", "error"), [(BF16, 0.02), (FP32, 1e-4)], ids=str)
@pytest.mark.parametrize("name", OPS)
def test_a_small_error_of_a_whole_tensor_is_caught(name, dtype, error):
    op = OPS[name]
    judge = Judge(op.fused or op.steps, example(op, (48, 128), dtype, seed=1))
    while judge.op._truth.refine():
        pass
    off = {tensor: (true * (1 + error)).to(dtype) for tensor, true in judge.op.truth().items()}
    assert verdicts(judge.compare(off)) == {"wrong"}


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("name", ["scale", "rope", "sum", "cumsum", "product", "attention"])
def test_a_power_of_two_changes_nothing(name, dtype):
    def strengths(scale, exponent):
        judge = Judge(op.steps, example(op, (16, 40), dtype, scale), gradient_exponent=exponent)
        compared = judge(op.fused or in_fp32(op.steps))
        assert verdicts(compared) == {"ok"}
        return [each.sensitivity for each in compared.values()]

    op = OPS[name]
    for scale, exponent in ((2.0**-20, 0), (2.0**14, 0), (1, 16), (1, -24)):
        assert strengths(scale, exponent) == pytest.approx(strengths(1, 0), rel=0.05)


@pytest.mark.parametrize("outlier", [1e2, 1e3, 1e6])
def test_an_outlier_hides_nothing_beside_it(outlier):
    x = randn(16, 64, dtype=BF16).index_fill(1, torch.tensor(9), outlier)
    judge = Judge(lambda x: 5 * x, (x,), backward=False)
    assert verdicts(judge(lambda x: 5 * x)) == {"ok"}
    assert verdicts(judge(lambda x: (5 * x).where(x > 50, 5.2 * x))) == {"wrong"}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mask", [-1e4, -torch.inf])
def test_a_mask_hides_no_error_beside_it_and_must_itself_be_there(dtype, mask):
    def masked(x):
        return (x / 3).masked_fill(torch.ones_like(x).triu(1).bool(), mask)

    judge = Judge(masked, (randn(32, 32, dtype=dtype),), backward=False)
    right = judge.results(masked)["output"]
    assert verdicts(judge.compare({"output": right})) == {"ok"}
    for place, value in (((20, 3), right[20, 3] + 0.5), ((3, 20), 0.0)):
        got = right.clone()
        got[place] = value
        compared = judge.compare({"output": got})["output"]
        assert compared.verdict == "wrong"
        assert f"row {place[0]} of 32, and in column {place[1]} " in compared.places


MASKINGS = {
    "compared": lambda scores, keep: scores.masked_fill(keep != 1, -3e4),
    "added": lambda scores, keep: scores + (keep - 1) * 3e4,
    "logarithm": lambda scores, keep: scores + keep.log(),
    "blended": lambda scores, keep: scores * keep - 3e4 * (1 - keep),
}


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("masking", MASKINGS.values(), ids=MASKINGS)
def test_a_float_mask_stays_exact(masking, dtype):
    def reference(scores, keep):
        return masking(scores, keep).softmax(-1)

    judge = Judge(
        reference, (randn(16, 16, dtype=dtype).requires_grad_(), torch.ones(16, 16, dtype=dtype).tril())
    )
    assert verdicts(judge(in_fp32(reference))) == {"ok"}
    assert verdicts(judge(lambda scores, keep: scores.softmax(-1))) == {"wrong"}
    assert verdicts(judge(lambda scores, keep: reference(scores * 0.9, keep))) == {"wrong"}


@pytest.mark.parametrize(
    ("reference", "wrong"),
    [
        (lambda x: x <= 2, lambda x: x < 2),
        (lambda x: (x / 2).round(), lambda x: (x / 2 + 0.5).floor()),
        (lambda x: x.sum(-1).long(), lambda x: x.sum(-1).long() - 1),
        (lambda x: x.argmin(-1), lambda x: x.argmin(-1) + 1),
        (lambda x: (x * 3).where(x * 3 >= 6, 0), lambda x: (x * 3).where(x * 3 > 6, 0)),
    ],
)
def test_whole_numbers_have_no_other_side_to_land_on(reference, wrong):
    x = torch.randint(1, 5, (12, 30), generator=torch.Generator().manual_seed(0)).float()
    judge = Judge(reference, (x,), backward=False)
    assert (verdicts(judge(reference)), verdicts(judge(wrong))) == ({"ok"}, {"wrong"})


def test_ties_are_excused_and_counted_and_other_differences_are_not():
    def peak(x):
        return x.float().abs().amax(-1, keepdim=True)

    x = randn(256, 1024, dtype=BF16)
    x[0, 0] = 127 / 16  # which makes that row's ties exact
    judge = Judge(lambda x: (x / (peak(x) / 127)).round().to(torch.int8), (x,))
    tied = judge(lambda x: (x * (127 / peak(x)) + x.sign() / 2).to(torch.int8))["output"]
    assert tied.verdict == "ok" and 0 < tied.excused <= tied.elements - tied.exact
    cut = judge(lambda x: (x * (127 / peak(x))).to(torch.int8))["output"]
    assert cut.verdict == "wrong" and cut.detail.startswith(f"{cut.elements - cut.exact} of {cut.elements} ")


def test_a_pass_that_proves_little_is_no_pass():
    def lost(x):
        return (x + 1e7) - 1e7

    weak = Judge(lost, (randn(8, 64),), backward=False)(lost)["output"]
    assert (weak.verdict, weak.reason) == ("skipped", Reason.WEAK)


def test_a_true_zero_has_an_absolute_bound():
    op = OPS["attention"]  # with one key, the queries do not matter
    judge = Judge(op.steps, example(op, (1, 64), FP32))
    results = judge.results(op.fused)
    assert verdicts(judge.compare(results)) == {"ok"} and judge.compare(results)["q.grad"].is_zero
    assert verdicts(judge.compare({"q.grad": results["q.grad"] + 1e-3})) == {"wrong"}


@pytest.mark.parametrize("seed", range(4))
def test_a_true_zero_behind_a_share_of_one_is_held_to_the_terms_that_cancelled(seed):
    """Fused attention adds up the same products twice, in two orders, and subtracts the totals."""
    op = OPS["attention"]
    judge = Judge(op.steps, example(op, (1, 64), FP32, seed=seed))
    (_, k, v), (upstream,) = judge.op.operands.values(), judge.op.upstream.values()
    one_rounding = 2.0**-24 * (upstream * v).sum() * k / 8
    assert verdicts(judge.compare({"q.grad": 12 * one_rounding})) == {"ok"}
    assert verdicts(judge.compare({"q.grad": 1000 * one_rounding})) == {"wrong"}


@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint32, torch.complex64], ids=str
)
def test_any_dtype_of_result_is_judged(dtype):
    judge = Judge(lambda x: (x.abs() * 9).to(dtype), (randn(8, 64),), backward=False)
    assert verdicts(judge(lambda x: (x.abs() * 9).to(dtype))) == {"ok"}
    assert verdicts(judge(lambda x: (x.abs() * 14).to(dtype))) == {"wrong"}


def test_a_gradient_that_was_rounded_to_16_bits_beside_an_fp32_weight_is_wrong():
    def reference(x, weight):
        return F.rms_norm(x.float(), weight.shape, weight).to(x.dtype)

    judge = Judge(reference, (randn(64, 96, dtype=BF16), randn(96, seed=1)))
    gradient = judge.results(reference)["weight.grad"]
    assert verdicts(judge.compare({"weight.grad": gradient})) == {"ok"}
    assert verdicts(judge.compare({"weight.grad": gradient.bfloat16().float()})) == {"wrong"}

    case = Case("torch", shape=(64, 96))
    case = case.but(usage=replace(case.usage, parameter_dtype="fp32"))
    op = NormOp(bind(torch.nn.LayerNorm, case, DEVICE), case, DEVICE)
    dw = op.truth()["dw"].float()
    assert verdicts(op.compare({"dw": dw})) == {"ok"}
    assert "has been rounded to bf16" in op.compare({"dw": dw.bfloat16().float()})["dw"].detail


def test_an_rms_norm_may_leave_a_rounding_of_its_row_in_an_element_near_zero():
    case = Case("torch", op="rms_norm", dtype="fp32", shape=(64, 96))
    op = NormOp(bind(torch.nn.RMSNorm, case, DEVICE), case, DEVICE)
    y, weight = op.truth()["y"], op.operands["weight"]
    assert verdicts(op.compare({"y": (y + 2.0**-24 * weight).float()})) == {"ok"}
    assert verdicts(op.compare({"y": (y + 1e-5 * weight).float()})) == {"wrong"}


def test_a_models_tensor_has_no_verdict_where_noise_drowns_it():
    true = randn(64, 64).double()
    spread = Spread(true, true.bfloat16(), BF16, terms=1, natural=0.0)
    assert spread.compare(true.bfloat16()).verdict == "ok"
    spread.add_draw((true + 0.2 * randn(64, 64, seed=1)).bfloat16())
    assert spread.compare((true + 0.1 * randn(64, 64, seed=2)).bfloat16()).reason == Reason.WEAK
    assert spread.compare(1.1 * true.bfloat16()).verdict == "wrong"  # noise averages out of a factor
    assert spread.compare(3 * true.bfloat16()).verdict == "wrong"
