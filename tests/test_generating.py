"""A check finds, from one ordinary example, the faults that need other sizes, values or configs."""

import pytest
import torch
import torch.nn.functional as F

import normlab
from helpers import check_op, cli, kinds, target
from normlab import Recipe, UsageError
from normlab.subjects.example.subject import Subject
from normlab.subjects.example.varying import is_noise

pytestmark = pytest.mark.any_device
GENERATED = "sizes,values,configs"


def check(name, op="softmax", vary=GENERATED, **options):
    return check_op("edges", name, op, modes="eager", backward=False, vary=vary, **options)


@pytest.mark.parametrize(
    ("name", "op", "kind", "words"),
    [
        ("padding", "softmax", "padding-in-variance", "x.shape[0] = 1, x.shape[1] = 1)"),
        pytest.param("masked", "softmax", "special-case", "It needs x with -inf", marks=pytest.mark.long),
        pytest.param("unguarded", "softmax", "special-case", "It needs x ", marks=pytest.mark.sweep),
        ("tail", "softmax", "unwritten-memory", "x.shape[1] = 1)"),
        ("unmasked", "softmax", "out-of-bounds", "leaves its tensor"),
        pytest.param(
            "narrow_total", "product", "narrow-intermediate", "a.shape[1] = ", marks=pytest.mark.long
        ),
        ("fixed_grid", "product", "unwritten-memory", "TILE=16"),
    ],
)
def test_a_fault_is_found_and_shrunk_and_its_script_tells_it_from_the_fix(name, op, kind, words, run_script):
    results = check(name, op)
    # On a GPU, a tuning call fills what its winner leaves out, so a later call differs as well.
    assert set(kinds(results)) - {"unrepeatable"} == {kind} and words in " ".join(
        each.summary for each in results.faults
    )
    with pytest.raises(AssertionError):
        run_script(results.faults[-1].script)
    run_script(results.faults[-1].script.replace(f"import {name} as", f"import {op} as"))


@pytest.mark.parametrize(
    "name", ["softmax", *(pytest.param(name, marks=pytest.mark.long) for name in ("product", "attention"))]
)
def test_a_sound_kernel_passes_and_the_report_says_what_was_tried(name):
    results = check(name, name)
    results.assert_ok()
    assert " = 1, 2, 3, " in results.tried and "times 64" in results.tried and "Tried:" in repr(results)
    assert ("3 autotune configs" in results.tried) == (name == "product")
    assert any("The target refused" in gap for gap in results.gaps) == (name == "attention")
    assert ("q.shape[2] = 1, 2, 3, " in results.tried) == (name == "attention")  # and k's length with it


def test_named_sizes_can_be_narrowed(run_script):
    named = {"example": target("edges", "named_example"), "vary": "sizes"}
    results = check("padding", sizes={"width": [64, 96]}, **named)
    assert not results.faults and "width = 64, 96" in results.tried
    (fault,) = check("padding", sizes={"width": [64, 100]}, **named).faults
    assert "width = 100" in fault.summary
    with pytest.raises(AssertionError):
        run_script(fault.script)
    with pytest.raises(UsageError, match="heads.*tokens"):
        check("padding", sizes={"heads": [2]}, **named)


def test_vary_and_effort(capsys):
    code = [
        word
        for role in ("reference", "example")
        for word in (f"--{role}", target("edges", f"softmax_{role}"))
    ]
    command = "check", target("edges", "padding"), *code, "--modes", "eager", "--forward-only"
    assert cli(*command, "--vary", "none") == 0 and "not asked to vary sizes" in capsys.readouterr().out
    assert (cli(*command, "--vary", "sizes"), cli(*command, "--vary", "shapes")) == (1, 2)
    plain = {"reference": torch.sin, "example": (torch.randn(4, 8),), "modes": "eager", "vary": "sizes"}
    counts = [len(normlab.check(torch.sin, **plain, effort=effort).probes) for effort in (1, 2)]
    assert 1.5 * counts[0] < counts[1]


def test_a_float_argument_is_varied():
    def reference(x, eps):
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()

    options = {
        "reference": reference,
        "example": (torch.randn(4, 8), 1e-6),
        "modes": "eager",
        "vary": "values",
    }
    (fault,) = normlab.check(lambda x, eps: reference(x, 1e-6), **options).faults
    assert "eps = " in fault.summary


def with_values(kernel, reference, *example):
    return normlab.check(kernel, reference=reference, example=example, modes="eager", vary="values")


def test_a_float_argument_that_is_left_at_its_default_is_varied(run_script):
    def mix(x, y, share=0.5):
        return share * x + (1 - share) * y

    results = with_values(lambda x, y, share=0.5: share * (x + y), mix, *randn((4, 8), (4, 8)))
    assert "share = 0.125" in results.faults[0].summary and not any("share" in gap for gap in results.gaps)
    with pytest.raises(AssertionError):
        run_script(results.faults[0].script)
    with_values(
        lambda x, load=0.5: x * load * 2, lambda x, load=0.5: x.clone(), torch.randn(4, 8)
    ).assert_ok()


@pytest.mark.parametrize(
    ("constant", "change"),
    [
        (torch.zeros(8), "with zeros and ones"),
        (torch.ones(8), "with zeros and ones"),
        (torch.ones(8, requires_grad=True), "with uneven values"),
        (torch.full((8,), 0.5), "with uneven values"),
    ],
)
def test_a_tensor_with_one_value_does_not_hide_how_it_is_read(constant, change):
    def backwards(x, scale):
        return x * (1 + scale + (scale.flip(0) - scale).detach())

    (fault,) = with_values(backwards, lambda x, scale: x * (1 + scale), torch.randn(4, 8), constant).faults
    assert f"It needs scale {change}" in fault.summary


def test_a_new_modules_weights_are_varied_and_left_as_they_were(run_script):
    class Squares(torch.nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) * self.weight.detach()

    kernel, plain = Squares(8), torch.nn.LayerNorm(8)
    (fault,) = with_values(kernel, plain, torch.randn(4, 8)).faults
    assert "weight with uneven values" in fault.summary and kernel.weight.eq(1).all()
    with pytest.raises(AssertionError):
        run_script(fault.script)


def test_a_mask_a_count_and_a_zeroed_buffer_keep_their_meaning():
    def kernel(x, keep, count, out):
        return out.add_(x.where(keep != 0, 0).sum(0) / count.long())

    def reference(x, keep, count, out):
        return out.copy_((x * keep).sum(0) / count)

    example = torch.randn(4, 8, requires_grad=True), torch.ones(4, 8), torch.tensor(4.0), torch.zeros(8)
    results = with_values(kernel, reference, *example)
    results.assert_ok()
    assert {each.case.input.change[0] for each in results.probes if each.case.input.change} == {"x", "keep"}


LOOKUPS = {
    "rows": lambda table, at: table[at],
    "embedding": lambda table, at: F.embedding(at, table),
    "gather": lambda table, at: table.gather(1, at[:, None]),
    "labels": lambda table, at: F.cross_entropy(table[:4], at, reduction="none")[:, None],
    "placed": lambda table, at: torch.zeros_like(table).index_add(0, at, table[:4])[at],
}


@pytest.mark.parametrize("lookup", LOOKUPS.values(), ids=LOOKUPS)
def test_an_index_of_0_is_tried(lookup):
    example = torch.randn(32, 32), torch.tensor([9, 3, 30, 17])
    (fault,) = with_values(lambda table, at: lookup(table, at) * (at > 0)[:, None], lookup, *example).faults
    assert "at with an index of 0" in fault.summary


def test_the_script_for_an_index_of_0_fails(run_script):
    def skips_the_first(table, at):
        return table[at] * (at > 0)[:, None]

    def lookup(table, at):
        return table[at]

    (fault,) = with_values(skips_the_first, lookup, torch.randn(32, 8), torch.tensor([9, 3])).faults
    with pytest.raises(AssertionError):
        run_script(fault.script)


def test_a_length_and_a_count_from_1_get_no_0():
    def last_and_mean(x, places, lengths):
        return x[places - 1] + x.sum(0) / lengths.clamp(min=1)[:, None]

    found = variations(last_and_mean, torch.randn(32, 8), torch.tensor([9, 3]), torch.tensor([5, 7]))
    assert {name for name, _ in found.space().changes} == {"x"}


def test_an_fp32_example_says_that_16_bits_were_not_judged():
    told = [
        any(
            "No 16-bit input" in gap
            for gap in with_values(torch.sin, torch.sin, torch.randn(8).to(dtype)).gaps
        )
        for dtype in (torch.float32, torch.bfloat16)
    ]
    assert told == [True, False]


def test_a_state_that_is_updated_in_place_is_varied():
    example = torch.randn(4, 8), torch.zeros(4, 8)

    def update(x, mean):
        mean.lerp_(x, 0.1)

    def forget(x, mean):
        mean.copy_(0.1 * x)

    assert "mean with zeros and ones" in with_values(forget, update, *example).faults[0].summary


@pytest.mark.parametrize("form", [torch.softmax, torch.log_softmax])
def test_probabilities_get_zeros_and_still_sum_to_1(form):
    def shares(p):
        p = p if form is torch.softmax else p.exp()
        assert torch.allclose(p.sum(-1), torch.ones_like(p[:, 0]))
        return p

    def entropy(p):
        return torch.xlogy(shares(p), shares(p)).sum(-1)

    options = {"reference": entropy, "example": form(torch.randn(4, 32), -1), "backward": False}
    unguarded = normlab.check(lambda p: (shares(p) * shares(p).log()).sum(-1), modes="eager", **options)
    assert kinds(unguarded) == ["special-case"] and "It needs p " in unguarded.faults[0].summary


def test_a_batch_of_one_is_varied_or_else_is_a_gap():
    options = {"reference": torch.mul, "modes": "eager", "vary": "sizes", "backward": False}

    def first_only(x, w):
        return x[:1].expand_as(x) * w

    (fault,) = normlab.check(first_only, example=tuple(randn((1, 3, 5), (5,))), **options).faults
    assert "x.shape[0] = 2" in fault.summary
    shared = normlab.check(first_only, example=tuple(randn((1, 3, 5), (1, 1, 5))), **options)
    assert not shared.faults and any("first dimension was always 1" in gap for gap in shared.gaps)


def test_a_product_of_vectors_is_made_long():
    options = {"example": tuple(randn((64,), (64,))), "modes": "eager", "vary": "sizes", "backward": False}
    (fault,) = normlab.check(lambda x, y: x[:4096] @ y[:4096], reference=lambda x, y: x @ y, **options).faults
    assert "x.shape[0] = 4097" in fault.summary


def test_the_upstream_gradient_is_not_the_input_again():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * x

        @staticmethod
        def backward(ctx, dy):
            return 2 * dy * dy

    options = {"example": lambda device: torch.randn(4, 32).to(device), "modes": "eager", "vary": "none"}
    assert kinds(normlab.check(Square, reference=lambda x: x * x, **options)) == ["gradient-formula"]


def test_a_failing_example_is_shrunk_too():
    example = (torch.randn(6, 40),)
    options = {"reference": lambda x: x.sum(-1), "example": example, "modes": "eager", "backward": False}
    (fault,) = normlab.check(lambda x: x[:, :16].sum(-1), vary="sizes", **options).faults
    assert "It shows with x.shape[1] = 17, where 16 is still right." in fault.summary


def test_a_last_column_that_is_dropped_in_16_bits_is_not_put_down_to_rounding():
    def mean(x):
        return (x[:, :-1] if x.dtype == torch.bfloat16 else x).float().sum(-1).div(x.shape[1]).to(x.dtype)

    example = (torch.randn(6, 400).bfloat16(),)
    results = normlab.check(
        mean, reference=lambda x: x.mean(-1), example=example, modes="eager", backward=False
    )
    assert kinds(results) == ["unexplained"], results.faults


def test_a_size_that_an_earlier_call_left_behind_is_state(tmp_path, run_script):
    (tmp_path / "kept.py").write_text(
        "widths = []\ndef mean(x):\n    widths.append(x.shape[1])\n    return x.sum(-1) / widths[0]"
    )
    options = {
        "reference": lambda x: x.mean(-1),
        "example": (torch.randn(4, 40),),
        "modes": "eager",
        "vary": "sizes",
    }
    (fault,) = normlab.check(f"{tmp_path}/kept.py:mean", **options).faults
    assert fault.kind == "shared-state"
    with pytest.raises(AssertionError):
        run_script(f"import sys; sys.path.append({str(tmp_path)!r})\n{fault.script}")


@pytest.mark.long
def test_torchs_fused_ops_pass_where_their_results_cancel():
    def attention(q, k, v):
        return ((q.float() @ k.float().mT / q.shape[-1] ** 0.5).softmax(-1) @ v.float()).to(q.dtype)

    def norm(x, weight):
        return (
            (x - x.mean(-1, keepdim=True)) * (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt() * weight
        )

    torch.manual_seed(0)
    options = {"modes": "eager", "vary": GENERATED}
    qkv = tuple(2 * torch.randn(1, 2, 32, 32).bfloat16() for _ in range(3))
    normlab.check(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v), reference=attention, example=qkv, **options
    ).assert_ok()
    example = torch.randn(16, 96) + 500, torch.randn(96)
    normlab.check(
        lambda x, weight: F.layer_norm(x, weight.shape, weight), reference=norm, example=example, **options
    ).assert_ok()


def variations(reference, *example):
    return Subject(reference, reference, example, 0, "cpu")._variations[0]


def randn(*shapes):
    return [torch.randn(shape) for shape in shapes]


@pytest.mark.parametrize(
    ("reference", "example", "sizes"),
    [
        (lambda a, b: a @ b, randn((8, 8), (8, 8)), {"a.shape[0]": 8, "a.shape[1]": 8, "b.shape[1]": 8}),
        (lambda x, y: x * y, randn((8, 128), (8, 128)), {"x.shape[0]": 8, "x.shape[1]": 128}),
        (lambda x: x / 8, randn((4, 64)), {"x.shape[0]": 4}),
        (lambda x: x / x.shape[1], randn((4, 64)), {"x.shape[0]": 4, "x.shape[1]": 64}),
        (lambda x, w: x * w, randn((16, 16), (16,)), {"x.shape[0]": 16, "x.shape[1]": 16}),
        (lambda x, c: x[:, ::2] * c, randn((4, 32), (16,)), {"x.shape[0]": 4, "c.shape[0]": 16}),
        (lambda x, n: F.layer_norm(x, [n]), [*randn((4, 24)), 24], {"x.shape[0]": 4, "x.shape[1]": 24}),
        (
            lambda x, axis: x.sum(axis),
            [*randn((3, 4, 5)), 2],
            {"x.shape[0]": 3, "x.shape[1]": 4, "x.shape[2]": 5},
        ),
        (lambda x: x.view(-1, 24) @ torch.ones(24), randn((1, 24)), {"x.shape[0]": 1, "x.shape[1]": 24}),
        (lambda x, y, w: x * y * w[None], randn((1, 5), (1, 5), (5,)), {"x.shape[0]": 1, "x.shape[1]": 5}),
        (lambda x, w: x * w, randn((2, 5), (1, 5)), {"x.shape[0]": 2, "x.shape[1]": 5}),
        (lambda x, w: x * w, randn((1, 3, 5), (1, 1, 5)), {"x.shape[1]": 3, "x.shape[2]": 5}),
        (
            lambda x, y: torch.stack([y[at] * row for at, row in enumerate(x)]),
            randn((9,), (9,)),
            {"x.shape[0]": 9},
        ),
        (lambda x, y: x[: len(x) // 2] * y[: len(x) // 2], randn((16,), (16,)), {"x.shape[0]": 16}),
        (lambda x: x.topk(8).values, randn((16, 16)), {"x.shape[0]": 16, "x.shape[1]": 16}),
        (lambda x: x.cumsum(2), randn((1, 1, 5)), {"x.shape[0]": 1, "x.shape[1]": 1, "x.shape[2]": 5}),
        (
            lambda x, s: x + s.repeat_interleave(4, 0).repeat_interleave(4, 1),
            randn((8, 8), (2, 2)),
            {"s.shape[0]": 2, "s.shape[1]": 2},
        ),
    ],
)
def test_the_reference_shows_which_dimensions_move_together(reference, example, sizes):
    assert variations(reference, *example).space().sizes == sizes


@pytest.mark.parametrize(
    ("reference", "is_long"),
    [
        (lambda x: x.sum(0), True),
        (lambda x: x.cumsum(0), True),
        (lambda x: x.T @ x, True),
        (lambda x: x.cumsum(1), False),
        (lambda x: x.sum(1), False),
        (lambda x: (x @ x.T).sum(), False),
        (lambda x: sum(x.unbind()), False),
    ],
)
def test_a_size_is_made_long_where_it_is_summed_over_at_a_linear_cost(reference, is_long):
    short, long = (Recipe(sizes=(("x.shape[0]", rows),)) for rows in (2, 200))
    assert variations(reference, torch.randn(4, 3)).sums_more(short, long, 100) == is_long


def test_a_loop_that_has_no_turn_is_named_where_the_result_starts_as_zeros():
    (fault,) = check("into_zeros", "by_element").faults
    assert any(line.code.endswith("# rounds down") for line in fault.lines)


def resized(found, **sizes):
    names = {name.replace("_", ".shape[") + "]": size for name, size in sizes.items()}
    return found.made(Recipe(sizes=tuple(names.items()))).tensors


@pytest.mark.parametrize("seed", range(8))
def test_each_tensor_stays_within_its_domain(seed):
    def reference(x, labels, shares, table, mask):
        return F.cross_entropy(x * mask + table + shares, labels)

    torch.manual_seed(seed)
    labels = torch.randint(40, (12,)).index_fill(0, torch.tensor(3), -100)
    example = torch.randn(12, 40), labels, torch.rand(12, 40).softmax(-1), torch.randn(20).repeat(2)
    found = variations(reference, *example, torch.ones(12, 40).tril())
    rows, width = 1 + 7 * seed, 2 + 14 * seed
    new = resized(found, x_0=rows, x_1=width)
    assert new["x"].shape == (rows, width) and (width < 9 or is_noise(new["x"]))
    assert all(label == -100 or 0 <= label < width for label in new["labels"].tolist())
    assert torch.allclose(new["shares"].sum(-1), torch.ones(rows)) and new["shares"].min() >= 0
    assert torch.equal(*new["table"].chunk(2)) and set(new["mask"].unique().tolist()) <= {0, 1}
    assert {name for name, _ in found.space().changes} == {"x", "shares", *["labels"] * (0 not in labels)}


def test_offsets_end_at_the_new_size_and_written_indices_stay_distinct():
    def segments(x, offsets):
        return x.cumsum(0)[offsets[1:] - 1]

    offsets = resized(variations(segments, torch.randn(30), torch.tensor([0, 7, 12, 30])), x_0=50)["offsets"]
    assert (offsets[0], offsets[-1]) == (0, 50) and (offsets.diff() >= 0).all()
    found = variations(
        lambda x, at: torch.zeros(20).index_copy(0, at, x), torch.randn(5), torch.tensor([3, 19, 7, 0, 11])
    )
    assert len(resized(found, x_0=15)["at"].unique()) == 15
    assert found.shaped(normlab.Case("f", input=Recipe(sizes=(("x.shape[0]", 30),)))) is None


@pytest.mark.long
def test_on_a_cpu_a_size_that_takes_too_many_programs_is_left_out():
    results = check_op("edges", "by_element", modes="eager", vary="sizes", backward=False)
    longest = max(each.case.elements for each in results.probes if each.ran)
    assert not results.faults and (longest > 2**17 if torch.cuda.is_available() else 277 < longest < 3000)


@pytest.mark.long
def test_a_finding_says_so_if_its_lines_come_from_a_larger_case_than_its_own():
    results = check_op("liger_ops", "cross_entropy", "cross_entropy", modes="eager", vary="sizes")
    (fault,) = results.faults
    assert fault.case.shape == (1, 1) and "The lines were traced at 2x16." in fault.summary


SPOILED_BY = {
    "with -inf in most of a row": lambda logits: logits[:, 0].isinf(),
    "with a row of zeros": lambda logits: (logits == 0).all(-1),
    "with a constant row": lambda logits: (logits == logits[:, :1]).all(-1) & (logits[:, 0] != 0),
}


@pytest.mark.parametrize("change", SPOILED_BY)
def test_a_change_to_one_row_goes_to_a_row_that_counts(change):
    is_spoiled = SPOILED_BY[change]

    def loss(logits, labels):
        each = F.cross_entropy(logits, labels, reduction="none")
        return each.masked_fill(is_spoiled(logits) & (labels >= 0), torch.nan).sum()

    def reference(logits, labels):
        return F.cross_entropy(logits, labels, reduction="sum")

    def example(device):
        return torch.randn(4, 64, device=device), torch.tensor([-100, -100, 50, 60], device=device)

    results = normlab.check(
        loss, reference=reference, example=example, modes="eager", backward=False, vary="values"
    )
    assert kinds(results) == ["special-case"] and f"logits {change}" in results.faults[0].summary
