"""Tells when the code that the workers have run has changed."""

import functools
import hashlib
import json
import os
from pathlib import Path

from normlab.core.cache import cache_folder
from normlab.core.files import write_whole
from normlab.core.sources import state_of
from normlab.worker.jobs import Loaded

LIST_VARIABLE = "NORMLAB_LOADED"  # the file in which `render` has a notebook list them


class LoadedFiles:
    def __init__(self) -> None:
        self.states: dict[str, str] = {}

    def note(self, loaded: Loaded) -> None:
        if loaded.file not in self.states:
            self.states[loaded.file] = loaded.state
            if listing := os.environ.get(LIST_VARIABLE):
                with open(listing, "a") as lines:
                    print(json.dumps([loaded.file, loaded.state]), file=lines)

    def forget_if_edited(self) -> bool:
        is_edited = any(state_of(file) not in (state, "") for file, state in self.states.items())
        if is_edited:
            self.states.clear()
        return is_edited


def is_unchanged(listing: Path) -> bool:
    """Whether each file in the list is as it was when it was run."""
    return listing.exists() and all(
        state_of(file) == state for file, state in map(json.loads, listing.read_text().splitlines())
    )


def listed_aside(states: dict[str, str]) -> str:
    """Lists files in the cache, since their paths must not be shared. Gives the list's name."""
    text = "".join(f"{json.dumps(each)}\n" for each in sorted(states.items()))
    name = hashlib.sha256(text.encode()).hexdigest()[:24]
    write_whole(cache_folder("loaded") / name, text)
    return name


def edited_since(name: str) -> list[str]:
    """The files of such a list that have changed. Another machine has no list, and can't tell."""
    listing = cache_folder("loaded") / Path(name).name
    states = map(json.loads, listing.read_text().splitlines() if listing.is_file() else ())
    return [Path(file).name for file, state in states if state_of(file) not in (state, "")]


@functools.cache
def own_fingerprint(*stages: str) -> str:
    """Changes with normlab's own source, or with that of the stages named."""
    root = Path(__file__).parents[1]
    files = [file for stage in stages or [""] for file in [root / stage, *sorted((root / stage).rglob("*"))]]
    return hashlib.sha256(
        b"".join(f.read_bytes() for f in files if f.suffix in (".py", ".j2", ".css"))
    ).hexdigest()
