"""Where downloads and built kernels are kept between runs."""

import os
from pathlib import Path


def _usual() -> Path:
    import platformdirs  # a worker is told the folder, and may lack this

    return platformdirs.user_cache_path("normlab")


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("NORMLAB_CACHE") or _usual()).resolve() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
