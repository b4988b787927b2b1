"""One call of a target, forward and backward, over memory with known content."""

import re
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from normlab.core.cases import Case
from normlab.core.measurement import Comparison
from normlab.core.privacy import public_path, scrub
from normlab.ops.norm.binding import Subject
from normlab.ops.norm.inputs import Inputs, copies
from normlab.worker import memory
from normlab.worker.internals.launches import Launches, recording

_NOT_THE_TARGET = (
    "/normlab/worker/",
    "/normlab/ops/",
    "/torch/",
    "/triton/",
    "/numpy/",
    "contextlib.py",
    "<",
    "torchinductor",
)
_NO_BACKWARD = re.compile(
    r"no autograd formula|no backward|(backward|derivative).* not (implemented|supported)"
    r"|(inference|forward).only",
    re.IGNORECASE,
)
_FATAL = (
    "illegal memory access",
    "misaligned address",
    "illegal instruction",
    "device-side assert",
    "launch failure",
)


@dataclass
class Call:
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    absent: dict[str, Comparison] = field(default_factory=dict)  # why a tensor is missing
    launches: Launches = field(default_factory=Launches)
    overwritten: tuple[str, ...] = ()


def failure(error: BaseException) -> Comparison:
    """An exception in a line or two, with the innermost place in the target's own code."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not any(part in frame.filename for part in _NOT_THE_TARGET)]
    place = f" (at {public_path(own[-1].filename)}:{own[-1].lineno})" if own else ""
    while getattr(error, "src", None) and error.__cause__:  # Triton wraps the error in a listing
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    message = " ".join(text[:2000].strip().partition("\n\n")[0].splitlines()[:3])
    line = own[-1].line or "" if own else ""
    message = message or line  # a bare assert says nothing itself
    if not torch.cuda.is_available() and re.search("cuda|nvidia", f"{message} {line}", re.IGNORECASE):
        place += ". That line needs a GPU; to check it on a CPU, use x.device and x.is_cuda"
    verdict = "crashed" if any(sign in text for sign in _FATAL) else "raised"
    return Comparison(verdict, scrub(f"{type(error).__name__}: {message}")[:400] + place)


def _backward(y: torch.Tensor, leaves: dict[str, torch.Tensor], dy: torch.Tensor, call: Call) -> None:
    no_backward = Comparison("skipped", "the target has no backward")
    if not y.requires_grad or y.shape != dy.shape:
        reason = Comparison("skipped", "y has the wrong shape") if y.requires_grad else no_backward
        call.absent |= dict.fromkeys(leaves, reason)
        return
    try:
        gradients = torch.autograd.grad(y, list(leaves.values()), dy, allow_unused=True)
    except Exception as error:
        undefined = isinstance(error, NotImplementedError) or _NO_BACKWARD.search(str(error))
        call.absent |= dict.fromkeys(leaves, no_backward if undefined else failure(error))
        return
    for name, gradient in zip(leaves, gradients, strict=True):
        if gradient is None:
            call.absent[name] = Comparison("skipped", "the target gives no such gradient")
        else:
            call.outputs[name] = gradient.detach()


def call_once(
    function: Callable[..., Any],
    subject: Subject,
    inputs: Inputs,
    case: Case,
    content: str | torch.Tensor,
    record: bool = False,
) -> Call:
    call, own, device = Call(), copies(inputs, case.input.layout), inputs.x.device.type
    x = own.x.detach().requires_grad_(case.backward)
    weight, bias = (
        torch.nn.Parameter(tensor, requires_grad=case.backward) for tensor in (own.weight, own.bias)
    )
    args, kwargs = subject.bind(x, weight, bias)
    held = {"dx": True, "dw": "weight" in subject.roles, "db": "bias" in subject.roles}
    leaves = {name: leaf for name, leaf in zip(held, (x, weight, bias), strict=True) if held[name]}
    torch.compiler.cudagraph_mark_step_begin()
    recorder = recording() if record else nullcontext(Launches())
    with recorder as call.launches, memory.holding(content, device), torch.set_grad_enabled(case.backward):
        y = function(*args, **kwargs)
        y = y[0] if isinstance(y, tuple | list) and y else y  # some also return their statistics
        if not isinstance(y, torch.Tensor):
            call.absent["y"] = Comparison("wrong", f"it returned a {type(y).__name__}, not a tensor")
            return call
        call.outputs["y"] = y.detach().clone()  # backward may write over it
        call.launches.begin_backward()
        if case.backward:
            _backward(y, leaves, own.dy, call)
    # A CUDA graph, or a target that keeps its buffers, would write over these in the next call.
    call.outputs |= {name: tensor.clone() for name, tensor in call.outputs.items() if name != "y"}
    call.overwritten = tuple(
        name for name, was in vars(inputs).items() if not torch.equal(was, vars(own)[name])
    )
    return call
