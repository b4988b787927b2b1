"""Is a kernel right, did torch.compile change its result, and why?"""

import importlib
import sys

import lazy_loader

# The names in __init__.pyi. A worker shares this package, and needs none of them or their libraries.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

if "IPython" in sys.modules:
    importlib.import_module(f"{__name__}.params.notebook").follow()
