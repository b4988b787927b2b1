import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import normlab
from normlab import UsageError
from normlab.core.privacy import scrub
from normlab.params.parameters import PARSERS, parse

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@pytest.mark.parametrize(
    ("name", "forms", "clean"),
    [
        (
            "dtypes",
            ["bf16,fp16", '["bf16","fp16"]', "('bf16', 'fp16')", "BF16 half", ["bfloat16", "torch.float16"]],
            ("bf16", "fp16"),
        ),
        (
            "shape",
            ["4,128,768", "4x128x768", "(4, 128, 768)", "[4, 128, 768]", [4, "128", 768]],
            (4, 128, 768),
        ),
        ("shape", [768, "768", "(768,)"], (768,)),
        (
            "shape",
            ["4x8,2x3x16", "4 x 8, 2 x 3 x 16", "(4, 8), (2, 3, 16)", "[[4, 8], [2, 3, 16]]", "4,8; 2,3,16"]
            + [[[4, 8], "2x3x16"], ["4,8", "2,3,16"]],
            ((4, 8), (2, 3, 16)),
        ),
        ("allow", ["other-convention", ["Other_Convention"]], ("other-convention",)),
        ("eps", ["1e-5", 1e-5, " 0.00001"], 1e-5),
        ("backward", ["false", "False", False, "no", 0], False),
        ("torch_versions", ["2.8,2.10", [2.8, "2.10"], '["2.8", "2.10"]'], ("2.8", "2.10")),
        ("targets", ["torch, Liger == 0.6.2", ["torch", "liger==0.6.2"]], ("torch", "liger==0.6.2")),
        ("modes", ["reduce_overhead", "Reduce-Overhead"], ("reduce-overhead",)),
        ("input_file", ["", None, "none"], None),
    ],
)
def test_every_form_gives_the_clean_value(name, forms, clean):
    assert [parse(name, form) for form in [*forms, clean]] == [clean] * (len(forms) + 1)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("dtypes", "bf61", "did you mean bf16.*bf16, fp16, fp32"),
        ("dtypes", "", "at least one"),
        ("targets", "trition", "did you mean triton.*liger==VERSION"),
        ("targets", "liger==1; rm -rf", "unknown target"),
        ("targets", "absent.py:norm", "does not exist"),
        ("targets", "no_such_package.norms:norm", "no package 'no_such_package'"),
        ("shape", "4,0,768", "impossible shape.*4x128x768"),
        ("shape", "-4,768", "impossible shape"),
        ("shape", "4,1.5", "impossible shape"),
        ("shape", "1000000,1000000", "limits are .*4,294,967,296 elements"),
        ("shape", "4x8,16", "ambiguous"),
        ("allow", "other-conventon", "did you mean other-convention"),
        ("reference", "mine.py", "FILE.py:NAME"),
        ("eps", "nan", "positive number"),
        ("torch_versions", 2.1, 'ambiguous.*quote it, as "2.10"'),
        ("torch_versions", "2.1", "ambiguous"),
        ("torch_versions", "2.7.1", "2.8 or later"),
        ("backward", "maybe", "true, yes"),
    ],
)
def test_bad_values_are_refused_with_the_cause(name, value, words):
    with pytest.raises(UsageError, match=f"{name}: .*{words}"):
        parse(name, value)


@seeded
@given(st.lists(st.integers(1, 200), min_size=1, max_size=4), st.sampled_from([",", "x", ", ", " X ", "×"]))
def test_a_shape_survives_being_written_out(sizes, separator):
    assert (
        parse("shape", separator.join(map(str, sizes))) == parse("shape", str(tuple(sizes))) == tuple(sizes)
    )


@pytest.mark.parametrize("name", PARSERS)
@seeded
@given(
    value=st.text(max_size=20)
    | st.integers()
    | st.floats()
    | st.none()
    | st.lists(st.text(max_size=6), max_size=3)
)
def test_any_value_is_settled_or_refused_in_one_line(name, value):
    try:
        parsed = parse(name, value)
    except UsageError as error:
        assert "\n" not in str(error)
    else:
        assert parse(name, parsed) == parsed and parsed != math.inf


def test_too_many_cases_are_refused():
    with pytest.raises(UsageError, match="more than 2000"):
        normlab.cases("torch", inputs=[normlab.Recipe(mean=mean) for mean in range(2001)])


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        (
            'File "/home/ada/.venv/lib/site-packages/liger_kernel/ops/x.py", line 3',
            'File "liger_kernel/ops/x.py", line 3',
        ),
        ("# kernel path: /tmp/torchinductor_ada/ab/c.py", "# kernel path: c.py"),
        ("File ~/ada/k.py:3", "File k.py:3"),
        ("see https://example.org/a/b and x / n or a/b/c", "see https://example.org/a/b and x / n or a/b/c"),
        ("<td>1</td></tr>", "<td>1</td></tr>"),
    ],
)
def test_scrub_cuts_paths_and_nothing_else(text, shared):
    assert scrub(text) == shared


def test_scrub_hides_the_user(monkeypatch):
    monkeypatch.setenv("LOGNAME", "someone")
    assert scrub("cache_someone is someone's") == "cache_USER is USER's"


def test_every_public_name_exists():
    assert all(getattr(normlab, name) for name in normlab.__all__)
