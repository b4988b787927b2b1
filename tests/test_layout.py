"""The shape of the package."""

import ast
import re
import subprocess
import sys

import pytest

from helpers import ROOT

FOLDERS = [
    "core",
    "params",
    "judging",
    "subjects",
    "hooks",
    "emulation",
    "worker",
    "session",
    "engine",
    "report",
    "studies",
    "workbook",
    "cli",
]
PACKAGE = ROOT / "normlab"


def imported_folders(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            assert not getattr(node, "level", 0), f"{file.name} has a relative import"
            names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
            yield from (name.split(".")[1] for name in names if name.startswith("normlab."))


@pytest.mark.parametrize(
    "folder", [path.name for path in PACKAGE.iterdir() if (path / "__init__.py").exists()]
)
def test_a_folder_imports_only_those_above_it(folder):
    for file in (PACKAGE / folder).rglob("*.py"):
        assert set(imported_folders(file)) <= set(FOLDERS[: FOLDERS.index(folder) + 1]), file.name


def test_the_callers_side_needs_no_torch():
    program = "import sys, normlab.cli.commands; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_only_the_norms_folders_know_its_operands():
    for file in PACKAGE.rglob("*.py"):
        if "norm" not in file.relative_to(PACKAGE).parts:
            assert not re.search(r"""["'](weight|bias|dx|dy|dw|db)["']""", file.read_text()), file.name
