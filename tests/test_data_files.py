"""Data files that are damaged, edited or out of date."""

import json
import shutil
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import normlab
from helpers import ROOT, cli, one_line
from normlab import UsageError
from normlab.workbook.diff import changes

RELEASED = ROOT / "tests" / "released" / "2e13ef5" / "results"
SAMPLE = RELEASED / "01_reproduce.json"
ABSENT = object()


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "results")


def edit_first_run(folder, **changed):
    manifest = json.loads((folder / "normlab.json").read_text())
    manifest["runs"][0] |= changed
    (folder / "normlab.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_loads_the_same(tmp_path, encoding):
    (tmp_path / "a.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert normlab.load(tmp_path / "a.json").equals(normlab.load(SAMPLE))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "cannot be read"),
        (SAMPLE.read_text()[:900], "cannot be read"),
        ("[" * 100_000, "cannot be read"),
        (SAMPLE.read_text().replace('"seed": 42', f'"seed": {10**400}'), "is too large"),
        ("[]", "no format number"),
        (SAMPLE.read_text().replace('"shape": [4, 128, 768]', '"shape": 4'), "measurements[0].shape is not"),
        (SAMPLE.read_text().replace('"verdict"', '"result"'), "measurements[0].verdict is missing"),
        ((RELEASED / "normlab.json").read_text(), "measurements is missing"),
    ],
    ids=["empty", "cut short", "deep", "huge number", "a list", "wrong type", "no verdict", "a manifest"],
)
def test_a_malformed_file_is_refused_in_one_line(tmp_path, capsys, text, words):
    (tmp_path / "normlab.json").write_text(text)
    assert cli("diff", SAMPLE, tmp_path / "normlab.json") == 2
    assert words in one_line(capsys)


@pytest.mark.parametrize("change", [{"name": "../a"}, {"name": 1}, {"status": None}, {"environment": {}}])
def test_a_malformed_list_of_runs_is_refused_in_one_line(folder, capsys, change):
    edit_first_run(folder, **change)
    assert cli("diff", RELEASED, folder) == 2
    assert f"runs[0].{next(iter(change))} is not" in one_line(capsys)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.data(), st.sampled_from([ABSENT, None, "text", 0, -1.5, 10**400, True, [], [[]], {}, [{}]]))
def test_a_file_with_any_one_value_changed_is_read_or_refused(tmp_path_factory, data, value):
    content = json.loads(SAMPLE.read_text())
    content["measurements"] = content["measurements"][:2]
    content["speed"] = [{"implementation": "triton", "microseconds": 1.0}]
    content["releases"] = [{"torch": "2.8.0", "outcome": "correct"}]
    old, new = (tmp_path_factory.getbasetemp() / name for name in ("old.json", "new.json"))
    old.write_text(json.dumps(content))
    parts = ("measurements", "findings", "speed", "releases")
    record = data.draw(st.sampled_from([content, *(content[part][0] for part in parts)]))
    key = data.draw(st.sampled_from(list(record)))
    record[key] = value
    if value is ABSENT:
        del record[key]
    new.write_text(json.dumps(content))
    try:
        assert [len(normlab.load(new, part)) for part in parts] == [len(content.get(p, [])) for p in parts]
        changes(old, new), changes(new, old)
    except UsageError as error:
        assert "\n" not in str(error)


def test_load_warns_of_rows_from_before_an_interrupted_render(folder):
    edit_first_run(folder, overdue=True)
    for path in (folder, folder / "01_reproduce.json"):
        with pytest.warns(UserWarning, match="rows of 01_reproduce are from before the latest render"):
            assert len(normlab.load(path))
    with warnings.catch_warnings(action="error"):
        normlab.load(folder / "02_root_cause.json")
        normlab.load(RELEASED)


def test_load_warns_of_a_run_that_has_no_rows(folder):
    edit_first_run(folder, status="failed")
    with pytest.warns(UserWarning, match="no rows of 01_reproduce"):
        assert set(normlab.load(folder)["run"]) == {"02_root_cause"}
