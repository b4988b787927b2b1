"""Paths as people have them: with commas and spaces, behind symlinks, and beside a notebook."""

import textwrap

import pytest

import normlab
from helpers import WRITE_DATA, cli, write_notebook
from normlab.core.privacy import scrub
from normlab.params.parameters import parse
from normlab.workbook.batch import overridden, read_batch

NORM = """\
import torch

def norm(x, weight, bias, eps):
    return torch.layer_norm(x, weight.shape, weight, bias, eps)
"""


def write(path, text=NORM):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def verdict(target):
    cases = normlab.cases(target, dtypes="fp32", shape="4,8", backward=False)
    return normlab.judge(cases).one().tensors["y"].verdict


@pytest.mark.parametrize("folder", ["a,b", "Doe, J. (old, v2)", "[draft]", "it's"])
def test_a_target_may_lie_in_any_folder(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    whole = f"{write(tmp_path / folder / 'k,1.py')}:norm"
    typed = f"{folder}/k,1.py:norm"
    assert parse("targets", typed) == parse("targets", [whole]) == (whole,)
    assert parse("targets", f"torch, {typed},triton") == ("torch", whole, "triton")
    assert verdict(typed) == "ok"


def test_a_target_and_its_neighbour_may_be_links_to_files_with_no_extension(tmp_path):
    blob = write(tmp_path / "blobs" / "1f")
    write(tmp_path / "blobs" / "2e", "from linked_neighbour import norm")
    (tmp_path / "linked_neighbour.py").symlink_to("blobs/1f")
    (tmp_path / "kernel.py").symlink_to("blobs/2e")
    assert verdict(f"{tmp_path}/kernel.py:norm") == "ok"
    blob.write_text(NORM.replace("return", "return 1 +"))
    assert verdict(f"{tmp_path}/kernel.py:norm") == "wrong"


@pytest.mark.parametrize(
    ("heading", "encoding", "newline"),
    [("# 核", "utf-8-sig", "\r\n"), ("# coding: latin-1\n# é", "latin-1", "\r")],
)
def test_a_target_may_be_saved_in_any_way_that_python_reads(tmp_path, heading, encoding, newline):
    (tmp_path / "k.py").write_text(f"{heading}\n{NORM}", encoding, newline=newline)
    assert verdict(f"{tmp_path}/k.py:norm") == "ok"


def test_a_target_file_that_is_empty_or_that_python_cannot_import_says_so(tmp_path):
    with pytest.raises(normlab.UsageError, match="unknown name 'norm'; there is none to choose from"):
        verdict(f"{write(tmp_path / 'empty.py', '')}:norm")
    with pytest.raises(normlab.UsageError, match="rename it to end in .py"):
        verdict(f"{write(tmp_path / 'K.PY')}:norm")


def test_a_path_given_to_render_is_tried_in_the_working_folder_first(tmp_path, monkeypatch):
    files = [write(tmp_path / folder / "k.py") for folder in ("here", "batches", "books")]
    write_notebook(tmp_path / "books" / "a.ipynb", parameters='target = ""')
    batch = tmp_path / "batches" / "b.yaml"
    batch.write_text("notebooks: [{notebook: ../books/a, parameters: {target: 'k.py:norm'}}]")
    monkeypatch.chdir(tmp_path / "here")
    for file in files:
        runs = read_batch(batch)
        assert runs[0].parameters == {"target": f"{file}:norm"}
        if file.parent != batch.parent:
            assert overridden(runs, {"target": "k.py:norm"}) == runs
        file.unlink()


@pytest.mark.long
def test_what_lies_beside_a_notebook_is_found_from_anywhere_and_no_folder_is_named(tmp_path, monkeypatch):
    folder = tmp_path / "Secret Client, Inc" / "it's hidden"
    write(folder / "k.py")
    write(folder / "neighbour.py", "size = 7")
    write(tmp_path / "here" / "k.py", "a file of the same name")
    monkeypatch.chdir(tmp_path / "here")
    code = """
    import neighbour, normlab
    p = normlab.parameters()
    assert p.target == p.reference == neighbour.__file__.replace("neighbour.py", "k.py:norm")
    print(f"{p.target} has size {neighbour.size}")
    !echo from a shell | tr a-z A-Z
    """
    parameters = '# Parameters:\ntarget = "k.py:norm"\nreference = "k:norm"'
    notebook = write_notebook(folder / "a.ipynb", textwrap.dedent(code), WRITE_DATA, parameters=parameters)
    out = folder / "new secret" / "out"
    assert cli("render", notebook, "--out", out) == 0
    page = (out / "a.html").read_text()
    assert "k.py:norm has size 7" in page and "FROM A SHELL" in page
    for file in out.iterdir():
        assert not [word for word in ("Secret", "Client", "hidden", "secret") if word in file.read_text()]


@pytest.mark.parametrize("folder", ["My Secret", "Secret, Inc (2)/a secret's b", "秘密 secret"])
@pytest.mark.parametrize(
    "text", ["%s", "at %s:3, in f", 'File "%s", line 3', "['%s:norm']", "a.py:f,%s:g", "# path: %s\nx / n"]
)
def test_a_folder_with_a_space_is_cut_from_any_text(tmp_path, folder, text):
    assert scrub(text % write(tmp_path / folder / "k.py")) == text % "k.py"


def test_a_quoted_path_is_cut_even_if_it_is_from_another_machine():
    assert scrub('File "/Users/A Name/My Work/k.py", line 3') == 'File "k.py", line 3'


def test_a_runs_name_holds_no_folder(tmp_path):
    first, second = (write(tmp_path / "my secret" / name) for name in ("a.py", "b.py"))
    batch = f"notebooks: [{{notebook: 03_precision, sweep: {{targets: ['{first}:norm,{second}:norm']}}}}]"
    (run,) = read_batch(write(tmp_path / "b.yaml", batch))
    assert run.name == "03_precision-a.py-norm+b.py-norm"
