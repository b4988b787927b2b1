"""Gives the records of older data files the keys that newer ones have."""

import re
from typing import Any


def with_swallowed(content: dict[str, Any]) -> dict[str, Any]:
    """They tell of a failed analysis only in words."""
    for finding in content.get("findings", []):
        if "swallowed" not in finding and (
            told := re.search(r"analysis of \S+ raised (\w+).* at `(.+)`", str(finding.get("summary")))
        ):
            finding["swallowed"] = {"type": told[1], "location": finding.get("location"), "code": told[2]}
    for cell in content.get("releases", []):
        if "swallowed" not in cell and (told := re.search(r"(\S+:\d+): (\w+)", str(cell.get("detail")))):
            cell["swallowed"] = {"type": told[2], "location": told[1], "code": ""}
    return content
