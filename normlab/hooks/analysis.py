"""Follows each Triton launch through the compiler: what torch takes it to write, and whether it stays.

torch analyses a launch twice, in AOTAutograd and in Inductor, and each removes it if nothing that it is
taken to write is read. Both know the launch by the index of its constant arguments.
"""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from unittest.mock import patch

from torch._guards import CompileContext
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor.ir import TensorBox, UserDefinedTritonKernel
from torch._inductor.virtualized import V
from torch.fx import Graph
from torch.fx.experimental import proxy_tensor
from triton.runtime.jit import JITFunction

from normlab.core.evidence import AnalysedLaunch, AnalysisFailure, Cause, Donation
from normlab.hooks import causes
from normlab.hooks.donation import buffer_name, donated_inputs
from normlab.hooks.liveness import launches_in, needed_launches
from normlab.hooks.replay import ANALYSIS, replaying


def _index_of(node: Any) -> int:
    return node.kwargs["constant_args_idx"]


@dataclass
class _Launch:
    """What is known so far of one launch."""

    call: causes.KernelCall
    taken_to_write: set[str]
    # Not the compile's id, which a reset of Dynamo gives out again.
    context: CompileContext | None = field(default_factory=CompileContext.try_get)
    trace: Any = field(default_factory=CompileContext.current_trace_id)  # it numbers the attempt
    failure: AnalysisFailure | None = None
    cause: Cause | None = None
    traced: bool = False  # AOTAutograd also runs the code once without making a graph
    needed: bool = False
    kept_by_aot: bool = False
    scheduled: bool = False
    generated: bool = False

    @property
    def removed_in(self) -> str | None:
        if self.scheduled:
            return None if self.generated else "inductor"
        return None if self.kept_by_aot else "aot_eager"

    @cached_property
    def definition(self) -> str:
        return causes.source_line(self.call.kernel)[0]

    def as_evidence(self) -> AnalysedLaunch:
        return AnalysedLaunch(
            kernel=self.call.kernel.fn.__name__,
            definition=self.definition,
            writes=tuple(sorted(self.call.written)),
            taken_to_write=tuple(sorted(self.taken_to_write)),
            needed=self.needed,
            generated=self.generated,
            removed_in=self.removed_in,
            failure=self.failure,
            cause=self.cause,
        )


@dataclass
class Analyses:
    lowered: list[str] = field(default_factory=list)  # the kernels that reached Inductor
    on_change: Callable[[], None] = lambda: None
    _launches: dict[int, _Launch] = field(default_factory=dict)
    _earlier: dict[AnalysedLaunch, None] = field(default_factory=dict)  # from before a reset of Dynamo
    failed: dict[AnalysedLaunch, None] = field(default_factory=dict)  # even if no graph came of it
    donations: dict[Donation, None] = field(default_factory=dict)

    def launches(self) -> tuple[AnalysedLaunch, ...]:
        """Dynamo may abandon a traced graph and try again. Only its last attempt counts."""
        traced = [launch for launch in list(self._launches.values()) if launch.traced or launch.scheduled]
        last = {launch.context: launch.trace for launch in traced}
        final = [launch for launch in traced if launch.trace == last[launch.context]]
        return (*self._earlier, *(launch.as_evidence() for launch in final))

    def release_indices(self) -> None:
        """A reset of Dynamo may number launches from 0 again."""
        self._earlier = dict.fromkeys(self.launches())
        self._launches = {}
        self.lowered = list(dict.fromkeys(self.lowered))

    def add_analysis(
        self, index: int, call: causes.KernelCall, written: set[str], errors: list[tuple[Any, str]]
    ) -> None:
        launch = self._launches.setdefault(index, _Launch(call, written))
        launch.taken_to_write &= written
        if errors and not launch.failure:
            error, log_line = errors[0]
            launch.failure = causes.describe(call.kernel, error, log_line)
            launch.cause = causes.cause_of_failure(call, error, launch.failure)
            self.failed[launch.as_evidence()] = None
            self.on_change()
        if not launch.cause and (missed := launch.call.written - written):
            launch.cause = causes.cause_of_miss(launch.call, missed)

    def _launch_at(self, node: Any) -> _Launch:
        return self._launches[_index_of(node)]

    def add_traced_graph(self, graph: Graph) -> None:
        # A graph that was exported earlier has launches that nothing here analysed.
        nodes: list[Any] = [node for node in launches_in(graph) if _index_of(node) in self._launches]
        if not nodes:
            return
        needed = needed_launches(graph, {node: self._launch_at(node).call.written for node in nodes})
        kept = needed_launches(graph, {node: set(node.kwargs["tensors_to_clone"]) for node in nodes})
        for node in nodes:
            launch = self._launch_at(node)
            launch.traced = True
            launch.needed |= node in needed
            launch.kept_by_aot |= node in kept
        self.on_change()

    def add_scheduled_graph(self, graph: Any) -> None:
        writers: dict[str | None, tuple[AnalysedLaunch, str]] = {}
        for operation in graph.operations:
            if isinstance(operation, UserDefinedTritonKernel):
                launch = self._launch_at(operation.fx_node)
                launch.scheduled = True
                launch.needed |= not launch.traced  # with no graph to go by
                launch.generated |= operation.get_operation_name() not in graph.removed_operations
                for argument in operation.kwargs:
                    if launch.failure or argument in launch.taken_to_write:
                        name = buffer_name(operation.kwargs[argument])
                        writers.setdefault(name, (launch.as_evidence(), argument))
        for name, is_parameter in donated_inputs(graph):
            shape = "x".join(map(str, graph.graph_inputs[name].get_size()))
            donation = Donation(shape, is_parameter, *writers.get(name, (None, "")))
            # An activation that the kernel really writes is its scratch space, in eager too.
            if is_parameter or not donation.launch or donation.argument not in donation.launch.writes:
                self.donations[donation] = None
        self.on_change()


def _kernel_call(kernel: Any, arguments: dict[str, Any], descriptors: dict[str, Any]) -> causes.KernelCall:
    """Like torch, it takes an autotuner's first configuration."""
    tuned = kernel.configs[0].kwargs if getattr(kernel, "configs", None) else {}
    while not isinstance(kernel, JITFunction):
        kernel = kernel.fn
    return causes.KernelCall(kernel, arguments | tuned, descriptors)


def _written(result: Any) -> set[str]:
    return set(result) if isinstance(result, list) else {write.name for write in result.read_writes.writes}


def installed_fallback() -> str:
    """Asks the installed analysis about something that is no kernel, and sees what it falls back on."""
    logging.disable(logging.WARNING)
    try:
        result = getattr(triton_kernel_wrap, ANALYSIS)(None, {"out": TensorBox.__new__(TensorBox)}, {})
    finally:
        logging.disable(logging.NOTSET)
    return "new" if _written(result) else "old"


@contextmanager
def _watching_analyses(analyses: Analyses) -> Iterator[None]:
    analyse, look_up = getattr(triton_kernel_wrap, ANALYSIS), triton_kernel_wrap.get_mutated_tensors
    looked_up: list[int] = []
    one_at_a_time = threading.RLock()  # a backward may compile in one thread while another thread compiles

    def look_up_and_note(kernel_idx: int, constant_args_idx: int, *rest: Any) -> Any:
        with one_at_a_time:
            looked_up.append(constant_args_idx)
            try:
                return look_up(kernel_idx, constant_args_idx, *rest)
            finally:
                looked_up.pop()

    def analyse_and_note(kernel: Any, arguments: dict[str, Any], descriptors: dict[str, Any]) -> Any:
        errors = []

        def note_error(message: str, *_: Any, exc_info: bool = False, **__: Any) -> None:
            if exc_info:
                errors.append((sys.exception(), message))

        # Not a filter on the log: a target that silences the log must not hide the failure.
        with one_at_a_time, patch.object(triton_kernel_wrap.log, "warning", note_error):
            result = analyse(kernel, arguments, descriptors)
            index = looked_up[-1] if looked_up else None
        call = _kernel_call(kernel, arguments, descriptors)
        if index is None:
            index = _index_of(V.graph.current_node)
            analyses.lowered.append(call.kernel.fn.__name__)
        analyses.add_analysis(index, call, _written(result), errors)
        return result

    with (
        patch.object(triton_kernel_wrap, ANALYSIS, analyse_and_note),
        patch.object(triton_kernel_wrap, "get_mutated_tensors", look_up_and_note),
    ):
        yield


@contextmanager
def watching(fallback: str | None) -> Iterator[Analyses]:
    """`fallback` is "old" or "new" for a replay, or None for torch as installed."""
    from torch._inductor.scheduler import Scheduler  # slow to import, and an eager check has no use for it

    analyses = Analyses()
    trace, eliminate = proxy_tensor.dispatch_trace, Scheduler.dead_node_elimination
    reset_table = triton_kernel_wrap.KernelSideTable.reset_table

    def note_and_reset(table: Any) -> None:
        analyses.release_indices()
        reset_table(table)

    def trace_and_note(*args: Any, **kwargs: Any) -> Any:
        module = trace(*args, **kwargs)
        analyses.add_traced_graph(module.graph)
        return module

    def eliminate_and_note(scheduler: Scheduler) -> None:
        eliminate(scheduler)
        analyses.add_scheduled_graph(V.graph)

    with ExitStack() as stack:
        if fallback:
            stack.enter_context(replaying(fallback))
        stack.enter_context(_watching_analyses(analyses))
        stack.enter_context(patch.object(proxy_tensor, "dispatch_trace", trace_and_note))
        stack.enter_context(patch.object(Scheduler, "dead_node_elimination", eliminate_and_note))
        stack.enter_context(patch.object(triton_kernel_wrap.KernelSideTable, "reset_table", note_and_reset))
        yield analyses
