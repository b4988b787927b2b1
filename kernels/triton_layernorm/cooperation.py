"""Whether backward's programs may count on each other, which they can only with the GPU to themselves.

A cooperative launch starts only when all its programs fit on the GPU, so it waits for any other resident
kernel to end. If that kernel is a receive which in turn waits for this rank's gradients, the job is
deadlocked. And programs that prefetch for each other waste that work once they fall out of step.
"""

import os

import torch
import torch.distributed

SWITCH = "TRITON_LAYERNORM_COOPERATIVE"


def is_allowed() -> bool:
    """Asked at each launch, since a process may join a job long after its first backward."""
    setting = os.environ.get(SWITCH, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{SWITCH} must be 0, 1 or unset, not {setting!r}")
    if setting:
        return setting == "1"
    is_in_a_job = torch.distributed.is_available() and torch.distributed.is_initialized()
    # Several GPUs can communicate without torch.distributed, as under DataParallel or Horovod.
    return not is_in_a_job and torch.cuda.device_count() <= 1
