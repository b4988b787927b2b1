"""Did torch.compile change a kernel's result, is that a bug or rounding, and why?"""

import importlib
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from normlab.core.cases import IN_A_MODEL, Case, Recipe
    from normlab.core.errors import UsageError
    from normlab.params.notebook import defined
    from normlab.params.parameters import cases, parameters
    from normlab.report.display import code, table
    from normlab.report.release_sentences import affected_releases
    from normlab.report.results import Results
    from normlab.report.tables import program_diff
    from normlab.studies.auditing import audit, layer_errors
    from normlab.studies.checking import check
    from normlab.studies.elements import worst_elements
    from normlab.studies.judging import captured, differences, environment, judge, tensors, train
    from normlab.studies.speed import implementations, time_calls, time_kernels
    from normlab.studies.versions import reproducers, scan_versions, use_liger
    from normlab.subjects.norm.capture import capture
    from normlab.workbook.data import load
    from normlab.workbook.report import Report

__all__ = [
    "IN_A_MODEL",
    "Case",
    "Recipe",
    "Report",
    "Results",
    "UsageError",
    "affected_releases",
    "audit",
    "capture",
    "captured",
    "cases",
    "check",
    "code",
    "defined",
    "differences",
    "environment",
    "implementations",
    "judge",
    "layer_errors",
    "load",
    "parameters",
    "program_diff",
    "reproducers",
    "scan_versions",
    "table",
    "tensors",
    "time_calls",
    "time_kernels",
    "train",
    "use_liger",
    "worst_elements",
]

# Imported on first use: the worker shares this package, and has neither pandas nor matplotlib.
_HOMES = {
    "core.cases": ("IN_A_MODEL", "Case", "Recipe"),
    "core.errors": ("UsageError",),
    "subjects.norm.capture": ("capture",),
    "params.notebook": ("defined",),
    "params.parameters": ("cases", "parameters"),
    "workbook.data": ("load",),
    "workbook.report": ("Report",),
    "report.display": ("code", "table"),
    "report.release_sentences": ("affected_releases",),
    "report.results": ("Results",),
    "report.tables": ("program_diff",),
    "studies.auditing": ("audit", "layer_errors"),
    "studies.checking": ("check",),
    "studies.elements": ("worst_elements",),
    "studies.judging": ("captured", "differences", "environment", "judge", "tensors", "train"),
    "studies.speed": ("implementations", "time_calls", "time_kernels"),
    "studies.versions": ("reproducers", "scan_versions", "use_liger"),
}

if "IPython" in sys.modules:
    importlib.import_module(f"{__name__}.params.notebook").follow()

if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"normlab has no {name!r}")


def __dir__() -> list[str]:
    return __all__
