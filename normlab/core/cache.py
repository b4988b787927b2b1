"""Where downloads and built kernels are kept between runs."""

import os
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("NORMLAB_CACHE") or platformdirs.user_cache_path("normlab")).resolve() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
