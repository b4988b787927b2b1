"""Lists releases on the package index, and fetches Liger's into the cache."""

import functools
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from packaging.version import Version

from normlab.core.cache import cache_folder
from normlab.core.errors import UsageError

LIGER = "liger-kernel"
PIP_SECONDS = 300


def _pip(*arguments: str) -> subprocess.CompletedProcess[str]:
    options = ["--disable-pip-version-check", "--no-color", "--retries", "1"]
    command = [sys.executable, "-m", "pip", *options, *arguments]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=PIP_SECONDS)
    except subprocess.TimeoutExpired:
        raise UsageError(f"the package index gave no answer within {PIP_SECONDS} s") from None


@functools.cache
def published(package: str) -> tuple[str, ...]:
    """Oldest first. Empty when no index can be reached."""
    listed = re.search(r"Available versions: (.+)", _pip("index", "versions", package).stdout)
    versions = {version.partition("+")[0] for version in listed[1].strip().split(", ")} if listed else set()
    return tuple(sorted(versions, key=Version))


def liger_releases() -> tuple[str, ...]:
    cached = {folder.name.removeprefix("liger-") for folder in cache_folder("liger").glob("liger-*")}
    releases = tuple(sorted(cached.union(published(LIGER)), key=Version))
    if not releases:
        raise UsageError("no release of Liger can be found; offline, point PIP_FIND_LINKS at its wheels")
    return releases


def _fetch(version: str) -> Path:
    folder = cache_folder("liger") / f"liger-{version}"
    if folder.is_dir():
        return folder
    with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
        download = Path(staging) / "download"
        options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--target", str(download)]
        if _pip("install", *options, f"{LIGER}=={version}").returncode:
            raise UsageError(
                f"Liger {version} cannot be installed; choose from {', '.join(liger_releases())}"
            )
        if not folder.is_dir():  # another run may have been quicker
            shutil.move(download, folder)
    return folder


def provide_liger(target: str, use_installed: bool) -> tuple[str, str | None]:
    """The release that a target means, and the folder to import it from unless it is installed."""
    version = target.partition("==")[2]
    if not version and use_installed:
        for installed in importlib.metadata.distributions(name=LIGER):
            return installed.version, None
    version = version or liger_releases()[-1]
    return version, str(_fetch(version))
