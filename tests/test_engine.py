"""The search, the shrinker and the table of kinds, against a stand-in for the worker."""

import random

import pytest

from normlab import Case
from normlab.core.cases import OVERLAPPING, UPDATED
from normlab.core.evidence import Evidence
from normlab.core.measurement import Comparison, Measurement, Reason, Role
from normlab.core.profile import Profile
from normlab.core.variety import CHANGES, Search, Space
from normlab.engine import kinds
from normlab.engine.axes import AXES
from normlab.engine.examples import ExampleLab
from normlab.engine.searching import search
from normlab.report import searched
from normlab.report.findings import findings, with_allowed
from normlab.worker.jobs import Describe, Explore

SPACE = Space({"rows": 8, "width": 128}, ("width",), tuple(("x", change) for change in CHANGES))
PROFILE = Profile("f(x, w)", ("x", "w"), ("w",), ("output",), ("x transposed", "x sliced"))


class StandIn:
    """`excess` gives a case's error as a multiple of its limit, for the output or for each tensor."""

    has_gpu = True

    def __init__(self, excess, takes, space):
        self.excess, self.takes, self.space, self.ran = excess, takes, space, {}
        self.expected = []

    def remembered(self, job):
        if isinstance(job, Describe | Explore):
            return PROFILE if isinstance(job, Describe) else self.space
        shape = tuple((self.space.sizes | dict(job.case.input.sizes)).values())
        return job.case.but(shape=shape) if self.takes(*shape) else None

    def measure(self, case):
        given = self.excess(case)
        excesses = {"output": 0, "x.grad": 0} | (given if isinstance(given, dict) else {"output": given})
        rows = {
            name: excess
            if isinstance(excess, Comparison)
            else Comparison(
                "wrong" if excess > 1 else "ok",
                role=Role.GRADIENT if name == "x.grad" else Role.OUTPUT,
                elements=1,
                error_rms=excess,
                limit_rms=1.0,
            )
            for name, excess in excesses.items()
            if name == "output" or case.with_gradients
        }
        configs = (("kernel", 4, f"number {case.usage.config}"),)
        return Measurement(case, rows, Evidence(blocks=(32,), configs=configs, graphs=case.mode != "eager"))

    def expect(self, case, usual):
        self.expected += [case] * (case not in self.ran)

    def ahead(self, jobs):
        pass

    def measure_all(self, cases, *options):
        return [self.ran.setdefault(case, self.measure(case)) for case in cases]


def checked(
    excess, takes=lambda rows, width: True, space=SPACE, dtypes=("fp32",), modes=("eager",), **settings
):
    plain = Case("f", shape=tuple(space.sizes.values()), op="reference", reference="r", example="e")
    requested = [plain.but(dtype=dtype, mode=mode) for mode in modes for dtype in dtypes]
    lab = ExampleLab(StandIn(excess, takes, space), requested, Search(**settings))
    lab.settle()
    outcome = search(lab, kinds.GENERAL)
    lab.gaps = searched.gaps(lab, outcome)
    return lab, findings(lab, outcome, lab.run(requested))


def faults(is_wrong, **options):
    return checked(lambda case: 100 * bool(is_wrong(case)), **options)[1]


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
    (fault,) = faults(is_wrong)
    assert (fault.kind, fault.case.shape) == ("special-case", smallest) and not is_wrong(fault.passing)


def self_attention(is_wrong, length=64, **settings):
    """Its reference takes any sizes. It wants the two lengths equal, and the two widths too."""

    def excess(case):
        queries, keys, width, values = case.shape
        refusal = Comparison("raised", "it is refused", reason=Reason.LIMIT)
        return refusal if queries != keys or width != values else 100 * is_wrong(queries, width)

    space = Space({"queries": length, "keys": length, "width": 64, "values": 64}, ("width", "values"))
    return checked(excess, lambda *sizes: True, space, **settings)


@pytest.mark.parametrize("length", [8, 64, 4096])
def test_sizes_that_only_the_target_wants_equal_move_together(length):
    lab, (fault, *_) = self_attention(lambda length, width: length % 2 and length > 2, length)
    assert list(lab.sizes(lab.base)) == ["queries", "width"] and fault.severity == "fault"
    assert fault.case.shape == (3, 3, 1, 1) and fault.passing.shape[0] == fault.passing.shape[1]


def test_a_narrowed_size_takes_its_equal_along():
    lab, _ = self_attention(lambda length, width: False, sizes={"keys": (33,)})
    assert {case.shape[:2] for case, each in lab.probes.items() if each.ran} == {(33, 33)}


@pytest.mark.parametrize(
    ("is_wrong", "kind", "condition"),
    [
        (lambda case: True, "unexplained", None),
        (lambda case: case.input.layout == "x sliced", "strides-ignored", "a strided input (x sliced)"),
        (lambda case: case.usage.side_stream, "stream-ignored", "a current stream other than the default"),
        (lambda case: case.usage.sequence == OVERLAPPING, "shared-state", "two calls alive at once"),
        (lambda case: case.usage.no_grad, "special-case", "inference, under no_grad"),
        (lambda case: "w" in case.usage.frozen, "special-case", "w frozen (requires_grad=False)"),
        (lambda case: case.usage.config == 3, "special-case", "kernel with number 3"),
        (lambda case: case.autotune or case.usage.config == 2, "special-case", "kernel with number 2"),
        (
            lambda case: case.usage.no_grad and case.input.layout,
            "strides-ignored",
            "inference, under no_grad, together with a strided input (x transposed)",
        ),
        (
            lambda case: case.width % 2 and case.input.change == ("x", "minus 100"),
            "special-case",
            "x minus 100, together with width = 1, where 2 is still right",
        ),
    ],
)
def test_what_a_failure_needs_names_its_kind(is_wrong, kind, condition):
    (fault,) = faults(is_wrong)
    assert (fault.kind, fault.condition) == (kind, condition) and is_wrong(fault.case)
    assert condition is None or not is_wrong(fault.passing)


@pytest.mark.parametrize("seed", range(25))
def test_whichever_probes_fail_some_fault_shows_one_of_them(seed):
    lab, _ = checked(lambda case: 0, dtypes=("bf16", "fp32"))
    wrong = set(random.Random(seed).sample(list(lab.probes), 1 + seed % 3))
    found = faults(lambda case: case.but(fresh=False) in wrong, dtypes=("bf16", "fp32"))
    assert found and all(each.case in wrong for each in found)


@pytest.mark.parametrize("seed", range(25))
def test_a_first_call_that_is_wrong_in_each_worker_is_not_put_down_to_what_it_was_called_with(seed):
    lab, _ = checked(lambda case: 0)
    firsts = random.Random(seed).sample([case for case in lab.probes if not case.repeat], 3)
    varies = Comparison("wrong", elements=1, error_rms=100.0, limit_rms=1.0, unrepeatable=True)
    _, found = checked(lambda case: varies if case.fresh and case.repeat else 100 * (case in firsts))
    assert [(each.kind, each.condition) for each in found] == [("unrepeatable", None)]


def test_a_failure_that_never_recurs_is_still_a_fault_and_blames_no_layout():
    lab, _ = checked(lambda case: 0)
    once = next(case for case in lab.probes if case.input.layout)
    (fault,) = faults(lambda case: case == once)
    assert (fault.kind, fault.severity, fault.case) == ("unrepeatable", "fault", once)


def test_a_wrong_first_call_hides_no_steady_fault():
    varies = Comparison("wrong", elements=1, error_rms=100.0, limit_rms=1.0, unrepeatable=True)
    lab, _ = checked(lambda case: 0)
    first = next(case for case in lab.probes if case.rows == 3 and not case.repeat)
    _, found = checked(
        lambda case: (
            varies if case.fresh and case.repeat else 100 * (case == first or bool(case.input.layout))
        )
    )
    assert sorted(each.kind for each in found) == ["strides-ignored", "unrepeatable"]


def test_every_axis_can_be_put_back_and_put_into_words():
    lab, _ = checked(lambda case: 0, dtypes=("bf16", "fp32"), modes=("eager", "compiled"))
    for case in lab.probes:
        made = [axis for axis in AXES if axis.put_back(lab, case) != case]
        assert all(axis.describe(lab, case) for axis in made) and (
            made or case.but(bounds_checked=False) == lab.base
        )


def test_separate_causes_are_separate_faults():
    def is_wrong(case):
        is_stale = case.usage.sequence in (OVERLAPPING, UPDATED)
        return case.rows == 1 or case.usage.config == 3 or case.input.change == ("x", "times 64") or is_stale

    assert sorted(each.kind for each in faults(is_wrong)) == ["shared-state"] * 2 + ["special-case"] * 3


def test_a_small_fault_on_plain_input_hides_no_large_one_and_leaves_a_gap():
    lab, found = checked(lambda case: {"x.grad": 5, "output": 1e4 * bool(case.input.layout)})
    assert [each.kind for each in found] == ["gradient-formula", "strides-ignored"]
    assert any("x.grad on plain input, and may hide" in gap for gap in lab.gaps)
    assert [each.severity for each in with_allowed(found, ("gradient-formula",))] == ["fault", "note"]


def test_a_missing_gradient_hides_nothing():
    missing = Comparison("wrong", role=Role.GRADIENT, reason=Reason.MISSING)
    _, found = checked(lambda case: {"x.grad": missing, "output": 100 * bool(case.input.layout)})
    assert [each.kind for each in found] == ["gradient-missing", "strides-ignored"]


@pytest.mark.parametrize(("in_eager", "kind"), [(0.2, "miscompiled"), (0.9, "unexplained")])
def test_compiling_is_blamed_only_for_a_real_difference(in_eager, kind):
    _, found = checked(lambda case: in_eager if case.mode == "eager" else 1.2, modes=("eager", "compiled"))
    assert [each.kind for each in found] == [kind]


def test_a_bad_config_that_inductor_picks_is_not_blamed_on_compiling():
    found = faults(lambda case: case.mode != "eager" or case.usage.config == 2, modes=("eager", "compiled"))
    assert [(each.kind, each.condition) for each in found] == [("special-case", "kernel with number 2")]


def test_a_size_that_is_not_needed_is_left_out_where_no_single_step_cures():
    (fault,) = faults(lambda case: 1 in case.shape)
    assert (fault.case.shape, fault.condition) == ((1, 1), "width = 1")


@pytest.mark.parametrize(("error", "kind"), [(0.02, "narrow-intermediate"), (2.0, "special-case")])
def test_only_a_slight_error_in_16_bits_is_put_down_to_rounding(error, kind):
    wrong = Comparison("wrong", elements=1, error_rms=10.0, limit_rms=1.0, max_abs=error, true_rms=1.0)
    _, found = checked(lambda case: {"output": wrong} if case.dtype == "bf16" else 0, dtypes=("bf16", "fp32"))
    assert [each.kind for each in found] == [kind]


def test_one_unlucky_seed_is_no_fault_and_a_steady_small_error_is():
    lab, found = checked(lambda case: 1.1 * (case.rows == 3 and case.seed == 42))
    assert not found and any("one seed only" in gap for gap in lab.gaps)
    assert checked(lambda case: 1.1 * (case.rows == 3))[1]


@pytest.mark.parametrize("seed", range(10))
def test_only_what_is_allowed_is_run(seed):
    step = random.Random(seed).choice([1, 2, 8, 16])
    options = {"sizes": {"rows": (2, 5)}, "effort": 1 + seed % 2}
    lab, found = checked(lambda case: 0, lambda rows, width: not width % step, **options)
    assert not found and {case.rows for case in lab.probes} == {2, 5}
    assert not any(case.width % step for case in lab.probes) and len({case.width for case in lab.probes}) > 5


def test_a_large_example_runs_only_as_it_was_asked_for_and_effort_adds_cases():
    large = Space({"rows": 16384, "width": 8192}, ("width",))
    labs = [
        checked(lambda case: 0, space=large, effort=effort, modes=("eager", "compiled"))[0]
        for effort in (1, 3)
    ]
    assert {case for case in labs[0].session.ran if case.elements > 2**20} == set(labs[0].requested)
    assert len(labs[1].probes) > len(labs[0].probes) + 80


def test_what_is_started_early_is_then_probed():
    lab, _ = checked(lambda case: 0)
    assert len(lab.session.expected) > 20 and set(lab.session.expected) <= lab.session.ran.keys()


def test_compiled_cases_and_the_traces_that_name_a_fault_are_started_early():
    lab, _ = checked(lambda case: 100 * (case.width == 3), modes=("eager", "compiled"))
    ran = lab.session.ran
    late = {
        case for case in ran if case.mode != "eager" or (case.usage.bounds_checked and case.shape == (8, 3))
    }
    assert len(late) > 3 and late <= set(lab.session.expected)


def test_the_steps_of_shrinking_are_started_early_where_the_sizes_do_not_matter():
    lab, (found,) = checked(lambda case: 100 * (case.input.layout == "x transposed" and min(case.shape) > 1))
    steps = {case for case in lab.controls if case.input.layout and case.input.sizes}
    assert found.case.shape == (2, 2) and found.case in steps
    assert {case for case in steps if not case.usage.bounds_checked} <= set(lab.session.expected)
