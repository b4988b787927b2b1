"""Shows in the terminal what a running notebook is doing."""

import io
import re
import sys

from tqdm import tqdm

from normlab.report.display import printable
from normlab.report.terminal import writing_to

MAX_LINES = 10  # from each notebook; its page has them all
MAX_WIDTH = 200


class Printed(io.TextIOBase):
    """A notebook's stdout. Its first lines, such as the size of a download, go above the bar."""

    def __init__(self, name: str) -> None:
        self._name, self._room = name, MAX_LINES

    def write(self, text: str) -> int:
        for line in text.splitlines()[: self._room]:
            with writing_to(sys.stderr):
                tqdm.write(f"{self._name}: {printable(line[:MAX_WIDTH])}", file=sys.stderr)
            self._room -= 1
        return len(text)


class InnerProgress(io.TextIOBase):
    """A notebook's stderr. The count of its own progress bar goes at the end of the batch's."""

    def __init__(self, name: str, bar: tqdm) -> None:
        self._name, self._bar = name, bar

    def write(self, text: str) -> int:
        if counts := re.findall(r"\r(\w+): (?:[^\r]*\| )?(\d+(?:/\d+)?)", text[-MAX_WIDTH * 2 :]):
            self._bar.set_postfix_str(f"{self._name}, {' '.join(counts[-1])}")
        return len(text)
