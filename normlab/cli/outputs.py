"""The files that --json and --scripts name. After a run, they are from that run or they are absent."""

import json
import os
import re
from collections import Counter
from pathlib import Path

from normlab.core.errors import UsageError
from normlab.core.files import descriptor, followed, is_stream, read_at_most, write_whole
from normlab.core.finding import FAULT_KINDS, Finding
from normlab.report.script_parts import with_data_beside_it
from normlab.workbook.schema import MAX_MEBIBYTES

_SCRIPT_NAME = re.compile(rf"reproduce_({'|'.join(FAULT_KINDS).replace('-', '_')})(_\d+)?\.(py|zip)")


def _is_data_file(path: Path) -> bool:
    """Any other file is the user's own, and a slip such as `watch --json train.py` must not cost it."""
    if is_stream(path) or not path.is_file():
        return False
    try:
        content = json.loads(read_at_most(path, MAX_MEBIBYTES))
    except (ValueError, RecursionError):
        return False
    return isinstance(content, dict) and {"format", "findings"} <= content.keys()


def remove_old(data_file: Path | None, scripts: Path | None) -> None:
    """Done first, so that it holds however the run ends."""
    if data_file and _is_data_file(data_file):
        followed(data_file).unlink()
    if scripts and scripts.is_dir():
        for file in scripts.iterdir():
            if _SCRIPT_NAME.fullmatch(file.name) and file.is_file():
                file.unlink()


def _is_writable_folder(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.W_OK)


def _can_save(path: Path) -> bool:
    if is_stream(path):
        return descriptor(path) is not None or os.access(path, os.W_OK)
    return not path.is_dir() and _is_writable_folder(followed(path).parent)


def refuse_unwritable(data_file: Path | None, scripts: Path | None) -> None:
    if data_file and not _can_save(data_file):
        raise UsageError(f"--json: {data_file} cannot be written; name a file in a folder that exists")
    if scripts:
        nearest = next(path for path in (scripts, *scripts.absolute().parents) if os.path.lexists(path))
        if not _is_writable_folder(nearest):
            raise UsageError(f"--scripts: {nearest} is not a folder that can be written to")


def save_scripts(faults: list[Finding], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    counts: Counter[str] = Counter()
    for finding in faults:
        if finding.script:
            counts[finding.kind] += 1
            number = f"_{counts[finding.kind]}" if counts[finding.kind] > 1 else ""
            script = folder / f"reproduce_{finding.kind.replace('-', '_')}{number}.py"
            if finding.script_data:
                write_whole(script.with_suffix(".zip"), finding.script_data)
            write_whole(script, with_data_beside_it(finding.script))
