"""What a results folder holds when notebooks succeed, fail and are interrupted."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing

import pytest

import normlab
from helpers import ROOT, cli, is_running, pid_written_to, start, wait_until, write_notebook
from normlab.report.progress import progress
from normlab.session.releases import published
from normlab.workbook import data, scheduling
from normlab.workbook.batch import Run, overridden, read_batch
from normlab.workbook.overview import verdict_table
from normlab.workbook.staleness import run_fingerprint

# What report.finish() leaves, without the seconds that a worker takes to start.
FINISH = """
import json, os
with open(os.environ["NORMLAB_DATA_FILE"], "w") as file:
    json.dump({"format": 1, "measurements": [], "findings": [], "conclusions": [f"size is {size}"]}, file)
"""
COMMITTED = sorted(manifest.parent for manifest in ROOT.glob("results/*/normlab.json"))
STACK = dict.fromkeys(("device", "torch", "triton", "python"), "the same")


def statuses(out):
    return {run["name"]: run["status"] for run in json.loads((out / "normlab.json").read_text())["runs"]}


def batch_of(tmp_path, text):
    (tmp_path / "batch.yaml").write_text(text)
    return [tmp_path / "batch.yaml", "--out", tmp_path / "results" / "here"]


@pytest.mark.long
def test_each_failure_is_marked_and_the_others_still_run(tmp_path):
    endings = {
        "raises": ("raise ValueError('<b>no</b>')", "ValueError: &lt;b&gt;no"),
        "dies": ("import os; os._exit(1)", "its kernel died"),
        "hangs": ("import time; time.sleep(600)", "did not finish within 8 s"),
        "quits": ("import sys; sys.exit(0)", "without calling report.finish"),
    }
    for name, (source, _) in endings.items():
        write_notebook(tmp_path / f"{name}.ipynb", source, FINISH)
    write_notebook(tmp_path / "fine.ipynb", FINISH)
    arguments = batch_of(tmp_path, "notebooks: [raises, dies, {notebook: hangs, timeout: 8}, quits, fine]")
    out = arguments[-1]
    assert cli("render", *arguments) == 2
    assert statuses(out) == dict.fromkeys(endings, "failed") | {"fine": "ok"}
    for name, (_, words) in endings.items():
        page = (out / f"{name}.html").read_text()
        assert "This run failed" in page and words in page and words in (out / "index.html").read_text()
        assert "This run failed" in (out / f"{name}.ipynb").read_text()
    assert "4 failed" in (out.parent / "README.md").read_text()
    assert not [file for file in out.iterdir() if str(tmp_path) in file.read_text()]


@pytest.mark.long
def test_resume_failure_and_interruption_lose_nothing(tmp_path, capsys):
    trouble, pid = tmp_path / "trouble.py", tmp_path / "pid"
    trouble.write_text("")
    write_notebook(tmp_path / "a.ipynb", f"exec(open({str(trouble)!r}).read())", FINISH)
    arguments = batch_of(tmp_path, "notebooks: [{notebook: a, sweep: {size: [1, 2]}}]")
    out = arguments[-1]
    assert cli("render", *arguments) == 0
    assert "size is 2" in (out / "a-2.html").read_text()

    (out / "a-2.html").unlink()
    first = (out / "a-1.html").stat().st_mtime_ns
    assert cli("render", *arguments, "--resume") == 0
    assert (out / "a-1.html").stat().st_mtime_ns == first and (out / "a-2.html").exists()

    trouble.write_text(f"import os, time; open({str(pid)!r}, 'w').write(str(os.getpid())); time.sleep(600)")
    with start("render", *arguments) as render:
        kernel = pid_written_to(pid)
        render.send_signal(signal.SIGINT)
        assert render.wait(30) == 2
    wait_until(lambda: not is_running(kernel), 10)
    assert (out / "a-1.html").stat().st_mtime_ns == first
    assert (out / "index.html").read_text().count("Not run:") == 2

    trouble.write_text("1 / 0")
    assert cli("render", *arguments, "--resume", "--only", "a-1", "-p", "size", "3") == 2
    assert "size is 1" in (out / "previous" / "a-1.html").read_text()
    assert "size is 1" not in (out / "a-1.html").read_text() and not (out / "a-1.json").exists()


MEETING = """
import pathlib, os, time
here = pathlib.Path({folder!r})
(here / f"{{size}}.pid").write_text(str(os.getpid()))
"""


def test_marked_notebooks_run_together_and_the_others_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduling, "room", lambda environment: 4)
    arrive = MEETING.format(folder=str(tmp_path))
    meet = "while not all((here / f'{n}.pid').exists() for n in (1, 2)): time.sleep(0.1)"
    alone = "assert not any(os.path.exists(f\"/proc/{(here / f'{n}.pid').read_text()}\") for n in (1, 2))"
    write_notebook(tmp_path / "a.ipynb", arrive, meet, FINISH)
    write_notebook(tmp_path / "b.ipynb", arrive, alone, FINISH, parameters="size = 3")
    batch = "timeout: 60\nnotebooks: [b, {notebook: a, together: true, sweep: {size: [1, 2]}}]"
    arguments = batch_of(tmp_path, batch)
    assert cli("render", *arguments) == 0
    assert all(f"size is {size}" in (arguments[-1] / f"a-{size}.html").read_text() for size in (1, 2))
    runs = overridden(read_batch(arguments[0]), {"size": "2"})
    assert [run.together for run in runs] == [False, False, True]


def test_an_error_stops_every_notebook_that_is_running(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduling, "room", lambda environment: 3)
    work = MEETING.format(folder=str(tmp_path)), "time.sleep(600 * (size > 1))"
    notebook = write_notebook(tmp_path / "a.ipynb", *work, FINISH)
    runs = [Run(f"a-{size}", notebook, {"size": size}, together=size < 4) for size in (1, 2, 3, 4)]
    with closing(scheduling.executed(runs, tmp_path, progress(None, ""), STACK)) as endings:
        assert next(endings).run.name == "a-1"
        kernels = [pid_written_to(tmp_path / f"{size}.pid") for size in (2, 3)]
    assert not any(map(is_running, kernels)) and not (tmp_path / "4.pid").exists()


@pytest.mark.parametrize(
    ("device", "cores", "gigabytes", "expected"),
    [
        ("H100", 2, 80, 1),
        ("H100", 64, 8, 1),
        ("H100", 7, 80, 2),
        ("H100", 64, 45, 3),
        ("cpu", 2, 24, 2),
        ("cpu", 2, 7, 1),
        ("cpu", 64, 16, 4),
    ],
)
def test_notebooks_run_together_only_where_there_is_room(device, cores, gigabytes, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    monkeypatch.setattr(os, "sysconf", lambda name: 2**20)
    environment = {"device": device, "memory_bytes": gigabytes * 10**9}
    assert scheduling.room(environment) == 1  # conftest asks for one worker
    monkeypatch.delenv("NORMLAB_WORKERS")
    assert scheduling.room(environment) == expected


@pytest.mark.parametrize(("device", "shared"), [("cpu", "2"), ("H100", "5")])
def test_on_a_cpu_notebooks_that_run_together_divide_the_workers(device, shared, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduling, "room", lambda environment: 5)
    monkeypatch.setenv("NORMLAB_WORKERS", "5")
    notebook = write_notebook(tmp_path / "a.ipynb", "import os; size = os.environ['NORMLAB_WORKERS']", FINISH)
    runs = [Run(name, notebook, {}, together=name != "alone") for name in ("one", "two", "alone")]
    list(scheduling.executed(runs, tmp_path, progress(None, ""), {"device": device}))
    said = [json.loads((tmp_path / f"{run.name}.json").read_text())["conclusions"] for run in runs]
    assert said == [[f"size is {workers}"] for workers in (shared, shared, "5")]


def test_a_new_release_puts_out_of_date_only_the_runs_that_would_take_it(tmp_path, monkeypatch):
    wheels, index = tmp_path / "wheels", tmp_path / "index"
    for version in ("0.6.2", "0.6.3"):
        download = ["download", "--quiet", "--no-deps", "-d", wheels, f"liger-kernel=={version}"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    for name, value in {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": index, "NORMLAB_CACHE": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    settings = ['liger_versions = "all"', 'liger_versions = "newest"', 'liger_versions = "0.6.2"']
    runs = [
        Run("run", write_notebook(tmp_path / f"{number}.ipynb", parameters=setting), {})
        for number, setting in enumerate(settings)
    ]
    index.mkdir()
    published.cache_clear()
    fingerprints = []
    for wheel in sorted(wheels.iterdir()):
        wheel.rename(index / wheel.name)
        fingerprints.append([run_fingerprint(run, STACK) for run in runs])
        published.cache_clear()
    assert [old != new for old, new in zip(*fingerprints, strict=True)] == [True, True, False]


@pytest.mark.long
def test_the_terminal_shows_a_notebooks_progress_and_first_lines(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    chatter = "print('\\x1b[2Jwill download'); print('more\\n' * 1000)"
    imports = "import time; from normlab.report.progress import progress"
    work = "for _ in progress(range(3), 'cells'): time.sleep(1)"
    notebook = write_notebook(tmp_path / "a.ipynb", chatter, imports, work, FINISH)
    assert cli("render", notebook, "--out", tmp_path / "out") == 0
    shown = capsys.readouterr().err
    assert "will download" in shown and "\x1b[2J" not in shown and 0 < shown.count("a: more") < 10
    assert "a, cells 2/3" in shown


def test_the_overview_keeps_hard_inputs_apart():
    keys = ("mode", "input", "dtype", "tensor", "verdict")
    seen = [
        ("eager", "mean 100", "fp16", "dw", "wrong"),
        ("eager", "mean 100", "fp16", "y", "ok"),
        ("eager", "scale 3000", "fp16", "dw", "ok"),
        ("eager", "normal", "fp16", "y", "ok"),
        ("compiled", "normal", "bf16", "y", "skipped"),
    ]
    header, rows = verdict_table(
        [dict(zip(keys, row, strict=True), target="t", op="layer_norm") for row in seen]
    )
    assert header == ["target", "mode", "input", "bf16", "fp16"]
    assert rows == [
        ["t", "eager", "normal", "", "y ok"],
        ["t", "compiled", "normal", "y skipped", ""],
        ["t", "eager", "hard or real", "", "y ok; dw wrong"],
    ]


def test_a_folder_that_render_did_not_make_is_left_alone(tmp_path, capsys):
    (tmp_path / "index.html").write_text("mine")
    assert cli("render", "--out", tmp_path) == 2
    assert "not made by normlab render" in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("dtyps", "bf16", "did you mean dtypes"),
        ("shape", "0", "impossible"),
        ("op", "group_norm", "unknown op 'group_norm'"),
        ("liger_version", "9.9.9", "choose from"),
    ],
)
def test_a_bad_parameter_is_refused_before_any_work(tmp_path, capsys, name, value, words):
    assert cli("render", "--out", tmp_path / "out", "-p", name, value) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "out").exists()


def saved(path, verdict="ok", ratio=1.0, microseconds=100.0, findings=(), target="triton", **top):
    row = {
        "target": target,
        "mode": "eager",
        "dtype": "bf16",
        "shape": [4, 8],
        "input": "normal",
        "tensor": "y",
    }
    content = {
        "format": 1,
        "environment": {"device": "H100", "torch": "2.11.0"},
        "measurements": [row | {"verdict": verdict, "error_ratio": ratio}],
        "findings": [{"target": target, "kind": kind, "severity": severity} for kind, severity in findings],
        "speed": [{"implementation": "triton", "width": 8, "pass": "forward", "microseconds": microseconds}],
    }
    path.write_text(json.dumps(content | top))
    return path


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        ({"ratio": 1.4, "microseconds": 103.0}, 0, "Nothing changed"),
        ({"verdict": "unwritten"}, 1, "ok -> unwritten"),
        ({"ratio": 2.5}, 1, "error ratio 1 -> 2.5"),
        ({"microseconds": 120.0}, 1, "100 -> 120"),
        ({"microseconds": 50.0}, 0, "100 -> 50"),
        ({"findings": [("kernel-dropped", "fault")]}, 1, "new: kernel-dropped"),
        ({"findings": [("rounding", "note")]}, 0, "new: rounding"),
        (
            {"microseconds": 300.0, "environment": {"device": "T4", "torch": "2.11.0"}},
            0,
            "device: H100 -> T4",
        ),
        ({"format": 2}, 2, "has format 2, and this normlab reads up to 1"),
        ({"measurements": 3}, 2, "not a normlab data file"),
    ],
)
def test_diff_says_what_changed(tmp_path, capsys, change, code, words):
    assert cli("diff", saved(tmp_path / "old.json"), saved(tmp_path / "new.json", **change)) == code
    assert words in "".join(capsys.readouterr())


def test_diff_fails_on_a_fault_in_a_run_that_only_the_new_results_have(tmp_path, capsys):
    source = ROOT / "tests" / "released" / "2e13ef5" / "results"
    old, new = (shutil.copytree(source, tmp_path / name) for name in ("old", "new"))
    manifest = json.loads((new / data.MANIFEST).read_text())
    manifest["runs"].append(manifest["runs"][0] | {"name": "added"})
    (new / data.MANIFEST).write_text(json.dumps(manifest))
    for verdict, code in (("ok", 0), ("wrong", 1)):
        saved(new / "added.json", verdict)
        assert cli("diff", old, new) == code
    assert "added: triton" in capsys.readouterr().out


@pytest.mark.long
def test_a_path_may_have_braces(tmp_path):
    (folder := tmp_path / "{mine}").mkdir()
    notebook = write_notebook(folder / "{a}.ipynb", "import normlab as nl\nnl.Report().finish()")
    assert cli("render", notebook, "--out", folder / "{out}") == 0


@pytest.mark.parametrize(
    ("times", "code"), [((399, 253, 1089), 0), ((399, 145, 682), 1), ((200, 70, 340), 0)]
)
def test_diff_tells_a_slower_call_from_a_busier_host(tmp_path, times, code):
    def calls(*microseconds):
        named = zip(("triton", "torch", "liger"), microseconds, strict=True)
        return [{"implementation": name, "pass": "training", "microseconds": each} for name, each in named]

    old = saved(tmp_path / "old.json", calls=calls(200, 145, 682))
    assert cli("diff", old, saved(tmp_path / "new.json", calls=calls(*times))) == code


def test_diff_follows_an_upgrade_of_liger(tmp_path, capsys):
    old = saved(
        tmp_path / "old.json", "unwritten", findings=[("kernel-dropped", "fault")], target="liger==0.6.2"
    )
    assert cli("diff", old, saved(tmp_path / "new.json", target="liger==0.6.3")) == 0
    printed = capsys.readouterr().out
    assert "unwritten -> ok" in printed and "gone: kernel-dropped" in printed


@pytest.mark.parametrize("folder", COMMITTED, ids=[folder.name for folder in COMMITTED])
def test_a_committed_results_folder_is_whole_and_loads(folder):
    assert set(statuses(folder).values()) == {"ok"} and cli("diff", folder, folder) == 0
    if (folder / "01_reproduce.json").exists():
        frame = normlab.load(folder / "01_reproduce.json")
        liger = frame.query("target == 'liger==0.6.2' and tensor == 'y'").groupby("mode").verdict.agg(set)
        installed = "unwritten" if frame.attrs["environment"]["fallback"] == "old" else "ok"
        assert dict(liger) == {"eager": {"ok"}, "replay": {"unwritten"}, "compiled": {installed}}


@pytest.mark.long
def test_resume_renders_again_once_a_file_that_the_target_imports_is_edited(tmp_path):
    helper = tmp_path / "helper.py"
    helper.write_text("from torch.nn import LayerNorm\n")
    (tmp_path / "k.py").write_text("from helper import LayerNorm\n")
    code = "import normlab\nnormlab.check('k.py:LayerNorm', dtypes='fp32', modes='eager', vary='none')"
    notebook, page = (
        write_notebook(tmp_path / "a.ipynb", code + "\nsize = 1", FINISH),
        tmp_path / "out" / "a.ipynb",
    )

    def rendered():
        assert cli("render", notebook, "--out", page.parent, "--resume") == 0
        return page.stat().st_mtime_ns  # two renders within a minute can have the same bytes

    first = rendered()
    assert rendered() == first
    helper.write_text("from torch.nn import LayerNorm  # edited\n")
    assert rendered() != first
