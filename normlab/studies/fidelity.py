"""Makes sure that a worker runs the caller's own program, by repeating one eager step here."""

import inspect
from typing import Any

import numpy as np

from normlab.core.cases import Case
from normlab.core.errors import JobFailed, NotApplicable, UsageError
from normlab.core.finding import listed
from normlab.core.profile import Glimpse
from normlab.session.session import Session
from normlab.worker.jobs import TakeGlimpse

ROUNDINGS = 16  # that sums in another order may cost, as with atomics or other threads
LEAST_APART = 1e-5
ADVICE = (
    "Something that it depends on can't be copied, such as a value that was changed within a library. Make "
    "that change in a file, and name the file: FILE.py:NAME"
)


def _is_apart(first: np.ndarray, second: np.ndarray, eps: float) -> bool:
    """In most of the values that are not 0, since a few may have crossed a tie."""
    usable = np.isfinite(first) & np.isfinite(second) & ((first != 0) | (second != 0))
    if not usable.any():
        return bool((np.isfinite(first) != np.isfinite(second)).any())
    errors, sizes = np.abs(first[usable] - second[usable]), np.abs(first[usable])
    return bool(np.median(errors) > max(ROUNDINGS * eps, LEAST_APART) * np.median(sizes))


def _difference(here: Glimpse, there: Glimpse) -> str:
    if kernels := sorted(set(here.kernels) ^ set(there.kernels)):
        return f"only one of them launches {listed(kernels, 3)}"
    if names := sorted({name for name, _ in here.forms.items() ^ there.forms.items()}):
        return f"they differ in the shape, dtype or presence of {listed(names, 3)}"
    apart = [name for name, values in here.values.items() if _is_apart(values, there.values[name], here.eps)]
    gradients = [name for name in here.values if ".grad" in name]
    # A gradient that is 0 but for rounding has no digit that must agree.
    is_telling = 4 * len(set(apart) & set(gradients)) > len(gradients) or set(apart) - set(gradients)
    return f"they give other values for {listed(apart, 3)}" if is_telling else ""


def refuse_another_program(session: Session, case: Case, function: Any, example: Any, role: str) -> list[str]:
    """Gives a gap if a live object's step can't be repeated here. The worker, which may crash, goes first."""
    if any(each is None or isinstance(each, str) for each in (function, example)):
        return []
    import torch

    is_unmade = inspect.isclass(function) and not issubclass(function, torch.autograd.Function)
    if is_unmade or any(map(torch.nn.parameter.is_lazy, getattr(function, "parameters", list)())):
        return []

    from normlab.subjects.callables import as_function
    from normlab.subjects.errors import error_text
    from normlab.subjects.example.arguments import checked_examples
    from normlab.worker.glimpsing import glimpse

    untried = f"The {role} was not run in this process to compare with its copy, since"
    try:
        there = session.remembered(TakeGlimpse(case, role))
    except (JobFailed, NotApplicable) as error:
        return [f"{untried} {error}."]
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            torch.manual_seed(case.seed)
            arguments = checked_examples(example, "cuda" if session.has_gpu else "cpu")[0]
        here = glimpse(as_function(function), arguments, case)
    except torch.OutOfMemoryError:
        return [f"{untried} it does not fit in memory twice."]
    except Exception as error:
        if there.kernels and not session.has_gpu:
            return [f"{untried} Triton needs a GPU here."]
        difference = f"here it raises {error_text(error)}"
    else:
        if here.batch != there.batch and callable(example):
            return [f"{untried} the example gives other values each time."]
        difference = _difference(here, there)
    finally:
        torch.cuda.empty_cache()
    if difference:
        raise UsageError(f"the {role} is another program in the worker than here: {difference}. {ADVICE}")
    return []
