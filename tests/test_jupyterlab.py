"""A real JupyterLab, driven in a browser as a user would."""

import re
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress

import pytest

from helpers import ROOT, environment, is_running, pid_written_to, target, wait_until, write_notebook
from normlab.params.notebook import INTERRUPTED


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


def edit(page, old, new):
    script = """([old, replacement]) => {
        const cells = [...jupyterapp.shell.currentWidget.content.model.cells].map(cell => cell.sharedModel);
        const cell = cells.find(cell => cell.cell_type == "code" && new RegExp(old).test(cell.source));
        cell.setSource(cell.source.replace(new RegExp(old), replacement));
    }"""
    page.evaluate(script, [old, new])


def wait_for_the_kernel(page):
    """For a moment after a cell fails, the kernel aborts every request, those of a new run too."""
    script = """async () => {
        const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
        while ((await kernel.requestExecute({code: "", silent: true}).done).content.status != "ok");
    }"""
    page.evaluate(script)


def exported(page):
    page.get_by_role("menuitem", name="File", exact=True).click()
    page.locator(".lm-Menu-itemLabel").get_by_text("Save and Export Notebook As").click()
    with page.expect_download() as download:
        page.locator(".lm-Menu-itemLabel").get_by_text("Normlab", exact=True).click()
    return download.value.path().read_text()


def replace_cell(page, holding, source):
    edit(page, f"[^]*{holding}[^]*", source)


def run_cell(page, holding):
    script = """async text => {
        const notebook = jupyterapp.shell.currentWidget.content;
        const isIt = cell => cell.model.type == "code" && cell.model.sharedModel.source.includes(text);
        notebook.deselectAll();
        notebook.activeCellIndex = notebook.widgets.findIndex(isIt);
        await jupyterapp.commands.execute("notebook:run-cell");
    }"""
    page.evaluate(script, holding)


def shown(page, text):
    return page.locator(".jp-OutputArea-output").get_by_text(text)


def run_all_until(page, text):
    choose(page, "Run", "Run All Cells")
    shown(page, text).first.wait_for(state="attached")


def open_copy(open_in_lab, folder, name, modes):
    source = (ROOT / "notebooks" / name).read_text()
    (folder / name).write_text(re.sub(r'modes = \\"[\w,]+', lambda _: f'modes = \\"{modes}', source))
    return open_in_lab(name)


OWN_KERNEL = """import torch, triton
import triton.language as tl

@triton.jit
def doubled(x):
    return x + x

@triton.jit
def double(X, Y, N):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(Y + at, doubled(tl.load(X + at, at < N)), at < N)

def twice(x):
    y = torch.empty(x.shape, device=x.device, dtype=x.dtype)
    double[(triton.cdiv(x.numel(), 1024),)](x.contiguous(), y, x.numel())
    return y
"""
OWN_REFERENCE = "def my_reference(x):\n    return 2 * x\n\nmy_example = torch.randn(40)"


@pytest.mark.long
def test_in_06_interrupt_early_replace_the_kernel_share_and_edit_after_the_verdict(tmp_path, open_in_lab):
    page = open_copy(open_in_lab, tmp_path, "06_your_kernel.ipynb", "eager")
    choose(page, "Run", "Run All Cells")
    page.locator(".jp-InputPrompt").get_by_text("[1]:").wait_for()
    page.wait_for_timeout(500)  # the imports take seconds
    choose(page, "Kernel", "Interrupt Kernel")
    shown(page, INTERRUPTED).wait_for(state="attached")

    wait_for_the_kernel(page)
    replace_cell(page, "def my_op", OWN_KERNEL)
    replace_cell(page, "def my_reference", OWN_REFERENCE)
    run_all_until(page, "no cell now defines my_op")
    wait_for_the_kernel(page)
    edit(page, '"my_op"', '"twice"')
    run_all_until(page, "To share this")
    assert shown(page, "No fault was found in twice").count() == 2
    assert not page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count()

    shared = exported(page)
    assert "<strong>No fault was found in twice" in shared and "data:image/png" in shared
    for foreign in ("&lt;p&gt;", "This run failed", "was planted", "<h2>The specimen", "<h2>Where it starts"):
        assert foreign not in shared
    edit(page, r"x \+ x", "x - x")
    assert "edited after it ran" in exported(page)
    run_cell(page, "def doubled")
    shown(page, "Out of date").first.wait_for(state="attached")
    assert not shown(page, "No fault was found in twice").count()
    assert "This run failed" in exported(page)


@pytest.mark.long
def test_in_07_replace_the_model_and_give_it_a_baseline(tmp_path, open_in_lab):
    page = open_copy(open_in_lab, tmp_path, "07_your_model.ipynb", "dynamo")
    mine = (
        "model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2))\nbatch = torch.randn(4, 8)"
    )
    replace_cell(page, "class Llama", mine)
    run_all_until(page, "To share this")
    assert shown(page, "No fault was found").count() and not shown(page, "Liger").count()

    edit(page, "batch = torch", "baseline = copy.deepcopy(model)\nmodel[1].eps = 0.1\nbatch = torch")
    run_cell(page, "baseline = copy")
    shown(page, "Out of date").first.wait_for(state="attached")
    run_cell(page, "nl.audit(*")
    shown(page, "has a fault: differs, in 1").first.wait_for(state="attached")


@pytest.mark.long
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
    page.locator(".jp-OutputArea-output td").get_by_text("x limit)").first.wait_for(state="attached")
    assert not is_running(worker)
