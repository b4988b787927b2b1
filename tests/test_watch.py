"""`normlab watch`, on scripts that are written here."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from helpers import ROOT, cli, environment, start
from normlab.session.environments import python_with_torch
from normlab.session.releases import provide_liger
from normlab.studies.watching import watch

KERNELS = ROOT / "tests" / "targets" / "dropping.py"
PRELUDE = f"""
import os, sys
sys.path.append({str(KERNELS.parent)!r})
import triton
import torch
import dropping

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"

def copies_when_compiled(copy, **options):
    x = torch.ones(8, 16, device=DEVICE)
    y = torch.zeros_like(x)
    torch.compile(copy, **options)(x, y)
    return torch.equal(x, y)
"""


@pytest.fixture
def script(tmp_path):
    def write(body, prelude=PRELUDE):
        (tmp_path / "train.py").write_text(prelude + textwrap.dedent(body))
        return tmp_path / "train.py"

    return write


def line_of(text):
    return next(n for n, line in enumerate(KERNELS.read_text().splitlines(), 1) if text in line)


METHOD = line_of("one.to(tl.float32)")
HELPER = line_of("value.to(scalar.dtype)")
DEFAULT = line_of("def default_kernel")


def places(findings):
    return {(finding.kind, int(finding.location.rpartition("dropping.py:")[2])) for finding in findings}


def test_the_script_runs_as_python_would_run_it(script, tmp_path, monkeypatch, capfd):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("OWNER = 'the user'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    body = """
    import json, sys, sitecustomize
    print(json.dumps([__name__, sys.argv[1:], sys.path[0], sitecustomize.OWNER, "torch" in sys.modules]))
    print("a warning", file=sys.stderr)
    """
    arguments = ["--", "--json", "theirs.json", "--mode", "-h", "two words"]
    assert cli("watch", "--json", tmp_path / "ours.json", script(body, ""), *arguments) == 0
    out, err = capfd.readouterr()
    assert json.loads(out.splitlines()[0]) == ["__main__", arguments, str(tmp_path), "the user", False]
    assert err == "a warning\n"
    assert "Nothing was compiled" in out
    saved = json.loads((tmp_path / "ours.json").read_text())
    assert saved["findings"] == saved["measurements"] == []
    assert saved["gaps"][0].startswith("Nothing was compiled")


def test_a_swallowed_import_is_no_pass(script):
    results = watch(script("try:\n    import no_such_kernels\nexcept ImportError:\n    pass", ""))
    assert results.headline().startswith("Nothing was compiled")
    assert "Nothing was compiled" in results._repr_html_()
    with pytest.raises(AssertionError, match="Nothing was compiled"):
        results.assert_ok()


@pytest.mark.parametrize(
    ("ending", "code", "words"),
    [
        ("raise ValueError", 2, "exited with status 1"),
        ("sys.exit(3)", 2, "exited with status 3"),
        ("os._exit(4)", 2, "exited with status 4"),
        ("os.kill(os.getpid(), 11)", 2, "died of signal 11"),
        ("sys.exit(0)", 0, "Nothing was compiled"),
    ],
)
def test_how_a_script_ends(script, capfd, ending, code, words):
    assert cli("watch", script(ending, "import os, sys\n")) == code
    assert words in capfd.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name a script"),
        (["absent.py"], "does not exist"),
        ([ROOT], "is not a file"),
        (["--mode", "eager", KERNELS], "choose from compiled, replay"),
        (["--json", "absent/out.json", KERNELS], "cannot be written"),
    ],
)
def test_bad_usage(arguments, words, capfd):
    assert cli("watch", *arguments) == 2
    assert words in capfd.readouterr().err


def test_a_process_that_cannot_be_watched_is_no_pass(script, tmp_path, capfd):
    (tmp_path / "torch.py").write_text("")  # a torch that has no compiler
    assert cli("watch", script("import torch", "")) == 2
    assert "could not be watched" in capfd.readouterr().err


def test_every_loss_is_found_and_outlasts_a_crash(script, tmp_path, capfd):
    body = """
    import logging, threading
    logging.disable(logging.CRITICAL)
    assert not copies_when_compiled(dropping.method)
    torch.compiler.reset()
    assert copies_when_compiled(dropping.plain)
    x = torch.ones(8, 16, device=DEVICE, requires_grad=True)
    y = torch.compile(lambda x: dropping._LostInBackward.apply(x))(x)
    thread = threading.Thread(target=y.backward, args=[torch.ones_like(y)])
    thread.start()
    thread.join()
    os.kill(os.getpid(), 9)
    """
    assert cli("watch", "--mode", "replay", "--json", tmp_path / "out.json", script(body)) == 2
    out = capfd.readouterr().out
    assert "died of signal 9" in out
    assert f"dropping.py:{METHOD}" in out
    found = json.loads((tmp_path / "out.json").read_text())["findings"]
    lines = [int(each["location"].rpartition(":")[2]) for each in found]
    assert lines == [METHOD, DEFAULT]
    assert {(each["kind"], each["stage"], each["case"]["target"]) for each in found} == {
        ("kernel-dropped", "inductor", "train.py")
    }


def test_a_sound_script_passes_and_is_told_what_was_left_out(script):
    body = """
    assert copies_when_compiled(dropping.plain)
    assert copies_when_compiled(dropping.in_a_custom_op)
    """
    results = watch(script(body), mode="replay")
    results.assert_ok()
    assert results.kernels == ("plain_kernel",)
    assert "custom op" in results.headline()
    assert "No values were compared" in repr(results)


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.long)])
def test_input_and_output_are_live_and_a_signal_reaches_the_script(script, tmp_path, number):
    body = """
    import signal, sys, time
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(print("checkpoint after signal", number)))
    print(input().upper(), flush=True)
    time.sleep(100)
    """
    arguments = ["watch", "--json", tmp_path / "out.json", script(body, "")]
    with start(*arguments, stdin=subprocess.PIPE, start_new_session=True) as process:
        print("hello", file=process.stdin, flush=True)
        assert process.stdout.readline() == "HELLO\n"
        process.send_signal(number)
        assert f"checkpoint after signal {int(number)}" in process.stdout.read()
    assert process.returncode == 2
    assert json.loads((tmp_path / "out.json").read_text())["gaps"][0] == "The script was interrupted."


@pytest.mark.long
def test_subprocesses_are_followed(script, monkeypatch):
    monkeypatch.setenv(
        "PYTORCH_NVML_BASED_CUDA_CHECK", "1"
    )  # or the script's own is_available() would bar a fork
    body = """
    import multiprocessing, subprocess
    if __name__ == "__main__" and sys.argv[1:]:
        copies_when_compiled(dropping.default)
    elif __name__ == "__main__":
        for how, copy in [("fork", dropping.method), ("spawn", dropping.attribute_in_a_helper)]:
            process = multiprocessing.get_context(how).Process(target=copies_when_compiled, args=[copy])
            process.start()
            process.join()
        subprocess.run([sys.executable, __file__, "as a rank"], check=True)
    """
    results = watch(script(body), mode="replay")
    assert places(results.faults) == {("kernel-dropped", line) for line in (METHOD, HELPER, DEFAULT)}


@pytest.mark.long
@pytest.mark.parametrize("precompile", [False, True])
def test_warm_caches_hide_nothing_and_replay_does_not_spoil_them(script, tmp_path, precompile):
    body = f"""
    from pathlib import Path
    from torch._dynamo.utils import counters
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = {str(tmp_path / "cache")!r}
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = True
    torch.compiler.config.cache_key_tag = "ours"
    if {precompile} and hasattr(torch._dynamo.config, "caching_precompile"):
        torch._dynamo.config.caching_precompile = True
    saved = Path(__file__).with_name("artifacts")
    if saved.exists():
        torch.compiler.load_cache_artifacts(saved.read_bytes())
    is_right = copies_when_compiled(dropping.method)
    if counters["stats"]["unique_graphs"]:
        saved.write_bytes(torch.compiler.save_cache_artifacts()[0])
    print(is_right, counters["inductor"]["fxgraph_cache_hit"] > 0 or not counters["stats"]["unique_graphs"])
    """
    path = script(body)
    emulate = "import torch; from normlab.emulation import driver as e\n"
    emulate += "torch.cuda.is_available() or e.enable()\n"
    path.with_name("unwatched.py").write_text(emulate + path.read_text())

    def unwatched():
        command = [sys.executable, path.with_name("unwatched.py")]
        paths = environment(PYTHONPATH=ROOT)
        return subprocess.run(
            command, env=paths, stdout=subprocess.PIPE, text=True, check=True
        ).stdout.split()

    is_right, _ = unwatched()
    results = watch(path, mode="replay")
    assert not results.unchecked
    assert places(results.faults) == {("kernel-dropped", METHOD)}
    assert unwatched() == [is_right, "True"]


@pytest.mark.long
def test_a_reset_does_not_let_one_kernel_pass_for_another(script):
    body = """
    for kernel in (dropping.plain_kernel, dropping.method_kernel, dropping.plain_kernel):
        torch.compiler.reset()
        copies_when_compiled(lambda x, y: kernel[(8,)](x, y, 8))
    """
    assert places(watch(script(body), mode="replay").faults) == {("kernel-dropped", METHOD)}


@pytest.mark.long
def test_compiles_that_judge_no_kernel_say_so(script):
    results = watch(script("copies_when_compiled(dropping.method, backend='eager')"), mode="replay")
    assert "compiled 1 graph, but no Triton kernel reached" in results.headline()
    assert not results.findings


@pytest.mark.long
def test_a_backward_that_never_ran_is_a_gap(script):
    body = """
    x = torch.ones(8, 16, device=DEVICE, requires_grad=True)
    torch.compile(lambda x: dropping._LostInBackward.apply(x))(x)
    """
    results = watch(script(body), mode="replay")
    assert places(results.faults) == {("analysis-failed", DEFAULT)}
    assert any("never reached Inductor" in gap for gap in results.gaps)


@pytest.mark.long
def test_steps_after_the_compile_leave_nothing_behind(script):
    body = """
    import gc
    x = torch.ones(1, 16, device=DEVICE)
    step, counts = torch.compile(dropping.plain), []
    for _ in range(5):
        for _ in range(300):
            step(x, torch.empty_like(x))
        gc.collect()
        counts.append(sys.getallocatedblocks())
    growth = [after - before for before, after in zip(counts, counts[1:])]
    assert min(growth) < 300, growth  # a leak shows in every round
    """
    watch(script(body), mode="replay").assert_ok()


@pytest.mark.long
@pytest.mark.parametrize(("release", "code"), [("0.6.2", 1), ("0.6.3", 0)])
def test_liger(script, monkeypatch, capfd, release, code):
    monkeypatch.setenv("PYTHONPATH", provide_liger(f"liger=={release}", False)[1], prepend=os.pathsep)
    body = """
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction
    x, weight, bias = torch.randn(4, 32, device=DEVICE), *torch.ones(2, 32, device=DEVICE)
    torch.compile(lambda: LigerLayerNormFunction.apply(x, weight, bias, 1e-5))()
    """
    assert cli("watch", "--mode", "replay", script(body)) == code
    assert ("liger_kernel/ops/layer_norm.py:66" in capfd.readouterr().out) == bool(code)


@pytest.mark.old_torch
@pytest.mark.parametrize("version", ["2.8.0", "2.10.0"])
def test_an_old_torch_needs_no_replay(script, version):
    body = """
    assert not copies_when_compiled(dropping.method)
    torch.compiler.reset()
    assert copies_when_compiled(dropping.plain)
    """
    results = watch(script(body), python=python_with_torch(version))
    assert not results.unchecked
    assert places(results.faults) == {("kernel-dropped", METHOD)}


@pytest.mark.gpu
def test_watching_does_not_start_the_driver(script):
    body = """
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert not torch.cuda.is_available()
    """
    assert not watch(script(body, "import os, torch\n")).unchecked
