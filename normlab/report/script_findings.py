"""Findings and gaps for a script, of which only the compiler's evidence is known."""

from collections.abc import Iterable
from dataclasses import dataclass

from normlab.core.cases import Case
from normlab.core.evidence import AnalysedLaunch, ProcessEvidence
from normlab.core.finding import Finding, listed
from normlab.report.dropped import cause_of, finding_of_drop, finding_of_failure
from normlab.report.overwriting import by_place, finding_of

ALWAYS_LEFT_OUT = (
    "No values were compared, so a kernel that is kept may still be wrong.",
    "Kernels that the compiler does not trace were not seen: those in a custom op, in code that ran eagerly "
    "or not at all, and in a program that was compiled earlier and loaded from a file.",
    "A subprocess was not watched if it ignored or replaced PYTHONPATH, ran on another machine, or compiled "
    "after the script had ended.",
)
EMULATED = "There was no GPU, so code that runs only if torch.cuda.is_available() did not run."


@dataclass(frozen=True)
class ScriptCase(Case):
    """A whole script. It chooses its own operations and inputs, so there are none to validate."""

    op: str = "script"
    dtype: str = "other"
    shape: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        pass

    @property
    def input_text(self) -> str:
        return "the script's own"


def launches_of(processes: list[ProcessEvidence]) -> list[AnalysedLaunch]:
    return list(dict.fromkeys(launch for process in processes for launch in process.analysed))


def _by_place(launches: Iterable[AnalysedLaunch]) -> dict[tuple[str, ...], list[AnalysedLaunch]]:
    groups: dict[tuple[str, ...], list[AnalysedLaunch]] = {}
    for launch in launches:
        place = launch.kernel, launch.definition, launch.location, cause_of([launch]).name
        groups.setdefault(place, []).append(launch)
    return groups


def findings(processes: list[ProcessEvidence], case: Case) -> list[Finding]:
    """One for each kernel, source line and cause. A dropped launch includes its failed analysis."""
    dropped = _by_place(launch for launch in launches_of(processes) if launch.dropped)
    failed = _by_place(launch for process in processes for launch in process.failed)
    found = []
    for group in dropped.values():
        summary = f"In mode {case.mode}, the compiler removed a launch of {group[0].kernel} that is needed."
        found.append(finding_of_drop(group, summary, case))
    donations = dict.fromkeys(each for process in processes for each in process.donations)
    kept = [each for each in donations if not (each.launch and each.launch.dropped)]
    found += [finding_of([], group, f"In mode {case.mode}", case) for group in by_place(kept)]
    found += [
        finding_of_failure(group, case.mode, case) for key, group in failed.items() if key not in dropped
    ]
    return found


def nothing_judged(processes: list[ProcessEvidence]) -> str:
    """Why the run says nothing of any kernel, if that is so."""
    if any(process.analysed or process.failed for process in processes):
        return ""
    graphs = sum(process.graphs for process in processes)
    if not graphs:
        return "Nothing was compiled, so no kernel was judged."
    return (
        f"The script compiled {graphs} graph{'s' * (graphs > 1)}, but no Triton kernel reached the "
        "compiler's analysis, so no kernel was judged."
    )


def gaps(processes: list[ProcessEvidence]) -> list[str]:
    launches, found = launches_of(processes), []
    if waiting := listed(each.kernel for each in launches if not each.generated and not each.removed_in):
        found.append(
            f"A launch of {waiting} never reached Inductor, which might drop it. Its backward did not run, "
            "its compile did not finish, or another backend was used."
        )
    found += [
        f"torch's analysis of {each.kernel} ({each.definition}) missed its write to {listed(each.missed)}. "
        "The launch was kept, but only normlab check can tell whether the result is right."
        for each in launches
        if each.missed and not each.failure and not each.removed_in
    ]
    emulated = [EMULATED] if any(process.emulated for process in processes) else []
    return list(dict.fromkeys([*found, *ALWAYS_LEFT_OUT, *emulated]))
