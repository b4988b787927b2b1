"""Installs into a new environment outside the checkout, which borrows the gigabytes of dependencies."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from helpers import ROOT, environment, parameter_flags

SHIPPED = ("normlab", "kernels", "notebooks", "pyproject.toml", "requirements.txt", "README.md")


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, env=environment(PYTHONPATH=""))
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_normlab_checks_renders_and_copies_its_notebooks(tmp_path, source):
    project, work = tmp_path / "project", tmp_path / "work"
    project.mkdir(), work.mkdir()
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, project / name)
    if source == "wheel":
        run(
            sys.executable,
            "-m",
            "pip",
            "wheel",
            "--no-deps",
            "--no-build-isolation",
            "-w",
            tmp_path,
            project,
            cwd=work,
        )
        (requirement,) = tmp_path.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        for step in (["init"], ["add", "."], [*author, "commit", "-m", "all"]):
            run("git", *step, cwd=project)
        requirement = f"git+{project.as_uri()}"
    venv.create(tmp_path / "env")
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "env"}))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, normlab = tmp_path / "env/bin/python", tmp_path / "env/bin/normlab"
    run(
        python,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        requirement,
        cwd=work,
    )
    shutil.rmtree(project)

    assert run(python, "-c", "import normlab; print(normlab.__file__)", cwd=work).startswith(str(packages))
    quick = ["--dtypes", "bf16", "--modes", "eager", "--input", "gpt2", "--layer", "ln_f"]
    assert "No fault was found" in run(normlab, "check", "triton", *quick, cwd=work)
    settings = {
        "target": "triton",
        "modes": "eager",
        "dtypes": "bf16",
        "shape": "4,64",
        "input_file": "none",
        "specimens": "none",
    }
    run(
        normlab,
        "render",
        "--only",
        "06",
        *parameter_flags(settings),
        cwd=work,
    )
    (page,) = work.glob("results/*-torch*/index.html")
    assert "No fault was found" in page.read_text()
    run(normlab, "notebooks", "mine", cwd=work)
    assert len(list(work.glob("mine/*.ipynb"))) == 7 and (work / "mine/batch.yaml").exists()
