"""Did torch.compile change a norm kernel's result, is that a bug or rounding, and why?"""

import importlib
from typing import Any

# Imported on first use: the worker shares this package, and has neither pandas nor matplotlib.
_HOMES = {
    "describe.cases": ("Case", "Recipe"),
    "describe.errors": ("UsageError",),
    "describe.parameters": ("cases", "parameters"),
    "experiments": ("captured", "check", "differences", "environment", "judge", "tensors", "train"),
    "measure.capture": ("capture",),
    "publish.data": ("load",),
    "publish.report": ("Report",),
    "show.display": ("code", "table"),
    "show.results": ("Results",),
    "show.tables": ("program_diff",),
    "speed": ("implementations", "time_calls", "time_kernels"),
    "versions": ("affected_releases", "scan_versions"),
}
__all__ = sorted(name for names in _HOMES.values() for name in names)


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"normlab has no {name!r}")


def __dir__() -> list[str]:
    return __all__
