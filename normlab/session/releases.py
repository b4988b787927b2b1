"""Lists releases on the package index, and fetches Liger's into the cache."""

import base64
import csv
import functools
import hashlib
import importlib.metadata
import importlib.util
import re
import shutil
from pathlib import Path

from filelock import FileLock
from packaging.version import Version

from normlab.core.cache import cache_folder
from normlab.core.cleanup import ScratchFolder
from normlab.core.errors import UsageError
from normlab.session import index

LIGER = "liger-kernel"


@functools.cache
def published(package: str) -> tuple[str, ...]:
    """Oldest first."""
    listed = re.search(r"Available versions: (.+)", index.pip("index", "versions", package))
    if not listed:
        raise UsageError(f"pip lists no release of {package}")
    versions = {version.partition("+")[0] for version in listed[1].strip().split(", ")}
    return tuple(sorted(versions, key=Version))


def liger_releases() -> tuple[str, ...]:
    """Those in the cache serve when no index can be reached."""
    releases = {folder.name.removeprefix("liger-") for folder in cache_folder("liger").glob("liger-*")}
    try:
        releases.update(published(LIGER))
    except UsageError as error:
        if not releases:
            raise UsageError(
                f"no release of Liger can be found; offline, point PIP_FIND_LINKS at its wheels. {error}"
            ) from None
    return tuple(sorted(releases, key=Version))


def _digest(file: Path) -> str:
    """As a wheel's RECORD gives it."""
    return (
        f"sha256={base64.urlsafe_b64encode(hashlib.sha256(file.read_bytes()).digest()).decode().rstrip('=')}"
    )


def _is_whole(folder: Path) -> bool:
    try:
        (record,) = folder.glob("*.dist-info/RECORD")
        digests = {name: digest for name, digest, _ in csv.reader(record.read_text().splitlines()) if digest}
        return bool(digests) and all(_digest(folder / name) == digest for name, digest in digests.items())
    except (OSError, ValueError):
        return False


def _download(version: str, folder: Path) -> None:
    with ScratchFolder(str(folder.parent)) as staging:
        download = Path(staging) / "download"
        try:
            index.pip(
                "install",
                "--no-deps",
                "--only-binary",
                ":all:",
                "--target",
                str(download),
                f"{LIGER}=={version}",
            )
        except UsageError as error:
            releases = liger_releases()
            why = str(error) if version in releases else f"choose from {', '.join(releases)}. {error}"
            raise UsageError(f"Liger {version} cannot be installed; {why}") from None
        shutil.rmtree(folder, ignore_errors=True)
        shutil.move(download, folder)


def _fetch(version: str) -> Path:
    folder = cache_folder("liger") / f"liger-{version}"
    if not _is_whole(folder):
        with FileLock(folder.with_name(f"{version}.lock")):
            if not _is_whole(folder):  # another run may have been quicker
                _download(version, folder)
    return folder


def installed_liger() -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=LIGER)), None)


def provide_liger(target: str, use_installed: bool) -> tuple[str, str | None]:
    """The release that a target means, and the folder to import it from unless it is installed."""
    version = target.partition("==")[2]
    if not version and use_installed and (installed := installed_liger()):
        return installed.version, None
    version = version or liger_releases()[-1]
    return version, str(_fetch(version))


@functools.cache
def _module_names(target: str) -> set[str]:
    folder = provide_liger(target, use_installed=True)[1]
    spec = None if folder else importlib.util.find_spec("liger_kernel")  # an editable install lies elsewhere
    places = [Path(folder)] if folder else map(Path, spec and spec.submodule_search_locations or ())
    names = {file.stem for place in places for file in place.rglob("*")}
    if not names:
        raise UsageError("Liger is listed as installed, but its package can't be found; install it again")
    return names


def liger_has(target: str, op: str) -> bool:
    """Anywhere in the release, so that an op which has only moved is not taken to be absent."""
    return op in _module_names(target)
