"""Turns an exception from the target into a row, and tells a refusal from a bug."""

import inspect
import re
import traceback

import torch

from normlab.core.errors import CannotEmulate
from normlab.core.measurement import Comparison, Reason, Role
from normlab.core.privacy import scrub
from normlab.subjects.errors import chain, error_text, place_of, raise_if_host, user_frame

NO_BACKWARD = Comparison("skipped", "the target has no backward", Role.GRADIENT, Reason.NO_BACKWARD)
_SAYS_NO_BACKWARD = re.compile(
    r"no autograd formula|no backward|(backward|derivative).* not (implemented|supported)"
    r"|must implement either the backward|(inference|forward).only",
    re.IGNORECASE,
)
_FATAL = re.compile(
    "illegal memory access|misaligned address|illegal instruction|device-side assert|launch failure"
)
_BUGS = (NameError, AttributeError, ImportError, SyntaxError, RecursionError)
# Triton reports an error in a kernel's source as text, and Python has no class for a call with wrong
# arguments.
_BUG_WORDS = re.compile(
    r"NameError\(|is not defined|unexpected keyword|required (positional|keyword-only) arg"
)


def _reason(error: BaseException) -> Reason:
    frame = user_frame(error)
    is_innermost = frame is not None and frame in traceback.extract_tb(error.__traceback__)[-1:]
    says_so = is_innermost and frame is not None and re.match(r"(.*: )?(raise|assert)\b", frame.line or "")
    if says_so or type(error).__name__ in ("AssertionError", "CompileTimeAssertionFailure"):
        return Reason.REFUSAL
    root = error
    while root.__cause__ and getattr(root, "src", None):  # Triton wraps the error in a listing
        root = root.__cause__
    if isinstance(root, _BUGS) or _BUG_WORDS.search(str(root)):
        return Reason.BUG
    return Reason.BUILD if getattr(error, "src", None) else Reason.LIMIT


def _asks_for_cuda(error: BaseException, detail: str) -> bool:
    """A variable may be unbound because the branch for CUDA was not taken."""
    *_, (innermost, _) = (None, 0), *traceback.walk_tb(error.__traceback__)
    code = (
        inspect.getsource(innermost) if isinstance(error, UnboundLocalError) and innermost else _line(error)
    )
    return bool(re.search("cuda|nvidia", detail.partition(" (at ")[0] + code, re.I))


def failure(error: BaseException, role: Role = Role.OUTPUT) -> Comparison:
    """Raises HostError where the machine is to blame."""
    raise_if_host(error)
    for link in chain(error):
        if isinstance(link, CannotEmulate):
            return Comparison("skipped", f"only a GPU can run this: {link}", role)
    if role == Role.GRADIENT and (type(error) is NotImplementedError or _SAYS_NO_BACKWARD.search(str(error))):
        return NO_BACKWARD
    detail, reason = error_text(error), _reason(error)
    if not torch.cuda.is_available() and _asks_for_cuda(error, detail):
        if role == Role.GRADIENT:  # any other error there is a fault, since forward took the input
            return Comparison("skipped", f"only a GPU can run this: {detail}", role)
        detail += ". That line needs a GPU; to check it on a CPU, use x.device and x.is_cuda"
        reason = Reason.LIMIT
    verdict = "crashed" if _FATAL.search(str(error)) else "raised"
    return Comparison(verdict, detail, role, reason, location=place_of(error), code=scrub(_line(error)))


def _line(error: BaseException) -> str:
    frame = user_frame(error)
    return frame.line or "" if frame else ""
