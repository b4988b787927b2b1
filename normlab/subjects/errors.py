"""Reads an exception from the user's code: its words, its place, and whether the machine is to blame."""

import errno
import re
import traceback
from collections.abc import Iterator

import torch
from triton.runtime.jit import JITFunction

from normlab.core.errors import HostError
from normlab.core.privacy import public_path, scrub
from normlab.subjects.kernels import failing_place, line_of

_NOT_THE_USERS = re.compile(
    r"/normlab/(worker|subjects|judging|hooks|emulation)/|/torch/|/triton/|/numpy/|/importlib/|/python3\.\d+/(?!site-|dist-)|torchinductor"
    r"|^<(frozen|string|eval_with_key|unknown)"
)
_HOST_ERRNOS = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EFBIG,
    errno.EMFILE,
    errno.ENFILE,
    errno.ENOMEM,
    errno.EROFS,
)
_HOST_WORDS = re.compile(
    r"No space left on device|Disk quota exceeded|File size limit exceeded|File too large|Too many open files"
    r"|Read-only file system|No working C\+\+ compiler|Failed to find C compiler|Python\.h: No such file"
    r"|can't allocate memory"
    # The driver, Triton and each vendor library report a full GPU in words of their own.
    r"|(CUDA|HIP).{,40}: out of memory|CUDA_ERROR_OUT_OF_MEMORY|\bCU[A-Z_]+_ALLOC(ATION)?_FAILED"
)
# This is all that cuDNN and cuFFT say on a full GPU, but a kernel that broke the device causes it too.
_LIBRARY_GAVE_UP = re.compile(r"\bCU[A-Z_]+_INTERNAL_ERROR")
_ROOM_FOR_A_LIBRARY = 2**28  # bytes


def chain(error: BaseException) -> Iterator[BaseException]:
    """The exception, and then what it was raised from, inward."""
    link: BaseException | None = error
    for _ in range(20):  # a chain can be a loop
        if link is None:
            return
        yield link
        link = getattr(link, "inner_exception", None) or link.__cause__ or link.__context__


def _kernel_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Where a kernel failed to build. Triton's error has only a listing."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    kernels = (
        [each for each in owners if isinstance(each, JITFunction)] if getattr(error, "src", None) else []
    )
    place = failing_place(kernels[-1], error) if kernels else None
    return [traceback.FrameSummary(*line_of(*place), "")] if place else []


def user_frame(error: BaseException) -> traceback.FrameSummary | None:
    """The innermost place in the user's own code."""
    frames = [*traceback.extract_tb(error.__traceback__), *(getattr(error, "real_stack", None) or [])]
    frames += _kernel_frames(error)
    own = [frame for frame in frames if not _NOT_THE_USERS.search(frame.filename)]
    return own[-1] if own else None


def place_of(error: BaseException) -> str | None:
    frame = user_frame(error)
    return f"{public_path(frame.filename)}:{frame.lineno}" if frame else None


def error_text(error: BaseException) -> str:
    """In a line or two, with the user's own line."""
    frame, place = user_frame(error), place_of(error)
    while getattr(error, "src", None) and error.__cause__:  # Triton wraps the error in a listing
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    message = " ".join(text[:2000].strip().partition("\n\n")[0].splitlines()[:3])
    described = scrub(f"{type(error).__name__}: {message}" if message else type(error).__name__)[:400]
    line = f", `{scrub(frame.line)[:120]}`" if frame and frame.line else ""
    return f"{described} (at {place}{line})" if place else described


def _gpu_is_full() -> bool:
    try:
        return torch.cuda.is_initialized() and torch.cuda.mem_get_info()[0] < _ROOM_FOR_A_LIBRARY
    except RuntimeError:  # a broken device answers no call
        return False


def _host_cause(error: BaseException) -> str | None:
    if words := _HOST_WORDS.search(str(error)):
        return words[0]
    if _LIBRARY_GAVE_UP.search(str(error)) and _gpu_is_full():
        return f"the GPU's memory is full ({error_text(error)})"
    is_hosts = isinstance(error, OSError) and (error.errno in _HOST_ERRNOS or user_frame(error) is None)
    return error_text(error) if is_hosts or isinstance(error, torch.OutOfMemoryError) else None


def raise_if_host(error: BaseException) -> None:
    for link in chain(error):
        if cause := _host_cause(link):
            raise HostError(
                f"this machine broke the run, which says nothing of the target: {cause}"
            ) from None
