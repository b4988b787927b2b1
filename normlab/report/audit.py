"""Puts what the search in a model found into words."""

from dataclasses import replace

from normlab.core.cases import NO_DROPOUT, PLAIN_ATTENTION
from normlab.core.cures import cure_named
from normlab.core.finding import Finding, listed
from normlab.core.measurement import Measurement, Reason
from normlab.core.profile import Outline
from normlab.core.tracing import Line
from normlab.engine.compiled import newly_overwritten
from normlab.engine.model import Harm, ModelFault, ModelSearch, launching_modules
from normlab.report import dropped, notes, overwriting, raising
from normlab.report.kinds import KEEP_OUT, KINDS, compiled_words
from normlab.report.symptoms import places, symptom

MOST_LINES = 5
_KEEP_OUT = "m.forward = torch.compiler.disable(m.forward)"


def workaround(paths: tuple[str, ...], outline: Outline) -> str | None:
    """One line of Python, for a variable called `model`."""
    if "" in paths:
        return None
    kind = outline.modules[paths[0]].kind
    if len(paths) > 1 and set(paths) == {
        path for path, module in outline.modules.items() if module.kind == kind
    }:
        return f'for m in [m for m in model.modules() if type(m).__name__ == "{kind}"]: {_KEEP_OUT}'
    return f"for m in map(model.get_submodule, {list(paths)!r}): {_KEEP_OUT}"


def _placed(finding: Finding, paths: tuple[str, ...], direction: str, outline: Outline) -> Finding:
    first = outline.modules[paths[0]]
    if not first.path:
        where = f"It is in the {direction} of the model itself: none of its modules fails alone."
    else:
        does = "that differs" if finding.kind == "differs" else "at fault"
        where = f"The first module {does} is {first.path} ({first.kind}), in its {direction}."
        where += f" It is the same in {listed(paths[1:], 8)}." if paths[1:] else ""
    return replace(
        finding,
        summary=f"{where} {finding.summary}",
        location=finding.location or first.location,
        case=finding.case.but(part=first.path or None),
        module=first.path,
        modules=paths,
        workaround=workaround(paths, outline) if finding.case.mode != "eager" else None,
    )


def _in_eager(fault: ModelFault, search: ModelSearch) -> Finding:
    kind = KINDS["unwritten-memory" if fault.shown.having("unwritten") else "unexplained"]
    if kind.name == "unexplained":
        cause = "The model gives NaN or infinity without being compiled, as when fp16 overflows."
        kind = replace(kind, cause=cause, remedy="Look at that module's inputs, with normlab.check(finding).")
    return Finding.of(kind, symptom(fault.shown), fault.shown.case)


def _differs(fault: ModelFault, search: ModelSearch) -> Finding:
    unlike = [
        f"Its {name} is {own}, and the reference's is {other}." if own else f"Its {name} has other values."
        for name, own, other in fault.shown.evidence.unlike[:3]
    ]
    launches = listed(fault.shown.evidence.launches, 4)
    told = [symptom(fault.shown), *unlike, f"It launches {launches}." * bool(launches)]
    return Finding.of(KINDS["differs"], " ".join(filter(None, told)), fault.shown.case)


def _lost_launch(fault: ModelFault, search: ModelSearch) -> Finding:
    whole, in_eager = search.pair(fault.shown)
    theirs = replace(whole, evidence=replace(whole.evidence, analysed=fault.launches))
    finding = dropped.kernel_dropped([(theirs, in_eager)])[0]
    return replace(finding, summary=f"{symptom(whole)} {finding.summary}")


def _lost_weight(fault: ModelFault, search: ModelSearch) -> Finding:
    case, changed = fault.shown.case, newly_overwritten(search.pair(fault.shown))
    return overwriting.finding_of(changed, fault.donations, f"With {case}", case)


def _lines(operators: tuple[Line, ...], location: str) -> tuple[Line, ...]:
    """The two that bound them come first. `location` is for those within torch's own modules."""
    by_line: dict[tuple[str, str], list[str]] = {}
    for each in (*operators[:1], *operators[-1:], *operators[1:-1]):
        by_line.setdefault((each.location or location, each.code), []).append(each.why)
    alone = "when compiled alone" if len(operators) == 1 else "when compiled with the others"
    return tuple(Line(*place, f"{listed(names, 4)}: wrong {alone}") for place, names in by_line.items())[
        :MOST_LINES
    ]


def _miscompiled(fault: ModelFault, search: ModelSearch) -> Finding:
    shown, kind, names = fault.shown, KINDS["miscompiled"], [each.why for each in fault.operators]
    module = search.outline.modules[fault.paths[0]]
    is_own_backend = fault.stage == "inductor" and shown.case.usage.own_compile
    stage = search.outline.backend if is_own_backend else fault.stage or ""
    kind = replace(kind, remedy=f"{cure_named(fault.cure).advice if fault.cure else KEEP_OUT} {kind.remedy}")
    told = [symptom(shown), places(shown), compiled_words(stage, fault.cure)]
    if names:
        span = names[0] if len(names) == 1 else f"the {len(names)} operators from {names[0]} to {names[-1]}"
        told.append(f"It is enough to compile {span}.")
    own = {kernel for kernel, path in search.outline.launches if path == module.path}
    lines = _lines(fault.operators, module.location or "")
    kernels = [each for each in shown.evidence.analysed if each.kernel in own]
    told += [f"The module launches {listed(each.kernel for each in kernels)}."] * bool(kernels)
    location = kernels[0].definition if kernels else lines[0].location if lines else None
    finding = Finding.of(kind, " ".join(filter(None, told)), shown.case, location)
    return replace(finding, stage=stage, lines=lines)


_WORDS = {
    Harm.IN_EAGER: _in_eager,
    Harm.DIFFERS: _differs,
    Harm.LOST_LAUNCH: _lost_launch,
    Harm.LOST_WEIGHT: _lost_weight,
    Harm.MISCOMPILED: _miscompiled,
}


def _confirmation(without: Measurement | None, search: ModelSearch) -> str:
    if without is None:
        return ""
    if search.is_spoiled(without):
        return "With that kept out of the compiler the model is still wrong, so there is another fault."
    if not without.ran:
        return f"With that kept out of the compiler the model gave no result: {without.first.detail}."
    return "With that kept out of the compiler, the model is right again."


def _failed_analyses(measured: list[Measurement], search: ModelSearch) -> list[Finding]:
    """Those that lost nothing here. A kernel that is dropped in another mode has its finding already."""
    found, pairs = (
        [],
        [search.pair(each) for each in measured if each.evidence.analysis_failures or each.faulty],
    )
    for finding in dropped.analysis_failed(pairs):
        whole, in_eager = next(pair for pair in pairs if pair[0].case == finding.case)
        launches = [each for each in whole.evidence.analysed if each.location == finding.location]
        paths = tuple(launching_modules(launches, whole, search.outline))
        direction = "forward" if launches[0].kernel in in_eager.evidence.forward_launches else "backward"
        found.append(_placed(finding, paths, direction, search.outline) if paths and paths[0] else finding)
    return found


def _rounding(measurement: Measurement) -> list[Finding]:
    """The answer to "bug or rounding?" for a case that has no fault."""
    tensors = {
        name: each for name, each in measurement.tensors.items() if each.error_ratio and each.elements > 1
    }
    if not tensors:
        return []
    name, worst = max(tensors.items(), key=lambda pair: pair[1].excess)
    summary = (
        f"In mode {measurement.case.mode}, all {len(measurement.tensors)} tensors lie within what rounding "
        f"explains. The nearest to its limit is {name}, at {worst.excess:.0%} of it."
    )
    return [Finding.of(replace(notes.ROUNDING, remedy="None is needed."), summary, measurement.case)]


def findings(search: ModelSearch) -> list[Finding]:
    found = []
    for fault in search.faults:
        finding = _placed(_WORDS[fault.harm](fault, search), fault.paths, fault.direction, search.outline)
        found.append(
            replace(finding, summary=f"{finding.summary} {_confirmation(fault.without, search)}".strip())
        )
    compiled = [
        each for each in search.asked[1:] if not (search.repeats_replay and each.case.mode == "replay")
    ]
    found += _failed_analyses(compiled + search.probes, search) + raising.compile_errors(
        compiled + search.probes
    )
    sound = [each for each in compiled or search.asked if not search.is_spoiled(each)]
    is_hidden = any(each.without is None or each.harm == Harm.MISCOMPILED for each in search.faults)
    return found + [note for each in sound if not is_hidden for note in _rounding(each)][:1]


def with_verdicts_of_parts(measurement: Measurement, search: ModelSearch) -> Measurement:
    """A tensor that is too noisy in the whole model has been judged if its module's has, or its gradient."""
    parts = [each for each in search.parts if each.ran and not each.faulty]
    judged = {f"{each.case.part}.{name}" for each in parts for name in each.having("ok")}
    judged |= set(measurement.having("ok"))
    is_owned = {name.removesuffix(".grad") for name in measurement.gradients if not name.startswith("input.")}
    has_parts = any(each.having("ok") for each in parts)
    changed = {
        name: replace(measurement.tensors[name], reason=Reason.IN_PARTS)
        for name in measurement.because(Reason.WEAK)
        if {name, f"{name}.grad"} & judged or (has_parts and name.removesuffix(".grad") not in is_owned)
    }
    return replace(measurement, tensors=measurement.tensors | changed)


def _compiled_share(whole: Measurement, outline: Outline) -> tuple[str, list[str]]:
    """In words, and the kernels with a launch that stayed out of the compiler."""
    evidence, called = whole.evidence, outline.modules.keys()
    modules = len(called - set(evidence.uncompiled_modules)) if evidence.graphs else 0
    traced, launches, outside = {each.kernel for each in evidence.analysed}, 0, list[str]()
    for kernel in dict.fromkeys(name for name, _ in outline.launches):
        count = sum(name == kernel for name, _ in outline.launches)
        direct = evidence.direct_launches.count(kernel) if evidence.lowered else 0
        compiled = max(count - direct, 0) * (kernel in traced)
        launches, outside = launches + compiled, outside + [kernel] * (compiled < count)
    words = f"{modules} of {len(called)} modules"
    return words + f" and {launches} of {len(outline.launches)} Triton launches" * bool(
        outline.launches
    ), outside


def _first_compiled(search: ModelSearch) -> Measurement | None:
    return next((each for each in search.asked[1:] if each.ran), None)


def scope(search: ModelSearch) -> str:
    """How much was compiled, which belongs in the verdict."""
    whole = _first_compiled(search)
    return f"{_compiled_share(whole, search.outline)[0]} were compiled." if whole else ""


def tried(search: ModelSearch) -> str:
    lifted = search.outline.lifted
    ways = [each.case.input_text.removeprefix("example, ") for each in search.probes if each.ran]
    told = ["The step ran three times in a row."] * search.outline.is_a_whole_step
    told += [f"Also compiled: {'; '.join(ways)}."] * bool(ways)
    told += [f"The reference ran without the patches to {listed(lifted, 4)}."] * bool(lifted)
    judged = {each.case.part for each in search.parts if each.ran}
    return " ".join(
        told + [f"{len(judged)} modules were also judged alone, on their own inputs."] * bool(judged)
    )


def _gaps_in_compiling(whole: Measurement, search: ModelSearch) -> list[str]:
    outline, gaps = search.outline, []
    if outside := _compiled_share(whole, outline)[1]:
        why = "".join(f" ({each})" for each in whole.evidence.graph_breaks[:1])
        gaps.append(
            f"Launches of {listed(outside, 6)} never reached the compiler{why}, so this is no evidence that "
            "compiling them is safe."
        )
    if outline.compiles_modules and set(outline.modules) - {"", *outline.compiled_by_itself}:
        gaps.append("The model compiles some of its own modules, so only those were compiled.")
    if search.repeats_replay:
        gaps.append("Replay would build the same program as mode compiled, so it has that run's rows.")
    if outline.is_random:
        gaps.append("The model draws random numbers, so it was compiled with Inductor's fallback_random.")
    for probe in search.probes:
        if unjudged := probe.having("raised", "skipped") if not probe.ran else probe.because(Reason.WEAK):
            why = probe.tensors[unjudged[0]].detail.rstrip(".")
            gaps.append(f"With {probe.case}, no verdict was reached on {listed(unjudged, 3)}: {why}.")
    if not any(each.case.input.sizes for each in search.probes):
        gaps.append("No second batch shape was tried, so no size was dynamic.")
    return gaps


def gaps(search: ModelSearch, has_gpu: bool) -> list[str]:
    outline, base, whole = search.outline, search.base, _first_compiled(search)
    steadied = {each.case.steadied for each in search.asked}
    unsure = listed(
        (each.case.part or "" for each in search.parts if each.having("raised") or each.because(Reason.WEAK)),
        3,
    )
    shared = [kernel for kernel in outline.reference_kernels if kernel in dict(outline.launches)]
    told = {
        "Another fault may lie behind those that were found. Fix them first.": search.is_unfinished,
        "Fused attention drew other dropout masks, so the math backend stood in.": PLAIN_ATTENTION
        in steadied,
        "Dropout was set to 0, to tell the fault from other masks.": NO_DROPOUT in steadied,
        f"Alone, {unsure} got no verdict on some tensor.": unsure,
        f"Alone, {listed(search.regrouped, 3)} gave something quite unlike the reference's, but the module "
        "around it agrees.": search.regrouped,
        f"The reference launches {listed(shared, 4)} too, so a fault there would not show.": shared,
        "It ran as one rank, which exchanged no gradients.": outline.is_parallel,
        "The model is on the CPU, so it ran there and not on the GPU.": outline.device == "cpu" and has_gpu,
        "Nothing in the model requires a gradient, so none was judged.": base.with_gradients
        and search.asked[0].ran
        and not search.asked[0].gradients,
        "Gradients were turned off around the call, so none was judged.": base.usage.no_grad,
        "A fault that eager has too shows only as NaN or as unwritten memory.": not base.baseline,
    }
    found = _gaps_in_compiling(whole, search) if whole else []
    return found + [sentence for sentence, applies in told.items() if applies]
