"""What is judged is the code as it is now: the live object, and everything that it imports."""

import functools
import importlib
import json
import subprocess
import sys
import threading

import pytest
import torch

import normlab
from helpers import ROOT, SMALL, environment
from normlab.core.errors import UsageError
from normlab.core.privacy import scrub
from normlab.core.targets import public_name
from normlab.params import live_source
from normlab.params.live import target_of
from normlab.report.script_parts import users_code

NORM = """import torch
{}
def norm(x, w, b, eps):
    {}
    return GAIN * torch.layer_norm(x, w.shape, w, b, eps)
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def verdict(target):
    (measurement,) = normlab.judge(normlab.cases(target, dtypes="fp32", shape=SMALL))
    return measurement.tensors["y"].verdict


def run_python(folder, source):
    """Loading changes sys.modules and torch's ops, so it is kept out of the tests' own process."""
    (folder / "script.py").write_text(source)
    path = ":".join(str(ROOT / part) for part in ("", "kernels"))
    done = subprocess.run(
        [sys.executable, "script.py"],
        cwd=folder,
        env=environment(PYTHONPATH=path),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def written_out(targets, folder):
    """As a reproducer has them."""
    code = users_code(targets, "")
    for name, content in code.files.items():
        (folder / name).write_bytes(content)
    lines = ["saved_object = lambda name: torch.load(name, weights_only=False)", *code.statements]
    return "\n".join(lines + [f"{role} = {expression}" for role, expression in code.expressions.items()])


@pytest.fixture
def import_from(monkeypatch):
    before = set(sys.modules)

    def imported(folder, name):
        monkeypatch.syspath_prepend(folder)
        return importlib.import_module(name)

    yield imported
    for name in set(sys.modules) - before:
        if name.startswith("mylib"):
            del sys.modules[name]


EMULATION = """import sys, torch
from normlab.emulation import driver
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    driver.enable()
"""
COMPARISON = """
for name, (x, y, dx) in torch.load("expected.pt").items():
    for function in variants(name):
        torch._dynamo.reset()
        result = function(x)
        torch.testing.assert_close(result, y, msg=name)
        assert result.requires_grad == (dx is not None), name
        if dx is not None:
            torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], dx, msg=name)
"""


@pytest.fixture
def every_kind(tmp_path, import_from, device):
    """Their targets. What they give here is saved in expected.pt."""
    functions = import_from(ROOT / "tests" / "targets", "live_objects").FUNCTIONS
    targets, expected = {}, {}
    for kind, function in functions.items():
        name = kind.replace(" ", "_") + "_kind"
        function = function.to(device) if isinstance(function, torch.nn.Module) else function
        targets[name] = target_of(function)
        x = torch.randn(8, device=device, requires_grad=True)
        y = function(x)
        expected[name] = x, y.detach(), torch.autograd.grad(y.sum(), x)[0] if y.requires_grad else None
        assert target_of(function) == targets[name], f"calling changed the {kind}"
    torch.save(expected, tmp_path / "expected.pt")
    return targets


@pytest.mark.long
def test_every_kind_of_object_arrives_and_compiles(tmp_path, every_kind):
    variants = f"""
from normlab.worker.loading import load
def variants(name):
    yield load({every_kind}[name], "", None)
    fresh = load({every_kind}[name], "", None, fresh=True)
    if name == "apply_kind":  # up to 2.11, torch cannot compile a bare `apply`
        owner = fresh.__self__
        fresh = lambda x: owner.apply(x)
    yield fresh if name == "autotuned_kind" else torch.compile(fresh, backend="aot_eager", fullgraph=True)
"""
    run_python(tmp_path, EMULATION + variants + COMPARISON)


@pytest.mark.long
def test_a_script_makes_every_kind_of_object_from_source(tmp_path, every_kind):
    lines = written_out(every_kind, tmp_path)
    assert scrub(lines) == lines and "normlab" not in lines and "sys.exit" not in lines
    lines = f"sys.path.append({str(ROOT / 'tests' / 'targets')!r})\n{lines}"
    run_python(tmp_path, f"{EMULATION}{lines}\nvariants = lambda name: [globals()[name]]{COMPARISON}")


@pytest.mark.parametrize("is_embedded", [True, False])
def test_an_example_keeps_its_layout_and_aliasing(tmp_path, monkeypatch, device, is_embedded):
    base = torch.arange(24.0, device=device).view(4, 6)
    derived = 2 * torch.ones(3, dtype=torch.bfloat16, device=device, requires_grad=True)
    example = (
        base[1:, ::2],
        {"alias": base.t(), "bits": [base.view(torch.int32), derived]},
        torch.empty(0),
        1e-5,
    )
    if not is_embedded:
        monkeypatch.setattr(live_source, "MOST_SAVED_BYTES", 10)
    target = target_of(example, "example")
    assert public_name(target) == "example"
    if not is_embedded:
        assert "too large to carry" in written_out({"example": target}, tmp_path)
        return
    checks = f"""
from normlab.worker.loading import load
for fresh in (None, False, True):
    view, named, empty, eps = example if fresh is None else load({target!r}, "", None, fresh)
    assert (view.stride(), view.storage_offset(), view[0, 1], view.device.type) == ((6, 2), 6, 8, {device!r})
    view.zero_()
    bits, derived = named["bits"]
    assert named["alias"][2, 1] == 0 == bits[1, 2] and bits.dtype == torch.int32
    assert derived.requires_grad and derived.tolist() == [2, 2, 2] and (empty.numel(), eps) == (0, 1e-5)
"""
    run_python(tmp_path, "import sys, torch\n" + written_out({"example": target}, tmp_path) + checks)
    base[0, 0] = 1
    assert target_of(example, "example") != target


def test_an_installed_function_travels_by_name():
    assert target_of(torch.nn.functional.layer_norm) == "torch.nn.functional:layer_norm"


def test_what_cannot_travel_is_named():
    numbers = (number for number in range(3))

    def norm(x):
        return x * next(numbers)

    with pytest.raises(UsageError, match="^test_live_code:norm cannot be checked: .*generator.*$"):
        target_of(norm)


def test_a_local_function_is_judged_with_its_present_closure():
    settings, lock = {"gain": 1}, threading.Lock()

    def norm(x, w, b, eps, extra=0):
        assert x.ndim > 1
        with lock:
            return settings["gain"] * torch.layer_norm(x, w.shape, w, b, eps) + extra

    assert [verdict(norm), verdict(functools.partial(norm, extra=1))] == ["ok", "wrong"]
    settings["gain"] = 2
    assert verdict(norm) == "wrong"


@pytest.mark.parametrize(
    ("above", "inside"),
    [
        ("from .core import gain", "GAIN = gain()"),
        ("import mylib.core", "GAIN = mylib.core.gain()"),
        ("", "from .core import gain; GAIN = gain()"),
        ("", "import mylib.core; GAIN = getattr(mylib.core, 'ga' + 'in')()"),
    ],
)
def test_a_change_to_an_imported_module_is_judged(tmp_path, import_from, above, inside):
    core = "CONFIG = {'gain': 1}\ndef helper():\n    return CONFIG['gain']\ndef gain():\n    return helper()"
    write(
        tmp_path,
        {
            "mylib/__init__.py": "from . import core",
            "mylib/core.py": core,
            "mylib/ops.py": NORM.format(above, inside),
        },
    )
    norm, core = import_from(tmp_path, "mylib.ops").norm, sys.modules["mylib.core"]
    assert public_name(target_of(norm)) == "mylib.ops:norm" and verdict(norm) == "ok"
    core.CONFIG["gain"] = 2
    assert verdict(norm) == "wrong"
    core.helper = lambda: 1
    (compiled,) = normlab.judge(normlab.cases(norm, "dynamo", "fp32", SMALL, backward=False))
    assert compiled.tensors["y"].verdict == "ok"


FROM_CORE = "from core import GAIN"
LAYOUTS = {
    "package": ({"lib/__init__.py": "", "lib/ops/__init__.py": ""}, "from lib.core import GAIN", "pass"),
    "relative": (
        {"lib/__init__.py": "", "lib/ops/__init__.py": ""},
        "from .. import core",
        "GAIN = core.GAIN",
    ),
    "namespace": ({}, "from ..core import GAIN", "pass"),
    "in a function": ({"lib/ops/__init__.py": ""}, "", FROM_CORE),
    "sys.path": (
        {},
        f"import os, sys\nHERE = os.path.dirname(__file__)\nsys.path.append(HERE + '/..')\n{FROM_CORE}",
        "pass",
    ),
    "computed": ({}, f"import sys\nsys.path.append((lambda: __file__[:-12])())\n{FROM_CORE}", "pass"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_edit_anywhere_in_the_imports_is_noticed(tmp_path, layout):
    files, above, inside = LAYOUTS[layout]
    write(tmp_path, files | {"lib/core.py": "GAIN = 1", "lib/ops/norm.py": NORM.format(above, inside)})
    target = f"{tmp_path}/lib/ops/norm.py:norm"
    assert verdict(target) == "ok"
    (tmp_path / "lib/core.py").write_text("GAIN = 2")
    assert [verdict(f"{target}.__call__"), verdict(target)] == ["wrong", "wrong"]


def test_a_module_that_was_missing_is_found_once_it_is_there(tmp_path):
    write(tmp_path, {"mine.py": NORM.format("from later_gain import GAIN", "pass")})
    assert verdict(f"{tmp_path}/mine.py:norm") == "raised"
    write(tmp_path, {"later_gain.py": "GAIN = 1"})
    assert verdict(f"{tmp_path}/mine.py:norm") == "ok"


def test_a_target_and_its_reference_keep_their_own_helpers_and_share_a_common_one(tmp_path):
    once = "import torch\nlibrary = torch.library.Library('shared_by_two', 'DEF')"
    code = f"import sys\nsys.path.append({str(tmp_path)!r})\nimport once\n"
    code += "from helper import GAIN\nop = lambda x: GAIN * x"
    write(
        tmp_path,
        {
            "once.py": once,
            "new/helper.py": "GAIN = 3",
            "old/helper.py": "GAIN = 2",
            "new/k.py": code,
            "old/k.py": code,
        },
    )
    options = {"example": (torch.randn(4),), "modes": "eager", "vary": "none"}
    assert normlab.check(f"{tmp_path}/new/k.py:op", reference=f"{tmp_path}/old/k.py:op", **options).faults


def test_a_file_keeps_its_own_liger_and_one_instance(tmp_path):
    for home in ("release", "own"):
        module = f"class LigerLayerNorm:\n    home = {home!r}"
        package = {
            "__init__.py": "",
            "transformers/__init__.py": "NAME = 1",
            "transformers/layer_norm.py": module,
        }
        write(tmp_path / home / "liger_kernel", package)
    mine = (
        "from liger_kernel.transformers import NAME\nstate = []\ndef same():\n    return state\ndef home():\n"
    )
    mine += (
        "    from liger_kernel.transformers.layer_norm import LigerLayerNorm\n    return LigerLayerNorm.home"
    )
    write(tmp_path, {"files/mine.py": mine, "files/plain.py": "x = 1"})
    script = f"""import sys
sys.path.append({str(tmp_path / "own")!r})
from normlab.worker.loading import load
def named(name):
    return load({str(tmp_path)!r} + "/files/" + name, "layer_norm", None)
for _ in range(2):
    named("plain.py:x")
    release = load("liger==0.6.2", "layer_norm", {str(tmp_path / "release")!r})
    assert release.home == "release" and sys.modules[release.__module__].LigerLayerNorm is release
    assert named("mine.py:home")() == "own" and named("mine.py:same")() is named("mine.py:state")
    assert load("liger", "layer_norm", None).home == "own"
"""
    run_python(tmp_path, script)


KERNEL_CELL = """import torch, triton
import triton.language as tl
@triton.jit
def scale(X, Y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + at, tl.load(X + at, at < n) * {}, at < n)
"""
NORM_CELL = """CONFIG = {"gain": 1}
class Gain(torch.nn.Module):
    def forward(self, x):
        return x * CONFIG["gain"]
gain = Gain()
@torch.library.custom_op("cells::shift", mutates_args=())
def shift(x: torch.Tensor) -> torch.Tensor:
    return x + 0
shift.register_fake(lambda x: torch.empty_like(x))
def finish(y):
    return y
def my_norm(x, w, b, eps):
    plain = torch.layer_norm(x, w.shape, w, b, eps)
    y = torch.empty_like(plain)
    scale[(triton.cdiv(y.numel(), 1024),)](plain, y, y.numel(), 1024)
    return finish(gain(torch.ops.cells.shift(y)))
"""
IN_A_SHELL = """
import json, normlab
from IPython.core.interactiveshell import InteractiveShell
from normlab.report.script_parts import users_code
from normlab.params.live import target_of
shell, steps = InteractiveShell.instance(), []
for cells, mode in json.load(open("cells.json")):
    for cell in cells:
        shell.run_cell(cell, store_history=True).raise_error()
    target = target_of(shell.user_ns["my_norm"])
    (result,) = normlab.judge(normlab.cases(target, mode, "fp32", "4,96", backward=False))
    y, locations = result.tensors["y"], [each.location for each in result.evidence.analysis_failures]
    script = "\\n".join(users_code({"target": target}, "").statements)
    steps.append([target, result.case.name, y.verdict, y.detail, locations, script])
json.dump(steps, open("steps.json", "w"))
"""


def test_cells_are_judged_as_they_are_now(tmp_path):
    everything = [KERNEL_CELL.format(1), NORM_CELL]
    new_op = NORM_CELL[NORM_CELL.index("@torch.library") : NORM_CELL.index("def finish")].replace(
        "+ 0", "+ 1"
    )
    steps = {
        "first": (everything, "eager"),
        "run all": (everything, "aot_eager"),
        "setting": (['CONFIG["gain"] = 2'], "eager"),
        "run": ([*everything, "%run other.py"], "eager"),
        "op": ([*everything, new_op], "eager"),
        "first again": (everything, "eager"),
        "time": (["%%time\ndef finish(y):\n    return 3 * y"], "eager"),
        "raises": (["%%time\nx = 1\ndef finish(y):\n    raise KeyError(y.ndim)"], "eager"),
        "dropped": ([KERNEL_CELL.format("(n.to(tl.float32) / n)"), NORM_CELL], "replay"),
    }
    write(tmp_path, {"other.py": KERNEL_CELL.format(2), "cells.json": json.dumps([*steps.values()])})
    run_python(tmp_path, IN_A_SHELL)
    columns = zip(*json.loads((tmp_path / "steps.json").read_text()), strict=True)
    targets, names, verdicts, details, locations, scripts = (
        dict(zip(steps, each, strict=True)) for each in columns
    )
    assert targets["first"] == targets["run all"] == targets["first again"]
    assert set(names.values()) == {"notebook_cell.py:my_norm"}
    assert [*verdicts.values()][:-1] == ["ok", "ok", "wrong", "wrong", "wrong", "ok", "wrong", "raised"]
    assert "notebook_cell.py:4" in details["raises"] and locations["dropped"] == ["notebook_cell.py:6"]
    assert "return 3 * y" in scripts["time"] and "CONFIG = {'gain': 2}" in scripts["setting"]


def test_an_edit_to_an_imported_file_is_noticed(tmp_path):
    source = (
        "import torch\nfrom gain import GAIN\ndef norm(x, w, b, eps):\n    return GAIN * "
        "torch.layer_norm(x, w.shape, w, b, eps)"
    )
    (tmp_path / "mine.py").write_text(source)
    cases, results = normlab.cases(f"{tmp_path}/mine.py:norm", dtypes="fp32", shape=SMALL), []
    for gain in (2, 2, 1):
        (tmp_path / "gain.py").write_text(f"GAIN = {gain}")
        results.append(normlab.judge(cases).one())
    assert results[0] is results[1] and [each.tensors["y"].verdict for each in results] == [
        "wrong",
        "wrong",
        "ok",
    ]


@pytest.mark.parametrize("name", ["norm", "Norm"])
def test_compiling_tells_apart_two_modules_of_one_name(tmp_path, name):
    # As with two releases of Liger. Each module has a global that the other lacks.
    helper = """
import torch
{0} = 1
def norm(x, w, b, eps):
    return {0} * torch.layer_norm(x, w.shape, w, b, eps)
class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, b, eps):
        return norm(x, w, b, eps)
"""
    caller = "import twin\nfrom twin import Norm\ndef norm(x, w, b, eps):\n    return twin.norm(x, w, b, eps)"
    for release in ("OLD", "NEW"):
        (tmp_path / release).mkdir()
        (tmp_path / release / "twin.py").write_text(helper.format(release))
        (tmp_path / release / "mine.py").write_text(caller)
    targets = [f"{tmp_path}/{release}/mine.py:{name}" for release in ("OLD", "NEW")]
    for result in normlab.judge(normlab.cases(targets, "dynamo", "fp32", SMALL, backward=False)):
        assert result.having("ok") == ("y",), result.tensors["y"].detail
