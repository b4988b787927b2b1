"""The newest torch that normlab was tested on. constraints.txt holds `make` to the same release."""

import re
from collections.abc import Mapping
from typing import Any

NEWEST_TESTED_TORCH = "2.16.0"


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version.partition("+")[0])[:3]]


def untested(environment: Mapping[str, Any]) -> list[str]:
    """A sentence, if the environment's torch is newer."""
    torch = environment["torch"].partition("+")[0]
    if _numbers(torch) <= _numbers(NEWEST_TESTED_TORCH):
        return []
    return [
        f"torch {torch} is newer than any that normlab was tested on ({NEWEST_TESTED_TORCH}), so replay and "
        "the compiler's evidence may miss a fault."
    ]
