"""Runs a case's calls: in its mode, a few times, over changing poison."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from normlab.core.cases import IN_A_MODEL, OTHER_NUMBERS
from normlab.core.cures import NO_CACHES
from normlab.core.evidence import Evidence
from normlab.core.modes import CUDA_GRAPH_MODES
from normlab.core.tracing import What
from normlab.emulation import host_tensors
from normlab.emulation.checking import Trace, tracing
from normlab.hooks import autotuning, precision
from normlab.hooks.compiler import Compilation, compiling, with_caches_of_its_own
from normlab.hooks.curing import curing
from normlab.hooks.launching import around
from normlab.hooks.modules import noting_uncompiled
from normlab.hooks.windows import only_compiling
from normlab.judging.tensors import count_poisoned, is_poison, pieces
from normlab.subjects.neighbours import between_layers, with_layers
from normlab.subjects.op import Op
from normlab.worker.calling import Call, call_once
from normlab.worker.evidence import gather


@dataclass
class Run:
    shown: Call  # the one over the case's own memory, which the figures come from
    over_nan: list[Call]
    evidence: Evidence

    def follows_poison(self, name: str) -> int:
        tensors = [(call.results | call.extras).get(name) for call in (self.shown, *self.over_nan)]
        present = [tensor for tensor in tensors if tensor is not None]
        return count_poisoned(present[0], present[1:]) if len(present) == len(tensors) else 0


def run(op: Op, embedded: bool = False, compilation: Compilation | None = None) -> Run:
    """With `embedded`, the op lies between two other layers, whether or not its case asks for that.

    With a `compilation`, its function is compiled already.
    """
    embedded = embedded or op.case.usage.sequence == IN_A_MODEL
    case, compiled = op.case, op.case.mode != "eager"
    content: str | torch.Tensor = case.memory
    if case.memory == "freed result":
        content = next(iter(call_once(op.function, op, "nan").results.values()), "nan")
    with ExitStack() as stack:
        function = between_layers(op.function) if embedded else op.function
        function, options = stack.enter_context(curing(function, case.usage.cure))
        is_tuned = case.autotune and not case.usage.bounds_checked
        configs = {} if is_tuned else stack.enter_context(autotuning.one_config(case.usage.config or 0))
        is_wide = case.width > autotuning.LARGE_BLOCK // 2 and (case.input.sizes or not case.reference)
        if is_wide and not case.autotune and not compiled:
            stack.enter_context(around(autotuning.with_enough_warps))
        if compiled and case.usage.sequence == OTHER_NUMBERS and case.usage.cure != NO_CACHES:
            stack.enter_context(with_caches_of_its_own())
        if case.steadied:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        trace = (
            stack.enter_context(tracing(Trace(is_detailed=True))) if case.usage.bounds_checked else Trace()
        )
        operators = stack.enter_context(only_compiling(case.window)) if case.window else []
        if compilation is None:
            function, compilation = stack.enter_context(
                compiling(function, case.mode, case.usage.own_compile, **options)
            )
        function = with_layers(function, bool(op.written)) if embedded else function
        # A fresh eager case is the control for state that earlier calls leave behind.
        for earlier in op.earlier() if compiled or case.usage.sequence or not case.fresh else ():
            call_once(function, earlier, "nan")
        call = partial(call_once, function, op)
        _ = op.operands, op.upstream  # made before anything is watched

        # Launches are recorded in one call only, since a target's fastest path may step aside for that.
        with ExitStack() as watching:
            is_watched = (case.reference or case.baseline) and not compiled
            products = watching.enter_context(precision.watching_products()) if is_watched else set()
            if op.device == "cpu" and not compiled:
                watching.enter_context(host_tensors.following())
            first = recorded = call("nan", record=not compiled)
        tensors = first.results | first.extras
        has_poison = any(is_poison(piece).any() for tensor in tensors.values() for piece in pieces(tensor))
        done, uncompiled = Run(first, [first], Evidence()), set[str]()
        if first.results and (case.repeat or compiled or has_poison or case.memory != "poison"):
            with noting_uncompiled(op.modules if compiled and not case.part else {}) as uncompiled:
                done.shown = call(content, record=compiled)
            recorded = done.shown if compiled else first
        may_use_graphs = case.mode in CUDA_GRAPH_MODES or (case.usage.own_compile and op.device == "cuda")
        if may_use_graphs or (has_poison and any(map(done.follows_poison, tensors))):
            done.over_nan.append(call("nan"))
        done.evidence = replace(
            gather(recorded.launches, compilation, compiled),
            overwritten=tuple(
                dict.fromkeys(name for each in (*done.over_nan, done.shown) for name in each.overwritten)
            ),
            scratch=recorded.scratch,
            embedded=embedded,
            uncompiled_modules=tuple(uncompiled),
            operators=tuple(operators),
            configs=tuple((kernel, *taken) for kernel, taken in configs.items()),
            products=min({*products, op.products} - {""}, default=""),
            events=tuple(
                each for each in trace.events.values() if each.what not in (What.FACTOR, What.NARROW)
            ),
            gaps=tuple(trace.unchecked),
        )
    return done
