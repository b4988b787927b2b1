"""Turns a live Python object into a target: the name of a copy that the worker can load."""

import functools
import hashlib
import inspect
import json
import os
import pickle
import re
from pathlib import Path
from typing import Any

from normlab.core.cleanup import ScratchFolder
from normlab.core.errors import UsageError
from normlab.core.privacy import scrub
from normlab.params.cell_source import file_name
from normlab.params.recipes import innermost, installed_name


@functools.cache
def _folder() -> ScratchFolder:
    """It is removed when this process exits."""
    return ScratchFolder()


def _is_apply(value: Any) -> bool:
    return (
        inspect.isroutine(value)
        and value.__name__ == "apply"
        and inspect.isclass(getattr(value, "__self__", None))
    )


def _name(value: Any, label: str) -> str:
    import torch

    value = getattr(value, "_orig_mod", value)
    while isinstance(value, functools.partial):
        value = value.func
    if _is_apply(value):
        value = value.__self__
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch.ops.{value}"
    value = inspect.unwrap(innermost(value)) if callable(value) else value
    if not hasattr(value, "__qualname__") and not callable(value):
        return label or type(value).__name__
    named = value if hasattr(value, "__qualname__") else type(value)
    name = named.__qualname__.rpartition("<locals>.")[2].replace("<lambda>", label or "lambda")
    if named.__module__ != "__main__":
        return f"{named.__module__}:{name}" if named.__module__ else name
    functions = [getattr(each, "__func__", each) for each in (named, *vars(named).values())]
    files = [file_name(each.__code__) for each in functions if inspect.isfunction(each)]
    return f"{files[0] if files else 'notebook_cell.py'}:{name}"


def _installed_target(value: Any) -> str:
    is_apply = _is_apply(value)
    found = installed_name(value.__self__ if is_apply else value)
    if not found or not found[1]:
        return ""
    return f"{found[0]}:{found[1]}" + ".apply" * is_apply


def target_of(value: Any, label: str = "") -> str:
    """It changes with the value, the user's code that it reaches, and this process's patches and settings.

    `label` names what has no name.
    """
    from normlab.params import surroundings
    from normlab.params.live_source import written_out
    from normlab.params.packing import (
        Packer,
        installed_elsewhere,
        search_path,
    )  # a worker may lack cloudpickle

    if target := _installed_target(value):
        return target
    name = re.sub(r"[,\s]", "_", _name(value, label))
    packer = Packer(Path(_folder().name))
    try:
        packed = packer.pack(value)
    except OSError:
        raise
    except Exception as error:
        reason = scrub(str(error)).strip().partition("\n")[0][:300]
        raise UsageError(f"{name} cannot be checked: {reason}") from None
    changes = surroundings.changes() if callable(value) else None
    around = target_of(changes, "the patches and settings") if changes else ""
    digest = hashlib.sha256(packed + around.rpartition("normlab-live-")[2].encode()).hexdigest()[:24]
    folder = Path(_folder().name) / f"normlab-live-{digest}"
    folder.mkdir(exist_ok=True)
    (folder / "object.pickle").write_bytes(packed)
    homes = installed_elsewhere() | dict.fromkeys(packer.packages(), str(folder))
    (folder / "imports.json").write_text(json.dumps({"path": search_path(), "homes": homes}))
    (folder / "surroundings.txt").write_text(around)
    size = sum(os.path.getsize(storage.args[0]) for storage in packer.storages.values())
    # Now, since the object may change before a reproducer is asked for.
    (folder / "source.pickle").write_bytes(pickle.dumps(written_out(value, size)))
    return f"{folder}/{name}"
