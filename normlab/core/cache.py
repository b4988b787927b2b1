"""Where downloads and built kernels are kept between runs."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "normlab"
    folder = Path(os.environ.get("NORMLAB_CACHE") or default).resolve() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
