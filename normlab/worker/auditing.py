"""Measures a model, or some of its modules, against their own eager runs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from normlab.core.cases import Case
from normlab.core.evidence import Evidence
from normlab.core.finding import listed
from normlab.core.measurement import Comparison, Measurement, Reason, Role
from normlab.hooks import modules
from normlab.hooks.compiler import Compilation, compiling
from normlab.hooks.curing import curing
from normlab.hooks.launches import Launches, recording
from normlab.judging.tensors import count_poisoned
from normlab.subjects.model.unit import Unit
from normlab.subjects.model.whole import parts_of
from normlab.subjects.op import Tensors
from normlab.worker import memory
from normlab.worker.baseline import Baseline
from normlab.worker.calling import MISSING
from normlab.worker.evidence import gather
from normlab.worker.failures import failure
from normlab.worker.measuring import marked_uncompiled

SENSITIVE = 3.0  # a limit that nudges have raised this far is worth a word


def _unwritten(comparison: Comparison, count: int) -> Comparison:
    detail = f"{count} of {comparison.elements} elements follow what memory held, and are NaN if it held NaN"
    return replace(comparison, verdict="unwritten", detail=detail, unwritten=count) if count else comparison


def _with_roles(tensors: dict[str, Comparison], baseline: Baseline) -> dict[str, Comparison]:
    return {name: replace(each, role=baseline.roles[name]) for name, each in tensors.items()}


def _in_eager(baseline: Baseline) -> dict[str, Comparison]:
    """Eager has no limit to be held to, but it must give numbers."""
    tensors = {}
    for name, noise in baseline.noise.items():
        comparison = noise.compare(noise.eager)
        if nan := int(noise.eager.isnan().sum()):
            detail = f"{nan} of {comparison.elements} elements are NaN"
            comparison = replace(comparison, verdict="wrong", detail=detail, nan=nan)
        tensors[name] = _unwritten(comparison, baseline.unwritten.get(name, 0))
    return _with_roles(tensors, baseline)


def _against(baseline: Baseline, over_nan: Tensors, over_number: Tensors) -> dict[str, Comparison]:
    def compared(name: str) -> Comparison:
        noise = baseline.noise[name]
        if name not in over_number or name not in over_nan:
            if baseline.roles[name] == Role.GRADIENT:
                return MISSING if noise.eager.any() else Comparison("ok")
            return Comparison("wrong", "it is missing from the result", reason=Reason.MALFORMED)
        if over_number[name].shape != noise.eager.shape:
            return Comparison(
                "wrong", f"wrong shape: {list(over_number[name].shape)}", reason=Reason.MALFORMED
            )
        is_same = torch.equal(over_nan[name], over_number[name])
        both = [
            noise.compare(tensors[name])
            for tensors in ([over_number] if is_same else [over_number, over_nan])
        ]
        if not is_same and (count := count_poisoned(over_number[name], [over_nan[name]])):
            return _unwritten(both[0], count)
        return max(both, key=lambda each: (each.verdict == "wrong", each.excess))

    return _with_roles({name: compared(name) for name in baseline.noise}, baseline)


def _gaps(tensors: dict[str, Comparison], baseline: Baseline) -> list[str]:
    passed = {name: each for name, each in tensors.items() if each.verdict == "ok" and each.error_rms}
    gaps = list(baseline.gaps)
    strict = {name: baseline.noise[name].limits(with_nudges=False)[0] for name in passed}
    sensitive = [name for name, each in passed.items() if (each.error_rms or 0) > SENSITIVE * strict[name]]
    if sensitive and not baseline.gaps:
        gaps.append(
            f"Compiling moves {listed(sensitive, 3)} far more than eager's own error, but so does "
            "moving the weights "
            "by one rounding, as where a router has a near tie. A fault of that size would not show."
        )
    return gaps


def _run_compiled(
    function: Callable[..., Any], baseline: Baseline
) -> tuple[dict[str, Comparison], Launches, tuple[str, ...]]:
    """Its verdicts, its launches, and the tensors that it wrote over."""
    unit = baseline.unit
    with memory.holding("nan", unit.device):
        torch.compiler.cudagraph_mark_step_begin()
        over_nan = {name: tensor.clone() for name, tensor in baseline.judged(unit.step(function)).items()}
    with recording() as launches, memory.holding("poison", unit.device):
        torch.compiler.cudagraph_mark_step_begin()
        results = unit.step(function, between_passes=launches.begin_backward)
    return _against(baseline, over_nan, baseline.judged(results)), launches, baseline.overwritten_in(results)


@contextmanager
def _kept_out(whole: Unit, paths: tuple[str, ...]) -> Iterator[None]:
    """The workaround that a finding prints."""
    with ExitStack() as stack:
        for module in (whole.modules[path] for path in paths):
            own = vars(module).get("forward")
            stack.callback(setattr, module, "forward", own) if own else stack.callback(
                delattr, module, "forward"
            )
            module.forward = torch.compiler.disable(module.forward)
        yield


def measure(case: Case, whole: Unit, baseline: Baseline) -> Measurement:
    if case.mode == "eager":
        evidence = gather(baseline.launches, Compilation(), compiled=False)
        evidence = replace(evidence, overwritten=baseline.overwritten, gaps=tuple(baseline.gaps))
        return Measurement(case, _in_eager(baseline), evidence)
    with ExitStack() as stack:
        stack.enter_context(_kept_out(whole, case.excluded))
        stack.enter_context(modules.settings_for_models(whole.device))
        function, options = stack.enter_context(curing(baseline.unit.function, case.usage.cure))
        function, compilation = stack.enter_context(compiling(function, case.mode, **options))
        tensors, launches, overwritten = _run_compiled(function, baseline)
        evidence = gather(launches, compilation, compiled=True)
        evidence = replace(evidence, overwritten=overwritten, gaps=tuple(_gaps(tensors, baseline)))
    return Measurement(case, marked_uncompiled(tensors, evidence), evidence)


def _call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def measure_parts(case: Case, whole: Unit, paths: tuple[str, ...]) -> list[Measurement]:
    """Through one compiled function, so that identical modules compile once. They carry no evidence."""
    with torch.compiler.set_stance("force_eager"), memory.holding("poison", whole.device):
        parts = parts_of(whole, paths)
    measurements = []
    with ExitStack() as stack:
        stack.enter_context(_kept_out(whole, case.excluded))
        stack.enter_context(modules.settings_for_models(whole.device, many_modules=True))
        static = {} if case.mode in ("eager", "dynamic") else {"dynamic": False}
        call, _ = stack.enter_context(compiling(_call, case.mode, **static))
        for path in [path for path in paths if path in parts]:
            unit = parts.pop(path)
            try:
                if any(tensor.isnan().any() for tensor in unit.named_arguments(unit.arguments).values()):
                    tensors = {case.output: Comparison("skipped", "its input is NaN already")}
                else:
                    with torch.compiler.set_stance("force_eager"):
                        baseline = Baseline(unit)
                    function = partial(call, unit.function)
                    tensors = (
                        _in_eager(baseline) if case.mode == "eager" else _run_compiled(function, baseline)[0]
                    )
            except Exception as error:
                tensors = {case.output: failure(error)}
            nothing = {case.output: Comparison("skipped", "it gives no tensor")}
            measurements.append(Measurement(case.but(part=path), tensors or nothing, Evidence()))
    return measurements
