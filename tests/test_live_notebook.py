"""Editing and rerunning cells in a real kernel, with the ids that JupyterLab sends."""

import os
import re

import pytest
from jupyter_client.manager import start_new_kernel
from nbformat.v4 import new_code_cell, new_notebook, new_output

from helpers import wait_until
from normlab.params.notebook import INTERRUPTED
from normlab.workbook.export import PageExporter

DEFAULTS = '# Parameters: as you like\ndtypes = "bf16"\nseed = 1'


class Notebook:
    summary = None

    def __init__(self):
        self.manager, self.client = start_new_kernel(env=os.environ)

    def send(self, source, cell):
        content = {"code": source, "silent": False, "stop_on_error": False}
        request = self.client.session.msg("execute_request", content, metadata={"cellId": cell})
        self.client.shell_channel.send(request)

    def outputs(self):
        texts = []
        while (content := self.client.get_iopub_msg(timeout=120)["content"]).get("execution_state") != "idle":
            self.summary = content.get("metadata", {}).get("normlab") or self.summary
            texts += [content["data"]["text/plain"]] if "data" in content else content.get("traceback", [])
        return " ".join(re.sub(r"\x1b\[[\d;]*m", "", " ".join(texts)).split())

    def run(self, source, cell="other"):
        self.send(source, cell)
        return self.outputs()


@pytest.fixture(scope="module")
def kernel():
    started = Notebook()
    while started.client.iopub_channel.msg_ready():
        started.client.get_iopub_msg()
    yield started
    started.client.stop_channels()
    started.manager.shutdown_kernel()


@pytest.fixture
def notebook(kernel):
    kernel.run(DEFAULTS, "parameters")
    kernel.run("import normlab as nl\np = nl.parameters()", "imports")
    return kernel


def test_a_changed_parameter_is_read_at_once(notebook):
    assert notebook.run("p.dtypes") == "('bf16',)"
    notebook.run(DEFAULTS.replace("bf16", "float16"), "parameters")
    assert notebook.run("p.dtypes") == "('fp16',)"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (DEFAULTS.replace("dtypes", "dtpyes"), "did you mean dtypes"),
        (DEFAULTS.replace("dtypes", "dtype"), "does not set dtypes"),
        (DEFAULTS + '\ndtype = "fp16"', "both dtype and dtypes"),
        (DEFAULTS + "\nseed = 2", "sets seed twice"),
        (DEFAULTS.replace("bf16", "fp8"), "unknown dtype 'fp8'"),
    ],
)
def test_a_slip_in_the_parameter_cell_is_an_error(notebook, source, words):
    notebook.run(source, "parameters")
    assert words in notebook.run("p.dtypes")


@pytest.mark.long
def test_a_changed_parameter_withdraws_the_conclusions(notebook):
    notebook.run("report = nl.Report()", "report")
    assert notebook.run("report.answer(f'Yes, at {p.seed}.')", "answer") == "Yes, at 1."
    assert notebook.run("report.conclude('a', 'Planted.', planted=True)") == "Demonstration: Planted."
    summary = notebook.run("report.finish()")
    assert summary.startswith("Yes, at 1. No cell that has run uses dtypes") and "To share" in summary
    assert "Planted" not in summary
    assert notebook.run(DEFAULTS.replace("1", "2"), "parameters").count("Out of date: dtypes and seed") == 3
    assert notebook.run("report.finish()").startswith("UsageError: dtypes and seed changed")


@pytest.mark.long
def test_a_new_report_withdraws_the_old_ones_conclusions(notebook):
    notebook.run("report = nl.Report()", "report")
    notebook.run("report.answer('Yes.')", "answer")
    assert notebook.run("report = nl.Report()", "report").startswith("Out of date")


@pytest.mark.parametrize("cell", ["kernel", None])
def test_a_renamed_function_is_not_judged_under_its_old_name(notebook, cell):
    notebook.run("def old(): pass", cell)
    assert notebook.run("nl.defined('old').__name__") == "'old'"
    notebook.run("def new(): pass", cell)
    assert "no cell now defines old. The latest definitions are new" in notebook.run("nl.defined('old')")
    assert notebook.run("nl.defined('new').__name__") == "'new'"


CHECKED = """report = nl.Report()
report.add(nl.Results([], [], {}) if op else None)
report.answer("No fault.")"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("source", "cell", "changed"),
    [
        ("def helper(x): return x + GAIN + 1", "helper", "helper"),
        ("GAIN = 3", "gain", "GAIN"),
        ("GAIN = 3", "new", "GAIN"),
        ("table.add_(1);", "new", "table"),
        ("layer.eps = 1.0", "new", "layer"),
        ("layer.half();", "new", "layer"),
        ("def helper(x):  # the same\n    return x + GAIN", "helper", None),
        ("x = op(torch.ones(2))", "new", None),
        ("def other():\n    table = 1", "new", None),
    ],
)
def test_a_verdict_is_marked_once_what_it_rests_on_changes(notebook, source, cell, changed):
    notebook.run("import torch\ntable, layer = torch.ones(2), torch.nn.LayerNorm(2)", "new")
    notebook.run("GAIN, x = 2, 0", "gain")
    notebook.run("def helper(x): return x + GAIN", "helper")
    notebook.run("def op(x): return layer(helper(x)) * table", "op")
    assert notebook.run(CHECKED, "check").startswith("No fault.")
    notice = f"Out of date, since {changed} changed after the check: " * bool(changed)
    assert notebook.run(source, cell if cell != "new" else "later") == (notice and f"{notice}No fault.")
    assert notebook.run("report.finish()").startswith(f"{notice}No fault.")
    notebook.run(CHECKED, "check")
    assert notebook.run("report.finish()").startswith("No fault.")


@pytest.mark.long
def test_a_verdict_is_marked_once_its_file_is_edited(notebook, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("from torch.nn import LayerNorm")
    judged = f"nl.judge(nl.cases('{file}:LayerNorm', 'eager', 'fp32', '2x8'))"
    notebook.run(f"report = nl.Report()\nreport.add({judged})\nreport.answer('No fault.')", "check")
    notebook.run("report.finish()", "summary")
    output = new_output("display_data", data={}, metadata={"normlab": notebook.summary})
    saved = new_notebook(cells=[new_code_cell("report.finish()", outputs=[output])])
    assert "This run failed" not in PageExporter().from_notebook_node(saved)[0] and str(tmp_path) not in str(
        saved
    )
    file.write_text("from torch.nn import RMSNorm as LayerNorm")
    assert "mine.py changed after the check" in PageExporter().from_notebook_node(saved)[0]
    assert "since mine.py changed" in notebook.run("pass")


def test_an_interrupt_waits_for_an_import_to_end(notebook, tmp_path):
    module = f"import time\nopen({str(tmp_path / 'up')!r}, 'w')\ntime.sleep(0.5)\nWHOLE = True"
    (tmp_path / "slow_import.py").write_text(module)
    notebook.send(f"import sys\nsys.path.append({str(tmp_path)!r})\nimport slow_import", "other")
    wait_until((tmp_path / "up").exists)
    notebook.manager.interrupt_kernel()
    assert notebook.outputs() == INTERRUPTED
    assert notebook.run("sys.modules['slow_import'].WHOLE") == "True"


def test_an_interrupt_prints_one_line(notebook, tmp_path):
    notebook.send(f"import time\nopen({str(tmp_path / 'up')!r}, 'w')\ntime.sleep(100)", "other")
    wait_until((tmp_path / "up").exists)
    notebook.manager.interrupt_kernel()
    assert notebook.outputs() == INTERRUPTED
