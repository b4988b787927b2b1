"""The names of targets, and where their source lies."""

import re
from collections.abc import Iterable
from pathlib import Path

from normlab.core.errors import UsageError
from normlab.core.privacy import public_path

FORMS = ("torch", "triton", "liger", "liger==VERSION", "cudnn", "package.module:name", "path/to/file.py:name")
BUILT_IN = {
    "torch": {"layer_norm": "torch.nn:LayerNorm", "rms_norm": "torch.nn:RMSNorm"},
    "triton": {"layer_norm": "triton_layernorm:LayerNorm", "rms_norm": "triton_layernorm:RMSNorm"},
    "cudnn": {
        "layer_norm": "normlab.subjects.norm.cudnn_peer:layer_norm",
        "rms_norm": "normlab.subjects.norm.cudnn_peer:rms_norm",
    },
    "liger": {
        "layer_norm": "liger_kernel.transformers.layer_norm:LigerLayerNorm",
        "rms_norm": "liger_kernel.transformers.rms_norm:LigerRMSNorm",
    },
}
VERSION = r"\d+(?:\.\d+){1,3}(?:(?:a|b|rc|\.post|\.dev)\d+)?"


def is_liger(target: str) -> bool:
    return bool(re.fullmatch(rf"liger(=={VERSION})?", target))


def live_folder(target: str) -> str:
    """The folder that holds the copy of a live object, or "" for any other target."""
    match = re.match(r"/.*?/normlab-live-[0-9a-f]{24}(?=/)", target)
    return match[0] if match else ""


def locate(target: str, op: str = "layer_norm") -> tuple[str, str]:
    """The module or file that holds a target, and its name there."""
    family = "liger" if is_liger(target) else target
    if family in BUILT_IN and op not in BUILT_IN[family]:
        raise UsageError(f"target {target} has no {op}; choose from {', '.join(BUILT_IN[family])}")
    place, _, name = (BUILT_IN[family][op] if family in BUILT_IN else target).rpartition(":")
    return place, name


def public_name(target: str) -> str:
    if folder := live_folder(target):
        return target.removeprefix(f"{folder}/")
    place, _, name = target.rpartition(":")
    return f"{public_path(place)}:{name}" if place else target


def surroundings_of(targets: Iterable[str]) -> str:
    """The copy of the patches and settings that a live object was given in. Empty if there were none."""
    files = (Path(folder, "surroundings.txt") for folder in map(live_folder, targets) if folder)
    return next(filter(None, (file.read_text() for file in files if file.exists())), "")
