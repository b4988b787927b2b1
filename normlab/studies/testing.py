"""The checks that need no reference, around each test of a suite that knows nothing of normlab."""

import functools
import inspect
import os
import sys
import traceback
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from types import FrameType
from typing import Any

import pytest
import torch

from normlab.core.errors import CannotEmulate, UsageError
from normlab.core.evidence import ProcessEvidence
from normlab.core.finding import Finding
from normlab.core.tracing import Event, Line, What
from normlab.emulation import cuda_stand_ins
from normlab.emulation.checking import Trace, tracing
from normlab.hooks import analysis
from normlab.hooks.launching import Launch, Proceed, around
from normlab.params.parameters import parse
from normlab.report import script_findings
from normlab.report.kinds import KINDS
from normlab.report.lines import lines_of, lines_text
from normlab.subjects.errors import chain
from normlab.subjects.nested import find_tensors
from normlab.worker import memory, watching

SECONDS_FOR_A_KERNEL = 0.5  # on a GPU, in each test
PROPERTY = "normlab"  # of a test's report, which is how xdist brings it back
MOST_LISTED = 10
_KINDS = {
    What.STRAY: "out-of-bounds",
    What.RACE: "unrepeatable",
    What.READS_UNWRITTEN: "unwritten-memory",
    What.UNSTORED: "unwritten-memory",
}


@functools.cache
def prepare() -> str:
    """Gives the device."""
    os.environ.pop("TRITON_INTERPRET", None)
    if not watching.emulate_without_a_gpu():
        return "cuda"
    cuda_stand_ins.claim_a_gpu()
    return "cpu"


def _holds_poison(tensor: torch.Tensor) -> bool:
    """Every bit set, which is a NaN that no arithmetic makes."""
    is_plain = tensor.is_floating_point() and tensor.element_size() > 1
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}
    return is_plain and bool((tensor.detach().view(bits[tensor.element_size()]) == -1).any())


@dataclass
class _Seen:
    """In one phase of one test."""

    code: Any
    trace: Trace = field(default_factory=Trace)
    frame: FrameType | None = None  # the test's own
    launches: int = 0

    def note(self, launch: Launch, proceed: Proceed) -> Any:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        self.frame = self.frame or next((frame for frame in frames if frame.f_code is self.code), None)
        self.launches += not launch.warmup
        return proceed(launch)

    def unwritten(self) -> Iterator[Event]:
        """A workspace may stay partly unwritten, but not a tensor that the test holds, or its gradient."""
        held = find_tensors(dict(self.frame.f_locals) if self.frame else {}, depth=3).values()
        for tensor in [*held, *(each.grad for each in held if each.is_leaf)]:
            is_dense = (
                tensor is not None
                and type(tensor) in (torch.Tensor, torch.nn.Parameter)
                and tensor.layout == torch.strided
            )
            if (
                tensor is not None
                and is_dense
                and tensor.untyped_storage() in self.trace.stored
                and _holds_poison(tensor)
            ):
                yield self.trace.stored[tensor.untyped_storage()]


def _told(kind: str, lines: tuple[Line, ...], *sentences: str) -> str:
    where = f" at {lines[0].location}" if lines else ""
    return "\n".join(
        filter(None, [f"normlab: {kind}{where}", lines_text([asdict(each) for each in lines]), *sentences])
    )


def _faults(seen: _Seen, compiled: list[Finding]) -> list[tuple[str, str]]:
    """A masked stray leaves memory unwritten too, which is no further fault."""
    events = seen.trace.noted(What.STRAY) or [
        *seen.trace.noted(What.RACE, What.READS_UNWRITTEN),
        *dict.fromkeys(seen.unwritten()),
    ]
    found = [
        (kind, _told(kind, lines_of([each]), KINDS[kind].cause, KINDS[kind].remedy))
        for each in events
        if (kind := _KINDS[each.what])
    ]
    for each in (each for each in compiled if each.severity == "fault"):
        found.append(
            (
                each.kind,
                _told(
                    each.kind,
                    each.lines,
                    each.summary,
                    each.cause,
                    each.remedy,
                    f"See {each.location}." * (not each.lines),
                ),
            )
        )
    return found


class Checks:
    def __init__(self, allowed: list[str]) -> None:
        try:
            self._allowed = parse("allow", allowed)
        except UsageError as error:
            raise pytest.UsageError(f"--normlab-{error}") from None
        self._launches = 0
        self._remarks: dict[str, None] = {}

    def _checked(self, item: pytest.Item) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        marked = [kind for marker in item.iter_markers("normlab_allow") for kind in marker.args]
        allowed = (*self._allowed, *parse("allow", marked))
        seen = _Seen(getattr(inspect.unwrap(getattr(item, "function", len)), "__code__", None))
        raised: BaseException | None = None
        with ExitStack() as stack:
            stack.enter_context(memory.holding("nan", prepare()))
            stack.enter_context(tracing(seen.trace, SECONDS_FOR_A_KERNEL))
            stack.enter_context(around(seen.note))
            analyses = stack.enter_context(analysis.watching(None))
            try:
                yield
            except (Exception, pytest.fail.Exception) as error:
                raised = error
        evidence = ProcessEvidence(
            tuple(dict.fromkeys(analyses.launches())), tuple(analyses.failed), tuple(analyses.donations)
        )
        faults = _faults(
            seen, script_findings.findings([evidence], script_findings.ScriptCase(item.nodeid, "compiled"))
        )
        remarks = [
            f"Allowed: {text.splitlines()[0].removeprefix('normlab: ')}"
            for kind, text in faults
            if kind in allowed
        ]
        item.user_properties.append((PROPERTY, [seen.launches, *remarks, *seen.trace.unchecked]))
        seen.frame = None
        if texts := [text for kind, text in faults if kind not in allowed]:
            raise pytest.fail.Exception("\n\n".join(texts), pytrace=False) from raised
        for link in chain(raised) if raised else ():
            if isinstance(link, CannotEmulate):
                pytest.skip(f"normlab: {link}")
        if raised:
            raise raised

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        return (yield from self._checked(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        return (yield from self._checked(item))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        noted: list[Any] = [
            value for name, value in report.user_properties if name == PROPERTY and report.when == "teardown"
        ]
        for launches, *remarks in noted:
            self._launches += launches
            self._remarks |= dict.fromkeys(remarks)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        where = "emulated on the CPU" if prepare() == "cpu" else "on the GPU"
        terminalreporter.write_line(f"normlab: {self._launches} eager Triton launches were watched, {where}.")
        for remark in list(self._remarks)[:MOST_LISTED]:
            terminalreporter.write_line(f"normlab: {remark}")
        if more := len(list(self._remarks)[MOST_LISTED:]):
            terminalreporter.write_line(f"normlab: and {more} more such remarks.")
