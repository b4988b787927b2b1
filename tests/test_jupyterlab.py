"""A real JupyterLab, driven in a browser as a user would."""

import json
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress

import pytest

from helpers import ROOT, environment, is_running, pid_written_to, target, wait_until, write_notebook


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


@pytest.mark.long
def test_in_jupyterlab_rename_the_kernel_fix_it_run_again_and_share(tmp_path, open_in_lab):
    source = (ROOT / "notebooks" / "06_your_kernel.ipynb").read_text()
    for default, quick in (
        ("4,128,768", "8,96"),
        ("eager,compiled,replay", "eager"),
        ("auto", "fp32"),
        ("gpt2", "none"),
        ("cancellation", "none"),
    ):
        source = source.replace(json.dumps(f'= "{default}"')[1:-1], json.dumps(f'= "{quick}"')[1:-1])
    (tmp_path / "mine.ipynb").write_text(source)
    page = open_in_lab("mine.ipynb")
    outputs = page.locator(".jp-OutputArea-output")

    def run_all_until(text):
        choose(page, "Run", "Run All Cells")
        outputs.get_by_text(text).first.wait_for(state="attached")

    run_all_until("To share this")
    assert outputs.get_by_text("planted in my_norm as a demonstration: padding-in-variance").count() == 2

    edit(page, "def my_norm", "def renamed")
    run_all_until("no cell now defines my_norm. The latest definitions are my_kernel and renamed")
    assert not outputs.get_by_text("planted in my_norm").count()

    wait_for_the_kernel(page)
    edit(page, '"my_norm"', '"renamed"')
    edit(page, "centred = .*to fix it: ", "centred = ")
    run_all_until("To share this")
    assert outputs.get_by_text("No fault was found in renamed").count() == 2
    assert not outputs.get_by_text("padding-in-variance").count()

    shared = exported(page)
    assert "<strong>No fault was found in renamed" in shared and "data:image/png" in shared
    assert "&lt;p&gt;" not in shared and "This run failed" not in shared
    edit(page, "seed = 42", "seed = 7")
    assert "edited after it ran" in exported(page)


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
    page.locator(".jp-OutputArea-output td").get_by_text("ok (1)").first.wait_for(state="attached")
    assert not is_running(worker)
