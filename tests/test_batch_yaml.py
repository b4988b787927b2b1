"""Batch files that use more of YAML than lists and mappings."""

import time

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import write_notebook
from normlab import UsageError
from normlab.workbook.batch import overridden, read_batch

BOMB = "[&a0 [x, x, x]" + "".join(f", &a{n + 1} [*a{n}, *a{n}, *a{n}]" for n in range(30)) + "]"
MERGE_BOMB = "[&a0 {}" + "".join(f", &a{n + 1} {{<<: [*a{n}, *a{n}]}}" for n in range(40)) + "]"
PLACES = [
    "%s",
    "? %s\n: 1",
    "notebooks: [%s]",
    "notebooks: [{notebook: %s}]",
    "notebooks: [{notebook: own, name: %s}]",
    "notebooks: [{notebook: own, timeout: %s}]",
    "notebooks: [{notebook: own, <<: %s}]",
    "notebooks: [{notebook: own, parameters: {? %s : 1}}]",
    "notebooks: [{notebook: own, parameters: {size: %s}}]",
    "notebooks: [{notebook: own, sweep: {shape: %s}}]",
]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batches")
    write_notebook(folder / "own.ipynb", parameters="size = 1\nshape = 8\nseed = 0\neps = 1e-5")

    def read(text):
        (folder / "b.yaml").write_text(text)
        return read_batch(folder / "b.yaml")

    return read


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later(read):
    text = """
    defaults:
      small: &small {shape: 4x8, seed: 1}
      tight: &tight {<<: *small, eps: 1.0e-6, seed: 2}
    notebooks:
      - &first {notebook: own, timeout: 5, parameters: {<<: *tight, shape: 2x16}}
      - {name: second, parameters: {size: 3, <<: [*small, *tight]}, <<: *first}
    """
    runs = read(text)
    assert runs[1].parameters == {"size": 3, "shape": (4, 8), "seed": 1, "eps": 1e-6}
    assert runs[0].parameters == {"shape": (2, 16), "seed": 2, "eps": 1e-6}
    assert [(run.name, run.timeout) for run in runs] == [("own", 5), ("second", 5)]


def test_defaults_that_nothing_merges_are_refused(read):
    with pytest.raises(UsageError, match="line 1: unknown key 'defaults'"):
        read("defaults: &unused {seed: 1}\nnotebooks: [own]")


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("value", "words"),
    [
        (BOMB, "limit of 1 MiB"),
        (MERGE_BOMB, "limit of 1 MiB"),
        (f"[&long {'x' * 5000}{', *long' * 300}]", "limit of 1 MiB"),
        ("&loop [*loop]", "an alias of itself"),
        ("!include other.yaml", "the tag '!include' is not read"),
        ("!!python/object:pathlib.Path {}", "the tag '!!python/object:pathlib.Path' is not read"),
    ],
    ids=["aliases", "merges", "long text", "loop", "own tag", "python tag"],
)
def test_runaway_aliases_and_tags_are_refused_at_once_wherever_they_stand(read, place, value, words):
    started = time.process_time()
    with pytest.raises(UsageError, match=f"b.yaml, line 1: .*{words}"):
        read(place % value)
    assert time.process_time() - started < 2


@pytest.mark.parametrize(
    ("written", "value"),
    [("1e-5", 1e-5), ("[1, no, a]", [1, False, "a"]), ("2026-13-45", "2026-13-45"), ("=", "="), ("<<", "<<")],
)
def test_a_users_own_parameter_reads_the_same_in_a_file_and_after_p(read, written, value):
    (run,) = read(f"notebooks:\n- notebook: own\n  parameters:\n    size: {written}")
    assert run.parameters == {"size": value} == overridden([run], {"size": written})[0].parameters


def test_a_file_written_by_yaml_dump_is_read(read):
    (run,) = read(yaml.dump({"notebooks": [{"notebook": "own", "parameters": {"shape": (4, 8)}}]}))
    assert run.parameters == {"shape": (4, 8)}


@pytest.mark.parametrize(
    ("file", "name"), [("A.IPYNB", "A"), ("index.ipynb", "index-notebook"), ("核.ipynb", "notebook")]
)
def test_any_notebooks_name_gives_a_usable_name_to_its_run(tmp_path, file, name):
    (tmp_path / "b.yaml").write_text(f"notebooks: [{file}]")
    runs = read_batch(write_notebook(tmp_path / file))
    assert runs == read_batch(tmp_path / "b.yaml") and runs[0].name == name


WORDS = ["[", "]", "{", "}", ",", ":", "<<:", "&a", "*a", "!!int", "!!bool", "!!float", "!!null", "!!map"]
WORDS += ["!!seq", "!!merge", "own", "size", "1", "''", "~", "0x_", "x" * 300]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.sampled_from(PLACES), st.lists(st.sampled_from(WORDS), max_size=5))
def test_any_yaml_is_read_or_refused_in_one_line(read, place, words):
    try:
        assert read(place % " ".join(words))
    except UsageError as error:
        assert str(error).startswith("b.yaml, line") and "\n" not in str(error)
