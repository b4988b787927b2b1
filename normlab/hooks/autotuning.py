"""Spares a kernel its tuning and its slowest builds, where the time is not worth spending."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from normlab.hooks.launching import Launch, Proceed
from normlab.hooks.patching import applied

LARGE_BLOCK, LARGEST_BLOCK = 2**14, 2**20
MOST_THREADS = 1024
_PASSED_OVER_IN_TUNING = (OutOfResources, CompileTimeAssertionFailure, PTXASError)


@contextmanager
def one_config(index: int) -> Iterator[dict[str, tuple[int, str]]]:
    """Each launch takes that one of the configs that survive pruning, or the next that builds.

    The tuner's cache is not used. Yields each kernel's count of configs, and the one that it took.
    """
    run, taken = Autotuner.run, dict[str, tuple[int, str]]()

    def run_with(config: Any, count: int, tuner: Any, args: Any, kwargs: Any) -> Any:
        settings = config.kwargs | {"num_warps": config.num_warps, "num_stages": config.num_stages}
        taken[tuner.base_fn.__name__] = (
            count,
            ", ".join(f"{name}={value}" for name, value in settings.items()),
        )
        with patch.object(tuner, "configs", [config]):
            return run(tuner, *args, **kwargs)

    def run_one(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)
        *earlier, last = configs[index % len(configs) :] + configs[: index % len(configs)]
        for config in earlier:
            with suppress(*_PASSED_OVER_IN_TUNING):
                return run_with(config, len(configs), tuner, args, kwargs)
        return run_with(last, len(configs), tuner, args, kwargs)

    with patch.object(Autotuner, "run", torch.compiler.disable(run_one)):
        yield taken


def with_enough_warps(launch: Launch, proceed: Proceed) -> Any:
    """A block of 65536 on Triton's usual 4 warps takes a minute to build, and gigabytes of local memory."""
    block = max((size for size in launch.constants if size.bit_count() == 1), default=0)
    has_few_warps = launch.kwargs.get("num_warps", 4) <= 8 and "num_warps" not in launch.kernel.arg_names
    if LARGE_BLOCK <= block <= LARGEST_BLOCK and has_few_warps:
        target = triton.runtime.driver.active.get_current_target()
        launch.kwargs["num_warps"] = MOST_THREADS // target.warp_size
    return proceed(launch)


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
