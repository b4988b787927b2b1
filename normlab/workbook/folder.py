"""A results folder: which runs it holds, and how a new one takes an old one's place."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from normlab.core.errors import UsageError
from normlab.core.files import is_partial
from normlab.core.privacy import public_path
from normlab.workbook import data

SUFFIXES = (".ipynb", ".html", ".json", ".csv", ".png")
STAGING, PREVIOUS = ".staging", "previous"


def default_name(environment: dict[str, Any]) -> str:
    """Such as h100-torch2.11."""
    words = re.findall(r"[a-z0-9]+", environment["device"].lower())
    device = next((word for word in words if re.search(r"\d", word)), words[-1])
    return f"{device}-torch{'.'.join(environment['torch'].split('.')[:2])}"


def refuse_foreign(path: Path) -> None:
    if not path.exists() or (path / data.MANIFEST).is_file():
        return
    # A first render that was killed may have left part of its manifest.
    if not path.is_dir() or not all(map(is_partial, path.iterdir())):
        raise UsageError(
            f"{public_path(path)} was not made by normlab render, so it is left alone; choose another --out"
        )


class Folder:
    def __init__(self, path: Path) -> None:
        refuse_foreign(path)
        self.path = path
        self.runs = self._saved_runs()

    def _saved_runs(self) -> dict[str, dict[str, Any]]:
        manifest = self.path / data.MANIFEST
        return {run["name"]: run for run in data.read(manifest)["runs"]} if manifest.exists() else {}

    def save(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        runs = sorted(self.runs.values(), key=lambda run: run["name"])
        data.write(self.path / data.MANIFEST, {"format": data.FORMAT, "runs": runs})

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Where runs are made until they are whole. One render at a time has it."""
        if not (self.path / data.MANIFEST).exists():
            self.save()
        staging = (self.path / STAGING).resolve()
        staging.mkdir(exist_ok=True)
        try:
            lock = FileLock(staging / "lock").acquire(timeout=0)
        except Timeout:
            raise UsageError(f"another render is writing to {public_path(self.path)}") from None
        with lock:
            try:
                self.runs = self._saved_runs()  # another render may have ended since they were read
                unfinished = [path for path in staging.iterdir() if path.suffix in SUFFIXES]
                for leftover in [*unfinished, *filter(is_partial, self.path.iterdir())]:
                    leftover.unlink()
                yield staging
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def is_current(self, name: str, fingerprint: str) -> bool:
        run = self.runs.get(name, {})
        has_files = all((self.path / f"{name}{suffix}").exists() for suffix in SUFFIXES[:3])
        return run.get("status") == "ok" and run.get("fingerprint") == fingerprint and has_files

    def accept(self, record: dict[str, Any], staging: Path) -> None:
        """A failed run takes the page's place too, and the last good one moves to previous/."""
        name = record["name"]
        keep_old = record["status"] != "ok" and self.runs.get(name, {}).get("status") == "ok"
        for file in (f"{name}{suffix}" for suffix in SUFFIXES):
            if keep_old and (self.path / file).exists():
                (self.path / PREVIOUS).mkdir(exist_ok=True)
                (self.path / file).replace(self.path / PREVIOUS / file)
            if (staging / file).exists():
                (staging / file).replace(self.path / file)
            else:
                (self.path / file).unlink(missing_ok=True)
        self.runs[name] = record
        self.save()
