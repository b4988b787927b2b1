"""`check`: chooses the cases of one target, has them searched, and reports."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from normlab.core.cases import MODEL, REFERENCE, REPORT_SHAPE, SIXTEEN_BITS, Case
from normlab.core.errors import UsageError
from normlab.core.finding import Finding, listed
from normlab.core.measurement import Measurement, Reason
from normlab.core.modes import DEFAULT_MODES
from normlab.core.profile import Layer
from normlab.core.variety import AXES, Search
from normlab.engine import kinds
from normlab.engine.examples import ExampleLab
from normlab.engine.lab import Lab
from normlab.engine.norm import convention
from normlab.engine.norm.kinds import RULES
from normlab.engine.norm.lab import NormLab
from normlab.engine.searching import Outcome, search
from normlab.params.parameters import MAX_CASES, cases, parse
from normlab.params.values import AUTO
from normlab.report import searched
from normlab.report.findings import findings, with_allowed
from normlab.report.progress import progress
from normlab.report.results import Results
from normlab.report.script import with_script
from normlab.session.limits import can_share_device
from normlab.session.session import DEFAULT_TIMEOUT, shared_session
from normlab.studies.fidelity import refuse_another_program
from normlab.studies.judging import environment, on_layer, within_limit
from normlab.worker.jobs import Describe, ImportTarget, ListExamples, ListLayers, Rehearse


def _on_examples(plain: list[Case], reference: str, example: str | None, as_given: bool) -> list[Case]:
    session = shared_session()
    plain = [case.but(op=REFERENCE, reference=reference, example=example) for case in plain]
    session.notice_changes(plain)
    session.warm_up(ImportTarget(plain[0]))
    examples = session.remembered(ListExamples(plain[0]))
    if not as_given and any(each.dtype == "other" for each in examples):
        raise UsageError("dtypes: the example has no floating tensor to convert")
    chosen = [
        case.but(shape=each.shape, input=each.input, dtype=each.dtype if as_given else case.dtype)
        for case in plain
        for each in examples
    ]
    usage = chosen[0].usage
    session.prepare(chosen)
    if (
        usage.parameter_dtype
        and not usage.autocast
        and not session.remembered(Describe(chosen[0])).parameters
    ):
        raise UsageError("parameter_dtype: the example has no parameters and no vectors to convert")
    return chosen


def _on_module(found: Case, modes: Any, dtypes: Any, reference: Any, **settings: Any) -> list[Case]:
    """The module that an audit found at fault, on the inputs that it had there."""
    if found.op != MODEL:
        raise UsageError("only a finding of an audit can be checked; name the target itself")
    settings = {"seed": found.seed, "backward": found.backward} | settings
    plain = cases([found.target], modes, "fp32" if dtypes == AUTO else dtypes, **settings)
    plain = [case.but(part=found.part or "", baseline=found.baseline) for case in plain]
    return _on_examples(
        plain, parse("reference", reference) or found.baseline or found.target, found.example, dtypes == AUTO
    )


def _on_file(
    target: str, file: str, layer: str | None, op: str | None, dtypes: Any, **options: Any
) -> list[Case]:
    """Each layer keeps its own op and dtypes, unless others are named."""
    layers = shared_session().ask(ListLayers(file, layer))
    ops = list(dict.fromkeys(each.op for each in layers if each.op))
    if op is None and len(ops) > 1:
        raise UsageError(f"the input file has layers of {listed(ops)}; choose with --op or --layer")
    op = op or next(iter(ops), "layer_norm")

    def own_dtypes(layer: Layer) -> str:
        """A file is often in fp32 whatever its model runs in, so that gets all three."""
        return layer.dtype if layer.dtype in SIXTEEN_BITS else AUTO

    return within_limit(
        on_layer(case, file, each)
        for each in layers
        if each.op in (op, None) or op not in ops
        for case in cases([target], dtypes=own_dtypes(each) if dtypes == AUTO else dtypes, op=op, **options)
    )


def chosen_cases(
    target: Any,
    op: str | None = None,
    dtypes: Any = None,
    shape: Any = None,
    modes: Any = DEFAULT_MODES,
    reference: Any = None,
    example: Any = None,
    input_file: Any = None,
    layer: str | None = None,
    **settings: Any,
) -> list[Case]:
    if isinstance(target, Finding):
        return _on_module(target.case, modes, AUTO if dtypes is None else dtypes, reference, **settings)
    target, op = parse("target", target), op and parse("op", op)
    reference, example = parse("reference", reference), parse("example", example)
    file, layer = parse("input_file", input_file), parse("layer", layer)
    dtypes = AUTO if dtypes is None else parse("dtypes", dtypes)
    if not target:
        raise UsageError("name a target to check")
    if layer and not file:
        raise UsageError("layer names a layer of an input file; give --input too (input_file= in Python)")
    if bool(reference) != bool(example):
        raise UsageError("a reference and an example go together; give both")
    for_norms = {"op": op, "shape": shape, "eps": settings.get("eps"), "input_file": file}
    if reference and (given := [name for name, value in for_norms.items() if value]):
        raise UsageError(
            f"{listed(given)} can't be used with a reference, since the example says what to run"
        )
    if reference:
        plain = cases([target], modes, "fp32" if dtypes == AUTO else dtypes, **settings)
        chosen = _on_examples(plain, reference, example, as_given=dtypes == AUTO)
    elif file:
        chosen = _on_file(target, file, layer, op, dtypes, modes=modes, **settings)
    else:
        shape = REPORT_SHAPE if shape is None else shape
        chosen = cases([target], modes, dtypes, shape, op=op or "layer_norm", **settings)
    if len(chosen) > MAX_CASES:
        raise UsageError(f"more than {MAX_CASES} cases were asked for at once")
    return list(dict.fromkeys(chosen))


def _searched(
    chosen: list[Case], variety: Search, huge: bool, on_run: Callable[[], Any]
) -> tuple[Lab, Outcome]:
    lab = (ExampleLab if chosen[0].reference else NormLab)(shared_session(), chosen, variety, on_run)
    if all(each.because(Reason.NOT_APPLICABLE) for each in lab.run(case.in_eager() for case in chosen)):
        raise UsageError(lab.one(lab.given).first.detail)
    lab.settle()
    if not isinstance(lab, NormLab):
        return lab, search(lab, kinds.GENERAL)
    lab.is_huge, conventions = huge, convention.adopt_its_formula(lab)
    outcome = search(lab, RULES)
    return lab, replace(outcome, faults=conventions + outcome.faults)


def _without_a_launch(measurement: Measurement, kernels: tuple[str, ...]) -> Measurement:
    """What a fallback gets right says nothing of the kernel."""
    detail = f"right, but the target never launched {listed(kernels, 2)}, as behind a fallback to torch"
    idle = {
        name: replace(each, verdict="skipped", detail=detail, reason=Reason.NO_LAUNCH)
        for name, each in measurement.tensors.items()
        if each.verdict == "ok" or each.reason == Reason.NOT_COMPILED
    }
    return replace(measurement, tensors=measurement.tensors | idle)


def check(
    target: Any,
    op: str | None = None,
    dtypes: Any = None,
    shape: Any = None,
    modes: Any = DEFAULT_MODES,
    *,
    reference: Any = None,
    example: Any = None,
    allow: Any = (),
    input_file: Any = None,
    layer: str | None = None,
    huge: bool = False,
    vary: Any = AXES,
    sizes: Any = None,
    effort: int = 1,
    strict: bool = True,
    timeout: float = DEFAULT_TIMEOUT,
    **settings: Any,
) -> Results:
    """Judges one target, probes it for every known kind of fault, and names the causes.

    With a `reference` and an `example`, the target may be any function or module. Without them it is judged
    as a norm: by default a LayerNorm at 4x128x768, in three dtypes.
    """
    session, allowed, huge = shared_session(), parse("allow", allow), parse("huge", huge)
    variety = Search(parse("vary", vary), parse("sizes", sizes), parse("effort", effort))
    with session.time_limit(parse("timeout", timeout)):
        if variety.axes:
            session.notice_changes([])  # an edit would stop them again
            session.expect_many_cases()
        chosen = chosen_cases(
            target, op, dtypes, shape, modes, reference, example, input_file, layer, **settings
        )
        if huge and chosen[0].reference:
            raise UsageError("huge can't be used with a reference, since the example says what to run")
        if huge and not session.has_gpu:
            raise UsageError("huge: a case of over 2^31 elements needs a GPU")
        session.prepare(chosen)
        if chosen[0].reference and "sizes" in variety.axes and can_share_device(chosen[0]):
            session.warm_up(Rehearse(chosen[0]))
        with progress(None, "probes", unit=" runs") as bar, session.looking_ahead():
            lab, outcome = _searched(chosen, variety, huge, bar.update)
            measurements = lab.run(chosen)
            found = findings(lab, outcome, lab.run(lab.requested))
        found = [with_script(each, session) if each.severity == "fault" else each for each in found]
        profile = lab.profile_of(lab.given)
        if profile.kernels and not any(lab.one(case.in_eager()).evidence.launches for case in chosen):
            measurements = [_without_a_launch(each, profile.kernels) for each in measurements]
        if lab.one(lab.given).is_right and not outcome.faults:  # a faulty kernel could harm this process
            refuse_another_program(session, lab.given, target, example, "target")
        doubted = {each.case for each in outcome.doubted}
        return Results(
            measurements,
            with_allowed(found, allowed),
            environment(),
            [each for case, each in lab.probes.items() if case not in doubted],
            call=profile.call,
            allowed=allowed,
            strict=parse("strict", strict),
            requires_gradients=profile.requires_gradients,
            further_gaps=searched.gaps(lab, outcome),
            tried=searched.tried(lab),
            trials=searched.trials(lab, outcome),
            unreached=searched.unreached(lab),
        )
