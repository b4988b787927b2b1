"""The machine that normlab runs on."""

import os
import platform
from pathlib import Path


def host_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _about_the_processor(*keys: str) -> str:
    pairs = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return next((value.strip() for key, _, value in pairs if key.strip() in keys), platform.machine())


def processor() -> str:
    return f"{_about_the_processor('model name')}, {len(os.sched_getaffinity(0))} cores"


def processor_features() -> str:
    return _about_the_processor("flags", "Features")
