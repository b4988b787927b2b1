"""The search in a model: run it in each way, find the smallest module that fails, and confirm that."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum

from normlab.core.cases import NO_DROPOUT, PLAIN_ATTENTION, SECOND_SHAPE, Case
from normlab.core.errors import JobFailed, NotApplicable
from normlab.core.evidence import AnalysedLaunch, Donation
from normlab.core.measurement import Measurement, Reason, Role
from normlab.core.profile import Outline
from normlab.core.tracing import Line
from normlab.engine import compiled
from normlab.session.session import Session
from normlab.worker.jobs import CaseJob, Measure, MeasureParts, Resize

MOST_ROUNDS = 3
MOST_SHARES = 4  # into which the modules are split
MOST_DISMISSED = 4  # modules that fail among the others, and not alone
REGROUPED = 0.25  # a module this far from the reference's, in a parent that agrees, has another job
OTHER_MASKS = "it differs with dropout and is right without, as other masks would, and so would a fault"


class Harm(StrEnum):
    IN_EAGER = "in eager"
    DIFFERS = "differs"
    LOST_LAUNCH = "lost launch"
    LOST_WEIGHT = "lost weight"
    MISCOMPILED = "miscompiled"


@dataclass(frozen=True)
class ModelFault:
    harm: Harm
    shown: Measurement  # of the module alone where that fails too, and otherwise of the whole
    paths: tuple[str, ...]  # the first module at fault, and its like
    direction: str
    launches: tuple[AnalysedLaunch, ...] = ()
    donations: tuple[Donation, ...] = ()
    stage: str | None = None
    cure: str | None = None
    operators: tuple[Line, ...] = ()  # the fewest that go wrong when only they are compiled
    without: Measurement | None = None  # the whole, with those modules kept out of the compiler


def _pattern(path: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "N", path)


def _direction(measurement: Measurement) -> str:
    """A whole step writes its parameters after its backward."""
    roles = {measurement.tensors[name].role for name in measurement.faulty if " in step " not in name}
    return "backward" if Role.GRADIENT in roles and Role.OUTPUT not in roles else "forward"


def _is_forward_right(measurement: Measurement) -> bool:
    outputs = [
        each
        for name, each in measurement.tensors.items()
        if each.role == Role.OUTPUT and " in step " not in name
    ]
    return bool(outputs) and all(each.verdict == "ok" for each in outputs)


def launching_modules(launches: Iterable[AnalysedLaunch], whole: Measurement, outline: Outline) -> list[str]:
    """The modules that make these launches, in eager's order. Empty where the evidence can't tell."""
    launches, excluded = list(launches), whole.case.excluded
    in_eager = [(kernel, path) for kernel, path in outline.launches if not outline.is_within(path, excluded)]
    chosen: set[str] = set()
    for kernel in {launch.kernel for launch in launches}:
        analysed = [launch for launch in whole.evidence.analysed if launch.kernel == kernel]
        paths = [path for name, path in in_eager if name == kernel]
        if len(analysed) == len(paths) and whole.evidence.graphs == 1:  # one graph keeps eager's order
            chosen |= {path for path, launch in zip(paths, analysed, strict=True) if launch in launches}
        elif all(launch in launches for launch in analysed):
            chosen |= set(paths)
        else:
            return []
    return [path for path in outline.modules if path in chosen]


@dataclass
class ModelSearch:
    session: Session
    base: Case  # in eager
    outline: Outline
    announce: Callable[[str], None]
    asked: list[Measurement] = field(default_factory=list)
    probes: list[Measurement] = field(default_factory=list)  # in inference, and at a second shape
    parts: list[Measurement] = field(default_factory=list)
    faults: list[ModelFault] = field(default_factory=list)
    regrouped: list[str] = field(default_factory=list)
    is_unfinished: bool = False  # another fault may lie behind these
    repeats_replay: bool = False

    def pair(self, measurement: Measurement) -> compiled.Pair:
        return measurement, self.session.measure(measurement.case.in_eager())

    def _is_wrong(self, measurement: Measurement) -> bool:
        if measurement.case.mode == "eager" or not measurement.faulty:
            return bool(measurement.faulty)
        return bool(compiled.spoiled_by_compiling(self.pair(measurement)))

    def is_spoiled(self, whole: Measurement) -> bool:
        is_suspect = whole.evidence.overwritten or whole.evidence.donations
        return self._is_wrong(whole) or bool(is_suspect and compiled.loses_a_weight(self.pair(whole)))

    def steadily(self, case: Case) -> Measurement:
        """Other dropout masks are no fault, but look like one. A forward that matches has eager's."""
        untouched = self.session.measure(case)
        has_evidence = untouched.having("unwritten", "crashed") or any(
            each.dropped for each in untouched.evidence.analysed
        )
        is_compared = case.mode != "eager" or case.baseline
        if not (self.outline.is_random and is_compared and untouched.faulty) or has_evidence:
            return untouched
        self.announce("running again, to tell other dropout masks from a fault")
        plain = (
            self.session.measure(case.but(steadied=PLAIN_ATTENTION)) if self.outline.attends else untouched
        )
        if plain.ran and not plain.faulty:  # attention's masks can move forward by less than rounding does
            return plain
        if matching := next(filter(_is_forward_right, (untouched, plain)), None):
            return matching
        steady = self.session.measure(case.but(steadied=NO_DROPOUT))
        if not steady.ran or steady.faulty:
            return steady if steady.ran else untouched
        return Measurement.without_result(case, "skipped", OTHER_MASKS)

    def _paths(self, case: Case, are_large: bool = False) -> tuple[str, ...]:
        """A large module is nearly the model again, and would cost as much."""
        outline = self.outline
        paths = [path for path in outline.modules if path and not outline.is_within(path, case.excluded)]
        paths = [path for path in paths if not case.usage.own_compile or path in outline.compiled_by_itself]
        is_large = {
            path: 2 * outline.size(path) > outline.size("") and outline.size(path) > 1 for path in paths
        }
        return tuple(path for path in paths if is_large[path] == are_large)

    def _part_jobs(self, case: Case, paths: tuple[str, ...]) -> list[CaseJob]:
        """For several workers. Like modules stay together, since they share a compile."""
        groups: dict[str, list[str]] = {}
        for path in paths:
            groups.setdefault(_pattern(path), []).append(path)
        shares: list[list[str]] = [[] for _ in range(min(MOST_SHARES, 1 + len(paths) // 16))]
        for group in sorted(groups.values(), key=lambda group: -sum(map(self.outline.size, group))):
            min(shares, key=lambda share: sum(map(self.outline.size, share))).extend(group)
        return [MeasureParts(case, tuple(share)) for share in shares if share]

    def _measured(self, job: CaseJob) -> list[Measurement]:
        assert isinstance(job, MeasureParts)
        try:
            return self.session.remembered(job)
        except (JobFailed, NotApplicable) as error:  # one of them took the worker down
            if len(job.paths) == 1:
                return [Measurement.without_result(job.case.but(part=job.paths[0]), "crashed", str(error))]
            halves = job.paths[::2], job.paths[1::2]
            return [each for half in halves for each in self._measured(replace(job, paths=half))]

    def _measure_parts(self, case: Case, paths: tuple[str, ...]) -> list[Measurement]:
        """Each gets the inputs that it had in eager, so that no error comes from an earlier one."""
        self.session.ahead(jobs := self._part_jobs(case, paths))
        found = {each.case.part: each for job in jobs for each in self._measured(job)}
        return [found[path] for path in paths if path in found]

    def _is_regrouped(self, part: Measurement, judged: dict[str, Measurement]) -> bool:
        """Such as an activation that has moved into the layer before it."""
        parent = self.outline.modules[part.case.part or ""].caller
        while parent and not (parent in judged and judged[parent].ran):
            parent = self.outline.modules[parent].caller
        rows = [part.tensors[name] for name in part.faulty]
        is_gross = any(
            not each.true_rms or (each.error_rms or 0) > REGROUPED * each.true_rms for each in rows
        )
        is_compared = part.case.baseline and part.case.mode == "eager"
        return bool(is_compared and is_gross and not judged[parent or ""].faulty)

    def _smallest_failing(
        self, whole: Measurement, are_large: bool
    ) -> tuple[Measurement, tuple[str, ...]] | None:
        """The first with no failing module within it, and its like in other layers that fail too."""
        self.announce("judging each module on its own inputs")
        parts = self._measure_parts(whole.case, self._paths(whole.case, are_large))
        self.parts += parts
        # In 16 bits, rounding may hide what another eps does.
        unlike = tuple(each.case.part or "" for each in parts if each.evidence.unlike and not each.faulty)
        wider = self._measure_parts(whole.case.but(parameter_dtype="fp32"), unlike)
        parts = list(
            {each.case.part: each for each in (*parts, *(each for each in wider if each.faulty))}.values()
        )
        judged = {each.case.part or "": each for each in (whole, *parts)}
        failing = [each.case.part or "" for each in parts if each.faulty]
        self.regrouped += [path for path in failing if self._is_regrouped(judged[path], judged)]
        failing = [path for path in failing if path not in self.regrouped]
        for _ in range(MOST_DISMISSED):
            inmost = [
                path
                for path in failing
                if not any(
                    self.outline.is_within(self.outline.modules[each].caller, (path,)) for each in failing
                )
            ]
            if not inmost:
                return None
            # An error travels forward through the outputs, and only then back through the gradients.
            first = min(inmost, key=lambda path: _direction(judged[path]) != "forward")
            alike = [path for path in inmost if _pattern(path) == _pattern(first)]
            alike = [
                path for path in alike if self.outline.modules[path].kind == self.outline.modules[first].kind
            ]
            if self._is_wrong(alone := self.steadily(judged[first].case)):
                return alone, (first, *(path for path in alike if path != first))
            failing = [path for path in failing if path not in alike]
        self.is_unfinished |= bool(failing)
        return None

    def _located(self, whole: Measurement) -> tuple[Measurement, tuple[str, ...]] | None:
        """A fault that no module shows by itself needs its surroundings, and so belongs to the model."""
        found = self._smallest_failing(whole, are_large=False)
        if found or not self._is_wrong(whole):
            return found
        return self._smallest_failing(whole, are_large=True) or (whole, ("",))

    def _lost_launches(self, whole: Measurement) -> list[ModelFault]:
        """One for each line of source at which some module first loses a launch."""
        pair = self.pair(whole)
        lost = compiled.dropped_launches(*pair)
        paths = launching_modules(lost, whole, self.outline) if lost else []
        by_line: dict[str, tuple[list[AnalysedLaunch], list[str]]] = {}
        for path in paths or (self._located(whole) or (whole, ("",)))[1] if lost else ():
            kernels = [
                kernel for kernel, owner in self.outline.launches if self.outline.is_within(owner, (path,))
            ]
            own = [
                launch for kernel in dict.fromkeys(kernels) for launch in lost if launch.kernel == kernel
            ] or lost
            by_line.setdefault(own[0].location, (own, []))[1].append(path)
        return [
            ModelFault(
                Harm.LOST_LAUNCH,
                whole,
                tuple(group),
                _direction(whole) if own[0].kernel in pair[1].evidence.forward_launches else "backward",
                launches=tuple(own),
            )
            for own, group in by_line.values()
        ]

    def _owner(self, tensor: str) -> str:
        """The innermost module that runs, of those on the path to a parameter."""
        while tensor not in self.outline.modules:
            tensor = tensor.rpartition(".")[0]
        return tensor

    def _lost_weights(self, whole: Measurement) -> list[ModelFault]:
        faults, pair = [], self.pair(whole)
        for donations in (
            compiled.by_place(whole.evidence.donations) or [[]] if compiled.loses_a_weight(pair) else ()
        ):
            paths = launching_modules((each.launch for each in donations if each.launch), whole, self.outline)
            paths = paths or list(dict.fromkeys(map(self._owner, compiled.newly_overwritten(pair)))) or [""]
            direction = "backward" if donations else "step"
            faults.append(
                ModelFault(Harm.LOST_WEIGHT, whole, tuple(paths), direction, donations=tuple(donations))
            )
        return faults

    def _miscompiled(self, whole: Measurement) -> list[ModelFault]:
        if not (found := self._located(whole)):
            return []
        (shown, paths), measure = found, self.session.measure
        self.announce("finding the stage, the operators and a cure")
        stage = compiled.first_stage(measure, shown.case)
        is_plain_torch = stage != "dynamo" and not shown.evidence.analysed
        earliest = shown.case.but(mode=stage) if stage == "aot_eager" else shown.case
        fault = ModelFault(Harm.MISCOMPILED, shown, paths, _direction(shown), stage=stage)
        return [
            replace(
                fault,
                cure=compiled.cure(measure, shown.case, stage, self.outline.own_settings),
                operators=compiled.fewest_operators(measure, earliest) if is_plain_torch else (),
            )
        ]

    def _explain(self, whole: Measurement) -> None:
        """Keeps the modules at fault out of the compiler, which confirms the fault or uncovers another."""
        for _ in range(MOST_ROUNDS):
            is_spoiled = self.is_spoiled(whole)
            found = self._lost_launches(whole) or self._lost_weights(whole) if is_spoiled else []
            found = found or self._miscompiled(whole)
            if not is_spoiled or any("" in each.paths for each in found):
                self.faults += found
                self.is_unfinished |= is_spoiled
                return
            self.announce("confirming, with the modules at fault kept out of the compiler")
            excluded = (*whole.case.excluded, *(path for each in found for path in each.paths))
            whole = self.session.measure(whole.case.but(excluded=excluded))
            self.faults += [replace(each, without=whole) for each in found]
            if not self.is_spoiled(whole):
                return
        self.is_unfinished = True

    def _explain_what_is_new(self, measurement: Measurement) -> None:
        # A launch that one mode keeps, at the cost of a weight, is dropped in another. Both are told.
        drops = any(launch.dropped for launch in measurement.evidence.analysed)
        told = [each for each in self.faults if not (drops and each.harm == Harm.LOST_WEIGHT)]
        known = tuple(dict.fromkeys(path for each in told for path in each.paths))
        if "" in known or not self.is_spoiled(measurement):
            return
        if known:  # what another case has shown may be all there is
            measurement = self.session.measure(measurement.case.but(excluded=known))
        if self.is_spoiled(measurement):
            self._explain(measurement)

    def _needs_parts(self, whole: Measurement) -> bool:
        """In 16 bits, a small error in one module is lost in the rounding of all the others."""
        return whole.ran and (self.outline.is_coarse or bool(whole.because(Reason.WEAK)))

    def _in_eager(self) -> Measurement:
        """Against a baseline, every module is judged."""
        base = self.base
        parts = self._part_jobs(base, self._paths(base)) if base.baseline else []
        self.session.ahead([Measure(base), *parts])
        whole = self.steadily(base)
        if whole.ran and (whole.faulty or base.baseline) and (found := self._located(whole)):
            is_lost = found[0].having("unwritten", "crashed") or not base.baseline
            self.faults.append(
                ModelFault(Harm.IN_EAGER if is_lost else Harm.DIFFERS, *found, _direction(found[0]))
            )
        return whole

    def _steady_ahead(self, case: Case) -> Case:
        """A GPU's fused attention is apt to draw other masks, and each case would be compiled twice."""
        outline = self.outline
        is_apt = outline.is_random and outline.attends and outline.device == "cuda"
        return case.but(steadied=PLAIN_ATTENTION) if is_apt else case

    def _cases(self, modes: tuple[str, ...]) -> list[Case]:
        """As the model compiles itself, if it does. As a whole too, unless it has chosen its modules."""
        outline = self.outline
        ways = [True] * bool(outline.compiled_by_itself) + [False] * (not outline.compiles_modules)
        modes = tuple(sorted(modes, key=lambda mode: mode == "replay"))
        return [self.base.but(mode=mode, own_compile=way) for mode in modes for way in ways]

    def _generated(self, case: Case, axes: tuple[str, ...]) -> list[Case]:
        try:
            resized = self.session.remembered(Resize(self.base)) if "sizes" in axes else None
        except JobFailed:
            resized = None
        found = [case.but(input=resized.input, shape=resized.shape, sequence=SECOND_SHAPE)] if resized else []
        has_inference = "calls" in axes and case.with_gradients and not self.outline.is_a_whole_step
        return found + [case.but(no_grad=True, eval_mode=True)] * has_inference

    def run(self, modes: tuple[str, ...], axes: tuple[str, ...]) -> None:
        cases = self._cases(modes)
        # Replay changes only how Triton kernels are analysed.
        is_same = not self.outline.launches or self.session.environment["fallback"] == "old"
        self.repeats_replay = is_same and {"compiled", "replay"} <= set(modes)
        own = [case for case in cases if not (self.repeats_replay and case.mode == "replay")]
        self.asked = [eager := self._in_eager()]
        if not eager.ran or self.faults or not cases:
            why = "the model is wrong in eager already" if self.faults else eager.first.detail
            self.asked += [Measurement.without_result(case, "skipped", why) for case in cases]
            return
        generated = self._generated(own[0], axes)
        first = self._steady_ahead(own[0])
        generated = [case if case.usage.eval_mode else self._steady_ahead(case) for case in generated]
        jobs: list[CaseJob] = [Measure(case) for case in (own[0], first, *generated[:1])]
        jobs += self._part_jobs(first, self._paths(first)) if self._needs_parts(eager) else []
        self.announce("compiling the model")
        self.session.ahead(jobs + [Measure(case) for case in (*own, *generated)])
        measured = dict(zip(own, map(self.steadily, own), strict=True))
        self.probes = list(map(self.steadily, generated))
        for case in cases:
            same = measured.get(case) or measured[case.but(mode="compiled")]
            self.asked.append(replace(same, case=same.case.but(mode=case.mode)))
        for measurement in (*measured.values(), *self.probes):
            self._explain_what_is_new(measurement)
        if not self.faults and self._needs_parts(measured[own[0]]):
            self._explain(self.steadily(first))
