"""Spares an autotuned kernel its tuning, where the time is not worth spending."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from normlab.worker.internals.patching import applied, replaced

_PASSED_OVER_IN_TUNING = (OutOfResources, CompileTimeAssertionFailure, PTXASError)


@contextmanager
def first_config_only() -> Iterator[None]:
    """Each launch takes the first config that survives pruning and builds. The tuner's cache is not used."""
    run = Autotuner.run

    def run_first(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        *earlier, last = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
        for config in earlier:
            with replaced(tuner, "configs", [config]), suppress(*_PASSED_OVER_IN_TUNING):
                return run(tuner, *args, **kwargs)
        with replaced(tuner, "configs", [last]):
            return run(tuner, *args, **kwargs)

    with replaced(Autotuner, "run", torch.compiler.disable(run_first)):
        yield


def launch_once(launch: Callable[[], None], **options: Any) -> list[float]:
    """A benchmarker for the CPU. Times mean nothing there, but what a trial launch leaves behind does."""
    launch()
    return [1.0, 1.0, 1.0]


def limit_to_one_trial() -> None:
    """For the CPU, and for good: tuning ends at the first config that runs."""
    run = Autotuner.run

    def run_after_one_trial(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        bench, has_run = tuner._bench, False

        def bench_until_one_runs(*trial_args: Any, **trial_kwargs: Any) -> list[float]:
            nonlocal has_run
            times = [math.inf] * 3 if has_run else bench(*trial_args, **trial_kwargs)
            has_run |= math.isfinite(times[0])
            return times

        # Times that were saved to disk would later be taken for a GPU's.
        changes = {"_bench": bench_until_one_runs, "do_bench": launch_once, "cache_results": False}
        with applied([(tuner, name, value) for name, value in changes.items()]):
            return run(tuner, *args, **kwargs)

    Autotuner.run = torch.compiler.disable(run_after_one_trial)
