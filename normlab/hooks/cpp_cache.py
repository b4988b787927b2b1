"""Keeps the C++ kernels that Inductor builds on a CPU, although its own folder goes with each worker.

A binary depends only on its source, its flags and the machine, and is built after the analysis under study.
"""

import functools
import hashlib
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch._inductor.cpp_builder import CppBuilder, get_compiler_version_info

from normlab.core.cache import cache_folder
from normlab.core.files import write_whole
from normlab.core.host import processor_features


def _kept_copy(builder: Any) -> Path:
    compiler, *words = shlex.split(builder.get_command_line())
    sources = [Path(word).read_text() for word in words if word.endswith(".cpp")]
    flags = [word for word in words if "/" not in word]
    key = torch.__version__, get_compiler_version_info(compiler), processor_features(), flags, sources
    return cache_folder("cpp") / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.so"


@functools.cache
def enable() -> None:
    build = CppBuilder.build

    def copy_or_build(builder: Any) -> None:
        target = Path(builder.get_target_file_path())
        if target.suffix != ".so":
            return build(builder)
        kept = _kept_copy(builder)
        if kept.exists():
            return write_whole(target, kept.read_bytes())
        build(builder)
        with suppress(OSError):  # a full cache costs only time
            write_whole(kept, target.read_bytes())

    CppBuilder.build = copy_or_build  # type: ignore[method-assign,assignment]
