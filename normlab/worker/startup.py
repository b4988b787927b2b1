"""Runs as each Python process of a user's script starts, and waits for it to import torch.

Importing torch here would freeze settings, such as OMP_NUM_THREADS, that a script makes first.
"""

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class _AfterTorch:
    """An import finder that finds nothing itself, and acts once torch is loaded."""

    def __init__(self, act: Callable[[], None]) -> None:
        self._act = act

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(
            filter(None, (finder.find_spec(name, path, target) for finder in later_finders)), None
        )
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_act(module: ModuleType) -> None:
                load(module)
                self._act()

            spec.loader.exec_module = load_and_act
        return spec


def _run_hidden_sitecustomize(own_file: str) -> None:
    """Python runs only the first on its path, which is ours."""
    later_folders = sys.path[sys.path.index(os.path.dirname(own_file)) + 1 :]
    spec = PathFinder.find_spec("sitecustomize", later_folders)
    if spec and spec.loader:
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


def _quiet_on_interrupt(kind: type[BaseException], error: BaseException, stack: Any) -> None:
    """The command reports an interrupt itself, in one line."""
    if not isinstance(error, KeyboardInterrupt):
        sys.__excepthook__(kind, error, stack)


def begin(own_file: str, folder: str, mode: str | None) -> None:
    """`own_file` is the sitecustomize that calls this. Without a mode, the process is only emulated."""

    def prepare() -> None:
        from normlab.worker import watching

        watching.prepare(folder, mode)

    sys.excepthook = _quiet_on_interrupt
    if "torch" in sys.modules:  # by a .pth file
        prepare()
    else:
        sys.meta_path.insert(0, _AfterTorch(prepare))
    _run_hidden_sitecustomize(own_file)
