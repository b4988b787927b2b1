"""The real notebooks: through render, through papermill, and in a browser."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress

import nbformat
import papermill
import pytest

import normlab
from helpers import ROOT, cli, environment, is_running, pid_written_to, target, wait_until, write_notebook
from normlab.publish import data, pages
from normlab.publish.batch import declared_parameters
from normlab.session.environments import download_notice
from normlab.session.releases import published
from normlab.session.session import Session
from normlab.studies import version_map

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
HOSTILE_NAME = "=<img src=x onerror=alert(1)>$a$|*b*.py"
SMALL_BATCH = """
notebooks:
  - {notebook: 01_reproduce, parameters: {shape: 4x8x96, dtypes: [BF16, torch.float32], eps: 1e-5}}
  - {notebook: 02_root_cause, parameters: {shape: 8x96, steps: 30}}
  - notebook: 03_precision
    parameters: {shape: 8x96, targets: [triton, "%s:raises"], modes: eager, dtypes: [bf16, fp16]}
  - {notebook: 04_versions, parameters: {liger_versions: [0.6.2, 0.6.3, 0.5.99]}}
  - {notebook: 05_performance, parameters: {widths: 768, peers: torch, elements: 4194304}}
  - {notebook: 06_your_kernel, parameters: {shape: 8x96, dtypes: fp32, modes: "eager,replay", layer: ln_f}}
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


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = [
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-quic",
            "--disable-sync",
        ]
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


def conclusions(folder, name):
    return " ".join(data.read(folder / f"{name}.json")["conclusions"])


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_source_notebook_has_no_outputs_and_shows_every_parameter(notebook):
    assert not any(cell.get("outputs") for cell in nbformat.read(notebook, as_version=4).cells)
    shown = papermill.inspect_notebook(str(notebook))
    assert list(shown) == list(declared_parameters(notebook)) and all(each["help"] for each in shown.values())


def test_the_notebooks_reach_their_findings(rendered, device):
    assert "unwritten in replay" in conclusions(rendered, "01_reproduce")
    cause = conclusions(rendered, "02_root_cause")
    assert (
        "goes wrong is Inductor" in cause
        and "either mend is enough" in cause
        and "plain comparison passes" in cause
    )
    assert "0.6.3; upgrade torch; tl.cast; torch.compiler.disable; a custom op" in cause
    assert "Not safe: n.to(tl.float32); eps.to(tl.float32)" in cause
    assert re.search(
        r"^-.*_layer_norm_forward_kernel\w*\.run", (rendered / "02_root_cause.html").read_text(), re.MULTILINE
    )
    losses = normlab.load(rendered, "losses").groupby(["target", "mode"]).loss.last()
    assert losses["liger==0.6.2", "replay"] > 2 * losses["liger==0.6.2", "eager"]
    assert "so this is rounding" in conclusions(rendered, "03_precision")
    replayed = normlab.load(rendered, "releases").query("mode == 'replay'")
    assert list(replayed.outcome) == ["could not run", "kernel dropped", "correct"]
    assert ("nothing to time" in conclusions(rendered, "05_performance")) == (device == "cpu")
    mine = normlab.load(rendered / "06_your_kernel.json", "findings").query("severity == 'fault'")
    assert list(mine.kind) == ["padding-in-variance", "cancellation"]


@pytest.mark.long
def test_the_notebooks_bear_targets_that_raise_repeat_or_do_not_compile(tmp_path):
    (tmp_path / "awkward.yaml").write_text(AWKWARD_BATCH % {"raises": target("hostile", "raises")})
    assert cli("render", tmp_path / "awkward.yaml", "--out", tmp_path / "out") == 0
    reproduced = conclusions(tmp_path / "out", "01_reproduce")
    assert "output is not judged in replay" in reproduced and "is missing (it raised) when" in reproduced
    assert "No stage goes wrong with Liger 0.6.3" in conclusions(tmp_path / "out", "02_root_cause")
    precision = conclusions(tmp_path / "out", "03_precision")
    assert "raises raised in y" in precision and "liger==0.8.7 was not judged" in precision
    assert " nan" not in reproduced + precision


@pytest.mark.long
def test_the_model_notebook_goes_from_nan_to_the_cast_and_a_workaround(tmp_path):
    assert cli("render", "--only", "07", "-p", "liger", "0.8.7", "--out", tmp_path) == 0
    told = conclusions(tmp_path, "07_your_model")
    assert (
        "kernel-dropped at liger_kernel/ops/swiglu.py:79. The first module at fault is layers.0.mlp" in told
    )
    assert "With the workaround: No fault was found" in told and (tmp_path / "07_your_model.png").exists()


@pytest.mark.long
def test_the_kernel_notebook_takes_a_reference(tmp_path):
    code = {
        "target": "residual_added_too_early",
        "reference": "residual_reference",
        "example": "residual_example",
    }
    given = [word for role, name in code.items() for word in ("-p", role, target("ops", name))]
    assert (
        cli(
            "render",
            "--only",
            "06",
            *given,
            "-p",
            "modes",
            "eager",
            "-p",
            "specimens",
            "none",
            "--out",
            tmp_path,
        )
        == 0
    )
    assert "gradient-formula" in conclusions(tmp_path, "06_your_kernel")
    assert "x.grad" in (tmp_path / "index.html").read_text()


def test_nothing_private_is_in_the_results(rendered):
    for file in (file for file in rendered.iterdir() if file.suffix != ".png"):
        text = re.sub(r"[A-Za-z0-9+/]{200,}", "", file.read_text())
        for private in (str(ROOT), str(rendered.parent), "/tmp/", "site-packages", "secret"):
            assert private not in text, file.name


def test_a_targets_text_stays_text(rendered):
    assert "\n'=<img" in (rendered / "03_precision.csv").read_text()
    readme = (rendered / "README.md").read_text()
    assert "<img" not in readme and r"\$a\$\|\*b\*" in readme
    assert pages.markdown_text("a_b _c_\n# d") == r"a_b \_c\_ \# d"


def test_pages_open_offline_with_the_finding_first(rendered, browser):
    for file in rendered.glob("*.html"):
        page, requests = browser.new_page(), []
        page.on("request", lambda request, seen=requests: seen.append(request.url))
        page.goto(file.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
        assert page.locator("h2").first.inner_text() == "Findings"
        assert page.locator("script, [onerror], details[open]").count() == 0
        assert all(len(image.get_attribute("alt")) > 20 for image in page.locator("img").all())
        if file.stem in ("index", "03_precision"):
            assert HOSTILE_NAME in page.inner_text("body") and page.locator("img").count()
        page.close()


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


def test_plain_papermill_gives_the_same_result(rendered, tmp_path):
    done = run_papermill(
        tmp_path,
        "01_reproduce.ipynb",
        "-p",
        "dtypes",
        '["bfloat16"]',
        "-p",
        "shape",
        "4,8,96",
        "-y",
        "eps: 1e-5",
    )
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


def test_a_scan_resumes_and_a_broken_environment_costs_only_its_cells(rendered, capsys):
    lab = Session()  # it has measured nothing, and the rendered notebook left these cells in the cache
    cells = list(version_map.scan_installed(lab, ["0.6.2"], "bf16"))
    lab.close()
    assert cells[1]["outcome"] == "kernel dropped" and not lab.liger_versions
    broken = normlab.scan_versions("0.6.2", "2.8.99,2.8.98")
    assert list(broken.outcome) == ["could not run"] * 2 and "will download" in capsys.readouterr().out


def test_the_download_is_announced_though_a_notebook_forces_colour(tmp_path, monkeypatch):
    for name, value in {"FORCE_COLOR": 1, "CLICOLOR_FORCE": 1, "NORMLAB_CACHE": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    assert "0.6.2" in published.__wrapped__("liger-kernel")
    assert re.search(r"torch 2.8.0 will download (up to|roughly) \d", download_notice(["2.8.0"]))


@pytest.fixture
def open_in_lab(tmp_path, browser):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
        "--IdentityProvider.token=t",
        "--expose-app-in-browser",
    ]
    options += [
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    settings = environment(JUPYTER_CONFIG_DIR=tmp_path / "config", PID_FILE=tmp_path / "pid")
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=tmp_path, env=settings)

    def is_up():
        with suppress(OSError):
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"{address}/api", timeout=2
            )

    def open_notebook(name):
        wait_until(is_up)
        page = browser.new_page(viewport={"width": 1300, "height": 12000})  # so that every cell is drawn
        page.set_default_timeout(240_000)
        page.goto(f"{address}/lab/tree/{name}?token=t&reset")
        page.get_by_text("| Idle").wait_for()
        return page

    yield open_notebook
    server.terminate()
    server.wait(30)


def choose(page, menu, item):
    page.get_by_role("menuitem", name=menu, exact=True).click()
    page.locator(".lm-Menu-itemLabel").get_by_text(item, exact=True).click()


def test_run_all_in_jupyterlab_then_edit_the_kernel_and_run_again(tmp_path, open_in_lab):
    source = (ROOT / "notebooks" / "06_your_kernel.ipynb").read_text()
    for default, quick in (
        ("4,128,768", "8,96"),
        ("eager,compiled,replay", "eager"),
        ("gpt2", "none"),
        ("cancellation", "none"),
    ):
        source = source.replace(json.dumps(f'= "{default}"')[1:-1], json.dumps(f'= "{quick}"')[1:-1])
    (tmp_path / "mine.ipynb").write_text(source)
    page = open_in_lab("mine.ipynb")
    choose(page, "Run", "Run All Cells")
    page.locator(".jp-RenderedImage img").first.wait_for(state="attached")
    outputs = page.locator(".jp-OutputArea-output")
    assert outputs.get_by_text("Fault: padding-in-variance").count()

    page.evaluate("""() => {
        const cells = [...jupyterapp.shell.currentWidget.content.model.cells].map(cell => cell.sharedModel);
        const kernel = cells.find(cell => cell.source.includes("def my_kernel"));
        kernel.setSource(kernel.source.replace(/centred = .*to mend it: /, "centred = "));
    }""")
    choose(page, "Run", "Run All Cells")
    outputs.get_by_text("planted fault. No fault was found").first.wait_for(state="attached")


def test_interrupting_stops_the_worker_and_leaves_the_kernel_usable(tmp_path, open_in_lab):
    hanging = (
        f"import normlab as nl\ntry:\n    nl.judge(nl.cases({target('hostile', 'hangs')!r}, "
        "dtypes='fp16'))\nexcept KeyboardInterrupt:\n    pass"
    )
    write_notebook(tmp_path / "hang.ipynb", hanging, "nl.judge(nl.cases('triton', shape='2,8'))")
    page = open_in_lab("hang.ipynb")
    choose(page, "Run", "Run All Cells")
    worker = pid_written_to(tmp_path / "pid")
    choose(page, "Kernel", "Interrupt Kernel")
    page.locator(".jp-OutputArea-output td").get_by_text("ok (1)").first.wait_for(state="attached")
    assert not is_running(worker)
