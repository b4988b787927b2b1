"""Finds the modules at fault: from launch evidence, or by going down the module tree."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from normlab.core.cases import Case
from normlab.core.errors import JobFailed
from normlab.core.evidence import AnalysedLaunch
from normlab.core.measurement import Measurement
from normlab.core.profile import Outline
from normlab.session.session import Session
from normlab.worker.jobs import MeasureParts


def launching_modules(launches: list[AnalysedLaunch], compiled: Measurement, outline: Outline) -> list[str]:
    """The modules that make these launches, in eager's order. Empty where the evidence can't tell."""
    excluded = compiled.case.excluded
    in_eager = [(kernel, path) for kernel, path in outline.launches if not outline.is_within(path, excluded)]
    chosen: set[str] = set()
    for kernel in {launch.kernel for launch in launches}:
        analysed = [launch for launch in compiled.evidence.analysed if launch.kernel == kernel]
        paths = [path for name, path in in_eager if name == kernel]
        if len(analysed) == len(paths) and compiled.evidence.graphs == 1:  # one graph keeps eager's order
            chosen |= {path for path, launch in zip(paths, analysed, strict=True) if launch in launches}
        elif all(launch in launches for launch in analysed):
            chosen |= set(paths)
        else:
            return []
    return [path for path in outline.modules if path in chosen]


def _pattern(path: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "N", path)


@dataclass
class Descent:
    """Each module gets the inputs that it had in eager, so that no error comes from an earlier one."""

    session: Session
    whole: Case  # the case that fails
    outline: Outline
    announce: Callable[[str], None]

    def failing(self, paths: list[str]) -> list[str]:
        paths = [path for path in paths if path not in self.whole.excluded]
        if not paths:
            return []
        self.announce(f"trying {len(paths)} modules, from {paths[0]}")
        try:
            measurements = self.session.remembered(MeasureParts(self.whole, tuple(paths)))
        except JobFailed:  # one of them took the worker down
            halves = paths[: len(paths) // 2], paths[len(paths) // 2 :]
            return paths if len(paths) == 1 else self.failing(halves[0]) + self.failing(halves[1])
        return [each.case.part for each in measurements if each.faulty and each.case.part]

    def modules_at_fault(self) -> list[str]:
        """The smallest module that fails, and then those in its place in other layers that fail too.

        A fault that no child shows by itself needs its surroundings, and so belongs to the parent.
        """
        smallest = ""
        while True:
            children = self.outline.children(smallest)
            # A lone wrapper is nearly its parent again, and would cost as much to compile.
            wrappers = [
                path for path in children if self.outline.size(path) > self.outline.size(smallest) * 0.7
            ]
            inner = [path for wrapper in wrappers for path in self.outline.children(wrapper)]
            others = [path for path in children if path not in wrappers or not inner]
            in_order = [path for path in self.outline.modules if path in inner + others]
            found = self.failing(in_order) or self.failing(wrappers if inner else [])
            if not found:
                break
            smallest = found[0]
        kind = self.outline.modules[smallest].kind
        peers = [
            path
            for path, module in self.outline.modules.items()
            if path != smallest and module.kind == kind and _pattern(path) == _pattern(smallest)
        ]
        return [smallest, *self.failing(peers)]
