"""Where downloads and built kernels are kept between runs."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("NORMLAB_CACHE") or user_cache_path("normlab")).resolve() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
