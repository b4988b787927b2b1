import logging
import os
import runpy
import shutil
import zlib

import pytest
import torch
from triton.runtime import Autotuner

from normlab.emulation import driver

os.environ.setdefault("NORMLAB_WORKERS", "1")  # the test processes already fill the cores
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    driver.enable()


def pytest_addoption(parser):
    parser.addoption("--part", metavar="K/N", default="0/1", help="run only one of N parts of the tests")


def pytest_collection_modifyitems(config, items):
    turn, parts = map(int, config.getoption("--part").split("/"))
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % parts == turn % parts]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")


def pytest_runtest_teardown():
    if HAS_GPU:
        torch.cuda.empty_cache()  # the other test processes share the card


@pytest.fixture(scope="session")
def device():
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    """In this process, to save importing torch for each. What a script switches on is put back."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(Autotuner, "prune_configs", Autotuner.prune_configs)
    monkeypatch.setattr(logging.getLogger("torch._dynamo"), "filters", [])

    def run(source):
        torch.compiler.reset()
        (tmp_path / "script.py").write_text(source)
        runpy.run_path(str(tmp_path / "script.py"), run_name="__main__")

    caches_were_off = torch._inductor.config.force_disable_caches
    yield run
    torch.use_deterministic_algorithms(False)
    torch._inductor.config.force_disable_caches = caches_were_off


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
