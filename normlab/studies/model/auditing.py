"""From a model's measurements to findings: locate a fault, keep that module out, and look again."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from normlab.core.cases import Case
from normlab.core.cures import CURES
from normlab.core.evidence import AnalysedLaunch
from normlab.core.finding import Finding, listed
from normlab.core.measurement import Measurement, Role
from normlab.core.profile import Outline
from normlab.engine import compiled as engine
from normlab.report import dropped, notes, overwriting
from normlab.report.kinds import KEEP_OUT, KINDS, compiled_words
from normlab.report.symptoms import places, symptom
from normlab.session.session import Session
from normlab.studies.model.locating import Descent, launching_modules

MOST_ROUNDS = 3
_KEEP_OUT = "m.forward = torch.compiler.disable(m.forward)"


def workaround(paths: list[str], outline: Outline) -> str | None:
    """One line of Python, for a variable called `model`."""
    if "" in paths:
        return None
    kind = outline.modules[paths[0]].kind
    if len(paths) > 1 and paths == [path for path, module in outline.modules.items() if module.kind == kind]:
        return f'for m in [m for m in model.modules() if type(m).__name__ == "{kind}"]: {_KEEP_OUT}'
    return f"for m in map(model.get_submodule, {paths!r}): {_KEEP_OUT}"


def _pass_at_fault(measurement: Measurement) -> str:
    roles = {measurement.tensors[name].role for name in measurement.faulty}
    return "backward" if roles == {Role.GRADIENT} else "forward"


def rounding_note(compiled: Measurement) -> list[Finding]:
    """The answer to "bug or rounding?" for a case that has no fault."""
    tensors = {
        name: each for name, each in compiled.tensors.items() if each.error_ratio and each.elements > 1
    }
    if compiled.faulty or not tensors:
        return []
    name, worst = max(tensors.items(), key=lambda pair: pair[1].excess)
    summary = (
        f"In mode {compiled.case.mode}, all {len(compiled.tensors)} tensors lie within what "
        "rounding explains. The "
        f"nearest to its limit is {name}, at {worst.excess:.0%} of it."
    )
    ratios = [
        (each.error_ratio or 0) / each.yardstick_ratio for each in tensors.values() if each.yardstick_ratio
    ]
    if ratios:
        summary += (
            f" Against the wider copy, the compiled error is {min(ratios):.2f} to "
            f"{max(ratios):.2f} times eager's."
        )
    kind = replace(notes.ROUNDING, remedy="None is needed.")
    return [Finding.of(kind, summary, compiled.case)]


@dataclass
class Audit:
    session: Session
    outline: Outline
    announce: Callable[[str], None]
    findings: list[Finding] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)

    def _placed(self, finding: Finding, paths: list[str], direction: str) -> Finding:
        first = self.outline.modules[paths[0]]
        if not first.path:
            where = f"It is in the {direction} of the model itself: none of its modules fails alone."
        else:
            where = f"The first module at fault is {first.path} ({first.kind}), in its {direction}."
            where += f" It is the same in {listed(paths[1:])}." if paths[1:] else ""
        return replace(
            finding,
            summary=f"{where} {finding.summary}",
            location=finding.location or first.location,
            case=finding.case.but(part=first.path or None),
            module=first.path,
            modules=tuple(paths),
            workaround=workaround(paths, self.outline) if finding.case.mode != "eager" else None,
        )

    def _descend(self, case: Case) -> list[str]:
        return Descent(self.session, case, self.outline, self.announce).modules_at_fault()

    def explain_eager(self, whole: Measurement) -> None:
        paths = self._descend(whole.case)
        own = self.session.measure(whole.case.but(part=paths[0] or None))
        shown = own if own.faulty else whole
        kind = KINDS["unwritten-memory" if shown.having("unwritten") else "unexplained"]
        if kind.name == "unexplained":
            cause = "The model gives NaN or infinity without being compiled, as when fp16 overflows."
            kind = replace(
                kind, cause=cause, remedy="Look at that module's inputs, with normlab.check(finding)."
            )
        self.findings.append(
            self._placed(Finding.of(kind, symptom(shown), shown.case), paths, _pass_at_fault(shown))
        )

    def _lost_launches(self, whole: Measurement, in_eager: Measurement) -> list[Finding]:
        """One finding for each line of source at which some module first loses a launch."""
        lost = engine.dropped_launches(whole, in_eager)
        if not lost:
            return []
        paths = launching_modules(lost, whole, self.outline) or self._descend(whole.case)
        by_line: dict[str, tuple[list[AnalysedLaunch], list[str]]] = {}
        for path in paths:
            kernels = [
                kernel for kernel, owner in self.outline.launches if self.outline.is_within(owner, (path,))
            ]
            own = [
                launch for kernel in dict.fromkeys(kernels) for launch in lost if launch.kernel == kernel
            ] or lost
            by_line.setdefault(own[0].location, (own, []))[1].append(path)
        findings = []
        for own, group in by_line.values():
            theirs = replace(whole, evidence=replace(whole.evidence, analysed=tuple(own)))
            finding = dropped.kernel_dropped([(theirs, in_eager)])[0]
            finding = replace(finding, summary=f"{symptom(whole)} {finding.summary}")
            is_forward = own[0].kernel in in_eager.evidence.forward_launches  # it may serve both passes
            findings.append(self._placed(finding, group, _pass_at_fault(whole) if is_forward else "backward"))
        return findings

    def _owner(self, tensor: str) -> str:
        """The innermost module that runs, of those on the path to a parameter."""
        while tensor not in self.outline.modules:
            tensor = tensor.rpartition(".")[0]
        return tensor

    def _lost_weights(self, whole: Measurement, in_eager: Measurement) -> list[Finding]:
        if not engine.loses_a_weight((whole, in_eager)):
            return []
        changed, findings = engine.newly_overwritten((whole, in_eager)), []
        for donations in overwriting.by_place(whole.evidence.donations) or [[]]:
            launches = [each.launch for each in donations if each.launch]
            paths = launching_modules(launches, whole, self.outline)
            paths = paths or list(dict.fromkeys(map(self._owner, changed))) or [""]
            finding = overwriting.finding_of(changed, donations, f"With {whole.case}", whole.case)
            findings.append(self._placed(finding, paths, "backward" if donations else "step"))
        return findings

    def is_spoiled(self, whole: Measurement) -> bool:
        in_eager = self.session.measure(whole.case.in_eager())
        return bool(whole.faulty) or engine.loses_a_weight((whole, in_eager))

    def _miscompiled(self, whole: Measurement) -> list[Finding]:
        paths = self._descend(whole.case)
        self.announce("finding the stage, and a cure")
        own = self.session.measure(whole.case.but(part=paths[0] or None))
        shown = own if own.faulty else whole
        stage, kind = engine.first_stage(self.session.measure, shown.case), KINDS["miscompiled"]
        cure = engine.cure(self.session.measure, shown.case, stage)
        kind = replace(kind, remedy=f"{CURES[cure].advice if cure else KEEP_OUT} {kind.remedy}")
        summary = " ".join(filter(None, [symptom(shown), places(shown), compiled_words(stage, cure)]))
        finding = replace(Finding.of(kind, summary, shown.case), stage=stage)
        if kernels := [launch for launch in shown.evidence.analysed if paths[0]]:
            summary = f"{finding.summary} The module launches {listed(each.kernel for each in kernels)}."
            finding = replace(finding, summary=summary, location=kernels[0].definition)
        return [self._placed(finding, paths, _pass_at_fault(shown))]

    def explain_compiled(self, whole: Measurement) -> None:
        in_eager = self.session.measure(whole.case.in_eager())
        for _ in range(MOST_ROUNDS):
            found = self._lost_launches(whole, in_eager) or self._lost_weights(whole, in_eager)
            found = found or self._miscompiled(whole)
            if any(finding.workaround is None for finding in found):
                self.findings += found
                self.gaps.append(
                    "No module could be kept out to confirm the fault, so another may lie behind it."
                )
                return
            self.announce("confirming, with the modules at fault kept out of the compiler")
            excluded = (*whole.case.excluded, *(path for finding in found for path in finding.modules))
            whole = self.session.measure(whole.case.but(excluded=excluded))
            self.findings += [
                replace(each, summary=f"{each.summary} {self._confirmation(whole)}") for each in found
            ]
            if not self.is_spoiled(whole):
                return
        self.gaps.append(
            f"The model is still wrong after {MOST_ROUNDS} faults were set aside. Fix those first."
        )

    def add_failed_analyses(self, pairs: list[engine.Pair]) -> None:
        """Those that lost nothing here. A kernel that is dropped in another mode has its finding already."""
        for finding in dropped.analysis_failed(pairs):
            compiled = next(each for each, _ in pairs if each.case == finding.case)
            launches = [each for each in compiled.evidence.analysed if each.location == finding.location]
            paths = launching_modules(launches, compiled, self.outline) or [""]
            is_forward = (
                launches[0].kernel in self.session.measure(compiled.case.in_eager()).evidence.forward_launches
            )
            placed = self._placed(finding, paths, "forward" if is_forward else "backward")
            self.findings.append(placed if paths[0] else finding)

    def _confirmation(self, without: Measurement) -> str:
        if self.is_spoiled(without):
            return "With that kept out of the compiler the model is still wrong, so there is another fault."
        if not without.ran:
            return f"With that kept out of the compiler the model gave no result: {without.first.detail}."
        return "With that kept out of the compiler, the model is right again."
