"""Builds an environment for a torch release with uv, and keeps it for next time."""

import platform
import shutil
import sys
import tomllib
from pathlib import Path

from filelock import FileLock
from packaging.version import Version

from normlab.core.cache import cache_folder
from normlab.core.errors import UsageError
from normlab.session.index import uv
from normlab.session.releases import published

# Most builds of torch name their own Triton. Liger imports packaging, and Inductor imports setuptools.
COMPANIONS = ("triton", "numpy", "packaging", "setuptools", "safetensors")


def _known_releases() -> list[str]:
    """Those in the cache serve when no index can be reached."""
    try:
        return list(published("torch"))
    except UsageError:
        folders = cache_folder("environments").glob("torch-*/complete")
        if built := {complete.parent.name.split("-")[1] for complete in folders}:
            return sorted(built, key=Version)
        raise


def exact_release(version: str) -> str:
    """2.9 means the latest 2.9.x."""
    if version.count(".") >= 2:
        return version
    matching = [each for each in _known_releases() if version == "newest" or each.startswith(f"{version}.")]
    return matching[-1] if matching else version


def _folder(version: str) -> Path:
    return (
        cache_folder("environments") / f"torch-{version}-py{sys.version_info.major}.{sys.version_info.minor}"
    )


def is_built(version: str) -> bool:
    return (_folder(version) / "complete").exists() and (_folder(version) / "bin" / "python").exists()


def _wheel_sizes(version: str) -> dict[str, int]:
    requirements = "\n".join([f"torch=={version}", *COMPANIONS])
    lock = uv("pip", "compile", "-", "--format", "pylock.toml", "--python", sys.executable, text=requirements)
    sizes = {}
    for package in tomllib.loads(lock)["packages"]:
        wheels = package.get("wheels", [])
        fitting = [wheel for wheel in wheels if platform.machine() in str(wheel.get("url"))] or wheels
        sizes[f"{package['name']} {package['version']}"] = max((w.get("size", 0) for w in fitting), default=0)
    return sizes


def download_notice(versions: list[str]) -> str:
    missing = [version for version in versions if not is_built(version)]
    if not missing:
        return "Every environment is in the cache, so nothing will be downloaded."
    sizes: dict[str, int] = {}
    for version in missing:
        try:
            sizes |= _wheel_sizes(version)
        except UsageError:
            continue  # building it will fail too, and its cells will say why
    total = sum(sizes.values()) / 1e9
    amount = f"up to {total:.1f} GB" if total else f"roughly {3 * len(missing)} GB (the index gives no sizes)"
    return f"Building environments for torch {', '.join(missing)} will download {amount}."


def discard(version: str) -> None:
    """The next use builds it again."""
    (_folder(version) / "complete").unlink(missing_ok=True)


def python_with_torch(version: str) -> str:
    folder = _folder(version)
    python = str(folder / "bin" / "python")
    with FileLock(f"{folder}.lock"):
        if not is_built(version):
            shutil.rmtree(folder, ignore_errors=True)  # left by a build that was stopped
            uv("venv", "--no-project", "--python", sys.executable, str(folder))
            uv("pip", "install", "--python", python, f"torch=={version}", *COMPANIONS)
            (folder / "complete").touch()
    return python
