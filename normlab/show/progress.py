"""A progress bar on stderr."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable[Any] | None, description: str, **options: Any) -> tqdm:
    """It appears once the work has taken a second, and goes when the work ends."""
    return tqdm(items, desc=description, leave=False, delay=1, mininterval=0.5, **options)
