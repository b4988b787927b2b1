"""Is a kernel right, did torch.compile change its result, and why?"""

import importlib
import sys
from typing import Any


def __getattr__(name: str) -> Any:
    """The names in __init__.pyi. A worker shares this package, and needs none of them or their libraries."""
    import lazy_loader

    get, _, names = lazy_loader.attach_stub(__name__, __file__)
    return names if name == "__all__" else get(name)


def __dir__() -> list[str]:
    return __getattr__("__all__")


if "IPython" in sys.modules:
    importlib.import_module(f"{__name__}.params.notebook").follow()
