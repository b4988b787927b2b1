"""The real notebooks: through render and papermill, and their pages in a browser."""

import re
import shutil
import subprocess
import sys

import nbformat
import papermill
import pytest

import normlab
from helpers import ROOT, cli, environment, parameter_flags, target
from normlab.session.environments import download_notice
from normlab.session.releases import published
from normlab.workbook import data, pages
from normlab.workbook.batch import declared_parameters

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
HOSTILE_NAME = "=<img src=x onerror=alert(1)>$a$|*b*.py"
SMALL_BATCH = """
notebooks:
  - {notebook: 01_reproduce, parameters: {shape: 4x8x96, dtypes: [BF16, torch.float32], eps: 1e-5}}
  - {notebook: 02_root_cause, parameters: {shape: 8x96, steps: 30}}
  - notebook: 03_precision
    parameters: {shape: 8x96, targets: [triton, "%s:raises"], modes: eager, dtypes: [bf16, fp16]}
  - {notebook: 04_versions, parameters: {liger_versions: [0.6.2, 0.6.3, 0.5.99], ops: layer_norm}}
  - {notebook: 05_performance, parameters: {widths: 768, peers: torch, elements: 4194304}}
  - {notebook: 06_your_kernel, parameters: {modes: "eager,replay"}}
"""
AWKWARD_BATCH = """
notebooks:
  - notebook: 01_reproduce
    parameters: {shape: 4x8, dtypes: fp16, liger_version: 0.8.7, targets: ["%(raises)s", liger==0.8.7]}
  - {notebook: 02_root_cause, parameters: {shape: 4x8, steps: 1, liger_version: 0.6.3}}
  - notebook: 03_precision
    parameters: {shape: 8, dtypes: fp16, modes: dynamo, targets: ["%(raises)s", liger==0.8.7],
                 backward: false, input_file: none, liger_version: 0.5.4}
"""


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batch")
    shutil.copy(target("hostile", "").rstrip(":"), folder / HOSTILE_NAME)
    (folder / "small.yaml").write_text(SMALL_BATCH % (folder / HOSTILE_NAME))
    assert cli("render", folder / "small.yaml", "--out", folder / "out") == 0
    return folder / "out"


def conclusions(folder, name):
    return " ".join(data.read(folder / f"{name}.json")["conclusions"])


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_source_notebook_has_no_outputs_and_shows_every_parameter(notebook):
    assert not any(cell.get("outputs") for cell in nbformat.read(notebook, as_version=4).cells)
    shown = papermill.inspect_notebook(str(notebook))
    assert list(shown) == list(declared_parameters(notebook)) and all(each["help"] for each in shown.values())


@pytest.mark.long
def test_the_notebooks_reach_their_findings(rendered, device):
    answer = data.read(rendered / "01_reproduce.json")["answer"]
    assert answer.startswith("Yes. On torch") and "removes Liger 0.6.2's LayerNorm kernel" in answer
    cause = conclusions(rendered, "02_root_cause")
    assert (
        "goes wrong is Inductor" in cause
        and "fixing either one cures it" in cause
        and "plain comparison passes" in cause
    )
    assert (
        "a custom op, in replay" in cause
        and "donated_buffer = False" in cause
        and "Not shown to work" not in cause
    )
    assert "the kernel is kept, but" in data.read(rendered / "02_root_cause.json")["answer"]
    assert "Not safe: n.to(tl.float32); eps.to(tl.float32)" in cause
    assert re.search(
        r"^-.*_layer_norm_forward_kernel\w*\.run", (rendered / "02_root_cause.html").read_text(), re.MULTILINE
    )
    losses = normlab.load(rendered, "losses").groupby(["target", "mode"]).loss.last()
    assert losses["liger==0.6.2", "replay"] > 2 * losses["liger==0.6.2", "eager"]
    assert "so this is rounding" in conclusions(rendered, "03_precision")
    assert re.search(
        r"a tensor descriptor is dropped by (torch \S+ and )?(the analysis of )?torch 2.11", cause
    )
    assert re.search(r"a dynamic size is dropped by (torch \S+ and )?(the analysis of )?torch 2.11", cause)
    replayed = normlab.load(rendered, "releases").query("mode == 'replay' and entry == 'module'")
    assert list(replayed.outcome) == ["could not run", "kernel dropped", "correct"]
    assert ("nothing to time" in conclusions(rendered, "05_performance")) == (device == "cpu")
    mine = normlab.load(rendered / "06_your_kernel.json", "findings").query("severity == 'fault'")
    assert list(mine.kind) == ["padding-in-variance"]
    assert "planted in my_op" in conclusions(rendered, "06_your_kernel")
    assert "my_op" not in (rendered / "README.md").read_text().partition("## Verdicts")[2]


@pytest.mark.sweep
def test_the_notebooks_bear_targets_that_raise_repeat_or_do_not_compile(tmp_path):
    (tmp_path / "awkward.yaml").write_text(AWKWARD_BATCH % {"raises": target("hostile", "raises")})
    assert cli("render", tmp_path / "awkward.yaml", "--out", tmp_path / "out") == 0
    reproduced = conclusions(tmp_path / "out", "01_reproduce")
    assert (
        reproduced.startswith("No. Liger 0.8.7 stays out of the compiler")
        and "raises raised in y" in reproduced
    )
    assert "No stage goes wrong with Liger 0.6.3" in conclusions(tmp_path / "out", "02_root_cause")
    precision = conclusions(tmp_path / "out", "03_precision")
    assert "raises raised in y" in precision and "Liger 0.8.7 was not judged" in precision
    assert " nan" not in reproduced + precision


MODEL_FILE = """
from torch import nn, randn


def plain(device, eps=1e-5):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8, eps), nn.Linear(8, 2))
    return model.to(device), (randn(4, 8, device=device),)


def patched(device):
    return plain(device, eps=0.1)
"""


@pytest.mark.sweep
def test_the_model_notebook_compares_two_files_layer_by_layer(tmp_path):
    (file := tmp_path / "mine.py").write_text(MODEL_FILE)
    files = "-p", "model_file", f"{file}:patched", "-p", "baseline_file", f"{file}:plain"
    assert cli("render", "--only", "07", *files, "-p", "modes", "eager", "--out", tmp_path / "out") == 0
    saved = data.read(tmp_path / "out" / "07_your_model.json")
    assert "differs, in 1" in saved["answer"] and "Liger" not in " ".join(saved["conclusions"])
    assert {row["layer"] for row in saved["layers"] if row["faulty"]} == {"1"}


@pytest.mark.sweep
def test_the_model_notebook_goes_from_nan_to_the_cast_and_a_workaround(tmp_path):
    assert cli("render", "--only", "07", "-p", "liger", "0.8.7", "--out", tmp_path) == 0
    told = conclusions(tmp_path, "07_your_model")
    assert (
        "kernel-dropped at liger_kernel/ops/swiglu.py:79. The first module at fault is layers.0.mlp" in told
    )
    assert (
        "With the workaround, on a copy: No fault was found" in told
        and (tmp_path / "07_your_model.png").exists()
    )


@pytest.mark.sweep
def test_the_kernel_notebook_takes_a_reference(tmp_path):
    code = {
        "target": "residual_added_too_early",
        "reference": "residual_reference",
        "example": "residual_example",
    }
    given = {role: target("ops", name) for role, name in code.items()}
    given |= {"modes": "eager", "specimens": "none"}
    assert cli("render", "--only", "06", *parameter_flags(given), "--out", tmp_path) == 0
    assert "gradient-formula" in conclusions(tmp_path, "06_your_kernel")
    assert "x.grad" in (tmp_path / "index.html").read_text()
    assert re.search(r'data-label="element">\w+\.grad\[', (tmp_path / "06_your_kernel.html").read_text())


@pytest.mark.sweep
def test_a_norm_needs_no_reference_and_real_activations_speak_only_for_themselves(tmp_path):
    given = {"target": "layernorm_specimens.strides_ignored:layer_norm", "shape": "8x96", "layer": "ln_f"}
    given |= {"modes": "eager", "dtypes": "fp32"}
    assert cli("render", "--only", "06", *parameter_flags(given), "--out", tmp_path) == 0
    assert "strides-ignored" in conclusions(tmp_path, "06_your_kernel")
    assert "On real activations: No fault" in (tmp_path / "06_your_kernel.html").read_text()


@pytest.mark.sweep
def test_the_score_of_several_specimens_reaches_the_index_and_their_faults_do_not(tmp_path):
    given = {"modes": "eager", "dtypes": "fp32", "input_file": "none", "specimens": "sound,gradient-missing"}
    assert cli("render", "--only", "06", *parameter_flags(given), "--out", tmp_path) == 0
    index = (tmp_path / "index.html").read_text()
    assert "2 of 2 specimens got their own kind" in index and "has a fault" not in index


@pytest.mark.sweep
def test_the_compilers_table_shows_a_fault_that_the_first_dtype_does_not_have(tmp_path):
    given = {"modes": "eager", "dtypes": "bf16,fp32", "input_file": "none"}
    given["target"] = "layernorm_specimens.padding_in_variance:layer_norm"
    assert cli("render", "--only", "06", *parameter_flags(given | {"shape": "8x768"}), "--out", tmp_path) == 0
    section = (tmp_path / "06_your_kernel.html").read_text().partition("What the compiler did")[2]
    table = section.partition("</table>")[0]
    assert re.findall(r'data-label="y"[^>]*>(\w+)', table) == ["ok", "wrong"]


@pytest.mark.sweep
def test_the_precision_notebook_takes_rms_norm(tmp_path):
    given = {
        "op": "rms_norm",
        "targets": "torch",
        "modes": "eager",
        "dtypes": "fp32",
        "shape": "8x96",
        "layer": "ln_f",
    }
    assert cli("render", "--only", "03", *parameter_flags(given), "--out", tmp_path) == 0
    assert conclusions(tmp_path, "03_precision").startswith("For RMSNorm, PyTorch")
    assert set(normlab.load(tmp_path).op) == {"rms_norm"}


@pytest.mark.long
def test_nothing_private_is_in_the_results(rendered):
    for file in (file for file in rendered.iterdir() if file.suffix != ".png"):
        text = re.sub(r"[A-Za-z0-9+/]{200,}", "", file.read_text())
        for private in (str(ROOT), str(rendered.parent), "/tmp/", "site-packages", "secret"):
            assert private not in text, file.name


@pytest.mark.long
def test_a_targets_text_stays_text(rendered):
    assert "\n'=<img" in (rendered / "03_precision.csv").read_text()
    readme = (rendered / "README.md").read_text()
    assert "<img" not in readme and r"\$a\$\|\*b\*" in readme
    assert pages.markdown_text("a_b _c_\n# d") == r"a_b \_c\_ \# d"


@pytest.mark.long
def test_pages_open_offline_with_the_finding_first(rendered, browser):
    for file in rendered.glob("*.html"):
        page, requests = browser.new_page(), []
        page.on("request", lambda request, seen=requests: seen.append(request.url))
        page.goto(file.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
        assert page.locator("#answer").bounding_box()["y"] < 200
        assert page.locator("script, [onerror], details[open]").count() == 0
        assert all(len(image.get_attribute("alt")) > 20 for image in page.locator("img").all())
        if file.stem in ("index", "03_precision"):
            assert HOSTILE_NAME in page.inner_text("body") and page.locator("img").count()
        page.close()


@pytest.mark.long
def test_the_first_screen_has_the_answer_and_its_figure(rendered, browser):
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.goto((rendered / "index.html").as_uri())
    assert "compiling removes Liger 0.6.2's LayerNorm kernel" in page.inner_text("h1")
    assert page.locator("dt").all_inner_texts() == ["Why", "What to do", "Other causes", "Who is affected"]
    figure = page.locator("#answer img").bounding_box()
    assert figure["y"] + figure["height"] / 2 < 800
    page.get_by_role("link", name="Does compiling change").click()
    assert page.inner_text("#answer").startswith("Yes.")
    page.get_by_role("link", name="All results").click()
    assert page.url.endswith("/index.html")


@pytest.mark.long
def test_no_row_blames_the_installed_torch_for_what_replay_drops(rendered, browser):
    page = browser.new_page()
    page.goto((rendered / "04_versions.html").as_uri())
    assert not page.locator("tr", has_text="kernel dropped").first.is_visible()
    page.get_by_text("The table of kernels and lines", exact=True).click()
    rows = page.locator("tr", has_text="kernel dropped").all_inner_texts()
    assert rows and all("2.10 and older (in replay)" in row for row in rows)


@pytest.mark.long
@pytest.mark.parametrize("width", [390, 1000], ids=["phone", "laptop"])
def test_nothing_lies_off_the_screen(rendered, browser, width):
    page = browser.new_page(viewport={"width": width, "height": 844})
    for file in rendered.glob("*.html"):
        page.goto(file.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == width, file.name
        edges = page.locator("td, pre, img").evaluate_all(
            "all => all.map(each => each.getBoundingClientRect().right)"
        )
        assert max(edges) <= width, file.name


@pytest.mark.long
def test_a_figure_opens_at_full_size_on_a_phone(rendered, browser):
    page = browser.new_page(viewport={"width": 390, "height": 844})
    page.goto((rendered / "index.html").as_uri())
    figure = page.locator("#answer img")
    figure.click()
    assert figure.evaluate("image => image.width == image.naturalWidth && image.width > 1000")
    page.mouse.click(100, 100)
    assert figure.bounding_box()["width"] < 390


def run_papermill(tmp_path, notebook, *parameters):
    command = [
        sys.executable,
        "-m",
        "papermill",
        ROOT / "notebooks" / notebook,
        tmp_path / "out.ipynb",
        *parameters,
    ]
    return subprocess.run(
        command,
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=environment(NORMLAB_DATA_FILE=tmp_path / "out.json"),
    )


@pytest.mark.long
def test_plain_papermill_gives_the_same_result(rendered, tmp_path):
    given = {"dtypes": '["bfloat16"]', "shape": "4,8,96"}
    done = run_papermill(tmp_path, "01_reproduce.ipynb", *parameter_flags(given), "-y", "eps: 1e-5")
    assert done.returncode == 0, done.stderr
    columns = ["target", "mode", "verdict", "error_ratio"]
    clean = normlab.load(rendered / "01_reproduce.json").query("dtype == 'bf16'")
    assert normlab.load(tmp_path / "out.json")[columns].equals(clean[columns])


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [("dtpye", "bf16", "did you mean dtype"), ("torch_versions", "2.10", "quote it")],
)
def test_plain_papermill_refuses_what_it_would_misread(tmp_path, name, value, words):
    done = run_papermill(tmp_path, "04_versions.ipynb", "-p", name, value)
    assert done.returncode != 0 and words in done.stderr


@pytest.mark.long
def test_a_scan_resumes_and_a_broken_environment_costs_only_its_cells(rendered, capsys):
    cells = normlab.scan_versions("0.6.2")  # the rendered notebook left these cells in the cache
    assert list(cells.outcome)[1:] == ["kernel dropped"] and "measured before" in capsys.readouterr().out
    broken = normlab.scan_versions("0.6.2", "2.8.99,2.8.98")
    assert list(broken.outcome) == ["could not run"] * 2 and "will download" in capsys.readouterr().out


def test_the_download_is_announced_though_a_notebook_forces_colour(tmp_path, monkeypatch):
    for name, value in {"FORCE_COLOR": 1, "CLICOLOR_FORCE": 1, "NORMLAB_CACHE": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    assert "0.6.2" in published.__wrapped__("liger-kernel")
    assert re.search(r"torch 2.8.0 will download (up to|roughly) \d", download_notice(["2.8.0"]))
