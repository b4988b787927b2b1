"""A finding points at the line that is wrong, and a report says what was never exercised."""

import json
from pathlib import Path

import pytest

import normlab
from helpers import ROOT, SMALL, check_op, cli, target

pytestmark = pytest.mark.any_device
SOURCE = (ROOT / "tests" / "targets" / "lines.py").read_text().splitlines()
FIRST_BRANCH = '    if SLIP == "offset":'


def check(slip, **options):
    return check_op("lines", slip, "sound", modes="eager", backward=False, vary="sizes,values", **options)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def reason_for(slip, finding):
    for line in finding.lines:
        file, number = line.location.split(":")
        assert Path(file).name == "lines.py" and SOURCE[int(number) - 1].strip() == line.code
    assert len(finding.lines) <= 5
    (why,) = [line.why for line in finding.lines if line.code.endswith(f"# {slip}")]
    return why


@pytest.mark.parametrize(
    ("slip", "kind", "why"),
    [
        ("filler", "padding-in-variance", "fills those lanes"),
        ("sign", "unexplained", "right if the second term of a subtraction here is negated"),
        ("race", "unrepeatable", "their order changes the result"),
        slow("factor", "unexplained", "multiplied by 2"),
        slow("stride", "special-case", "computes its address"),
        slow("bound", "out-of-bounds", "computes its mask"),
        slow("clamp", "special-case", "without it the result is right"),
        slow("guard", "special-case", "infinity is first made here, by exp"),
        slow("narrow", "narrow-intermediate", "in fp32 the result is right"),
        slow("grid", "unwritten-memory", "computes the grid"),
        slow("branch", "special-case", "computes the stored value"),
    ],
)
def test_the_line_is_named_and_the_script_fails_until_it_is_fixed(slip, kind, why, run_script):
    results = check(slip)
    finding = results.faults[0]
    assert finding.kind == kind and why in reason_for(slip, finding), results
    with pytest.raises(AssertionError):
        run_script(finding.script)
    run_script(finding.script.replace(f"import {slip} as", "import sound as"))


def test_a_race_is_found_along_an_axis_on_which_the_example_has_one_program(run_script):
    options = {"modes": "eager", "backward": False, "vary": "sizes"}
    (fault,) = check_op("lines", "split", **options).faults
    assert fault.kind == "unrepeatable" and "their order changes the result" in reason_for("split", fault)
    assert (fault.case.rows, fault.passing.rows) == (65, 64)
    with pytest.raises(AssertionError):
        run_script(fault.script)
    run_script(fault.script.replace("import split as", "import split_soundly as"))
    assert not check_op("lines", "split_soundly", "split", **options).faults


@pytest.mark.parametrize(("slip", "factors"), [("forgets", []), ("doubles", ["0.5"])])
def test_one_wrong_element_shows_a_factor_only_if_it_is_round(slip, factors):
    (fault,) = check_op("lines", slip, "dots", modes="eager", backward=False, vary="sizes").faults
    named = [line.why.rpartition(" ")[2] for line in fault.lines if "the result is right if" in line.why]
    assert fault.case.shape == (1, 65) and named == factors
    assert fault.lines and "far-off" not in fault.summary


def test_a_factor_is_found_where_the_smallest_case_has_few_elements():
    (fault,) = check_op("lines", "padded", "centred", modes="eager", vary="sizes").faults
    assert fault.case.shape == (1, 3) and "multiplied by 1.33" in fault.lines[0].why
    assert reason_for("padded", fault) == "computes that term"


def test_lines_of_backward_come_first_where_only_a_gradient_is_wrong():
    (fault,) = check_op("lines", "off_by_no_factor", "centred", modes="eager", vary="sizes").faults
    assert fault.lines[0].code == "dy = tl.load(dY + at, kept, 0.0)"


def test_stores_of_16_bits_that_a_later_kernel_reads_are_named_and_no_other_narrow_line():
    (fault,) = check_op("lines", "saved", modes="eager", backward=False, vary="none").faults
    assert fault.kind == "narrow-intermediate"
    assert [line.code.partition("# ")[2] for line in fault.lines] == ["saved", "saved too"]
    assert all(line.why.endswith("the result is right") for line in fault.lines)


def test_a_sound_kernel_has_no_finding_and_its_untaken_branches_are_gaps():
    results = check("sound")
    assert not results.findings
    (gap,) = [gap for gap in results.gaps if gap.startswith("No traced case took the branch")]
    assert f"lines.py:{SOURCE.index(FIRST_BRANCH) + 1}" in gap
    assert not any("partial mask" in gap for gap in results.gaps)
    assert any("had a partial mask" in gap for gap in check("sound", sizes={"x.shape[1]": [32, 64]}).gaps)


@pytest.mark.long
def test_a_32_bit_offset_is_a_note_with_its_line():
    results = check("offset")
    (note,) = results.findings
    assert (note.kind, note.severity) == ("index-overflow", "note") and "2,147,483,648" in reason_for(
        "offset", note
    )
    results.assert_ok()


@pytest.mark.parametrize("slip", ["misspelt", "shapes"])
def test_a_kernel_that_does_not_build_is_an_error_at_its_line(slip):
    (finding,) = check(slip).findings
    assert finding.kind == "target-error" and reason_for(slip, finding)
    assert finding.location == finding.lines[0].location


@pytest.mark.long
def test_a_norm_gets_its_line_too():
    (finding,) = normlab.check(
        "layernorm_specimens.padding_in_variance:layer_norm", shape=SMALL, dtypes="fp32", modes="eager"
    ).faults
    assert finding.kind == "padding-in-variance" and "masked-off lane" in finding.lines[0].why


def test_the_report_starts_with_the_verdict_and_the_files_hold_the_lines(tmp_path, capsys):
    code = [
        word for role in ("reference", "example") for word in (f"--{role}", target("lines", f"sound_{role}"))
    ]
    flags = ["--modes", "eager", "--forward-only", "--vary", "sizes,values", "--json", tmp_path / "out.json"]
    assert cli("check", target("lines", "filler"), *code, *flags, "--scripts", tmp_path) == 1
    printed = capsys.readouterr().out
    assert printed.startswith("A fault was found: padding-in-variance.") and "^ fills those lanes" in printed
    (finding,) = json.loads((tmp_path / "out.json").read_text())["findings"]
    assert list(finding["lines"][0]) == ["location", "code", "why"] and finding["passing"]["shape"]
    script = (tmp_path / "reproduce_padding_in_variance.py").read_text()
    assert (tmp_path / "reproduce_padding_in_variance.zip").exists() and len(script) < 6000
