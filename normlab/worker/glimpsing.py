"""A few values from one eager step, by which two processes can tell that they run the same program."""

import random
from typing import Any

import numpy as np
import torch

from normlab.core.cases import Case
from normlab.core.profile import Glimpse
from normlab.hooks.launches import recording
from normlab.judging.tensors import as_numbers, checksum, coarsest, dtype_name
from normlab.subjects.model.holdings import Holdings
from normlab.subjects.op import Arguments
from normlab.worker.models import program_of

VALUES = 64  # of each tensor


def glimpse(function: Any, arguments: Arguments, case: Case, holdings: Holdings | None = None) -> Glimpse:
    """It leaves the function, its tensors and the random generators as they were."""
    holdings, states = holdings or Holdings(function), (random.getstate(), np.random.get_state())
    program = program_of(function, arguments, holdings, case)
    devices = range(torch.cuda.device_count() * torch.cuda.is_initialized())
    try:
        with torch.random.fork_rng(devices), torch.compiler.set_stance("force_eager"):
            program.start_backward_from(program.explore())
            with recording() as launches:
                results = program.step(function)
    finally:
        holdings.reset(with_gradients=True)
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.clear_autocast_cache()
    dtypes = [each.dtype for each in results.values() if dtype_name(each.dtype)]
    flat = {name: as_numbers(each).flatten() for name, each in results.items()}
    return Glimpse(
        {name: f"{list(each.shape)} {each.dtype}" for name, each in results.items()},
        {name: each[:: len(each) // VALUES + 1].double().cpu().numpy() for name, each in flat.items()},
        tuple(checksum(each) for name, each in program.given.items() if name not in program.written),
        tuple(dict.fromkeys(launches.direct)),
        torch.finfo(coarsest(*dtypes, program.autocast or torch.float32)).eps,
    )
