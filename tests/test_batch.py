import pytest

from normlab import UsageError
from normlab.workbook.batch import overridden, own_notebooks, read_batch, selected

BATCH = """\
# a comment
notebooks:
  - notebook: 03_precision  # another
    parameters:
      eps: 1e-5
      backward: false
    sweep:
      dtypes: [BF16, "fp16,fp32"]
      shape: [4x128x768, [2, 64]]
  - notebook: 04_versions.ipynb
    parameters: {torch_versions: 2.10}
"""


def read(tmp_path, content):
    (tmp_path / "b.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_batch(tmp_path / "b.yaml")


def test_a_sweep_gives_a_run_for_each_combination(tmp_path):
    runs = read(tmp_path, BATCH)
    assert [run.name for run in runs[1:3]] == ["03_precision-bf16-2x64", "03_precision-fp16+fp32-4x128x768"]
    assert runs[0].parameters == {"eps": 1e-5, "backward": False, "dtypes": ("bf16",), "shape": (4, 128, 768)}
    assert runs[4].parameters == {"torch_versions": ("2.10",)}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    assert read(tmp_path, BATCH.replace("\n", "\r\n").encode(encoding)) == read(tmp_path, BATCH)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("eps:", "esp:", "line 5: unknown parameter 'esp' .did you mean eps"),
        ("BF16", "BF17", "line 8: dtypes: unknown dtype"),
        ("backward: false", "eps: 1", "line 6: eps is given twice"),
        ("backward: false", "shape: 8", "line 8: shape is both fixed and swept"),
        ("03_precision ", "03_precison ", "line 3: unknown notebook .*03_precision"),
        ("    sweep:", "\tsweep:", "line 7: .*line 7 has a tab"),
        ("eps: ", "eps:\xa0", "line 6: .*line 5 has a no-break space"),
        ("[2, 64]", "'4,128,768'", "line 3: two runs are called"),
        ("parameters: {torch_versions: 2.10}", "name: ../up", "line 11: '../up' cannot name a run"),
        ("[BF16,", "[" + "bf16," * 150, "line 8: this makes 302 runs.*at most 200"),
        (BATCH, "", "line 1: there is no list"),
    ],
)
def test_an_error_names_its_line(tmp_path, old, new, words):
    with pytest.raises(UsageError, match=f"b.yaml, {words}"):
        read(tmp_path, BATCH.replace(old, new))


def test_aliases_cannot_blow_a_value_up(tmp_path):
    nested = "&a0 [bf16, bf16]" + "".join(f", &a{n + 1} [*a{n}, *a{n}]" for n in range(40))
    with pytest.raises(UsageError, match="line 8: with its aliases written out.*limit of 1 MiB"):
        read(tmp_path, BATCH.replace("BF16", f"[{nested}]"))


def test_the_shipped_batches_are_valid():
    files = sorted(own_notebooks().glob("*.yaml"))
    assert len(files) > 1 and all(overridden(read_batch(file), {}) for file in files)


def test_overrides_reach_only_the_notebooks_that_have_them():
    runs = overridden(
        selected(read_batch(own_notebooks() / "batch.yaml"), ["01", "versions"]), {"shape": "8x8"}
    )
    assert [run.parameters for run in runs] == [{"shape": (8, 8)}, {}]
    with pytest.raises(UsageError, match="did you mean dtypes"):
        overridden(runs, {"dtypess": "bf16"})
