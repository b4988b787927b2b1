"""Findings about parameters and inputs that a compiled step changes, or is allowed to write over."""

from collections.abc import Iterable
from dataclasses import replace

from normlab.core.cases import Case
from normlab.core.evidence import Donation
from normlab.core.finding import Finding, Kind, listed
from normlab.engine.compiled import Pair, by_place, loses_a_weight, newly_overwritten
from normlab.report.dropped import cause_of
from normlab.report.dropped_causes import explain

KEEP_THE_WEIGHTS = "set torch._functorch.config.donated_buffer = False before compiling"
KIND = Kind(
    "weight-overwritten",
    cause="The compiled step writes to a tensor that eager only reads. That step can be right, and every "
    "later one wrong.",
    remedy="Keep the call out of the compiler, with torch.compiler.disable or torch.library.custom_op.",
)
_DONATED = (
    "What is saved for backward then counts as an intermediate, and backward may reuse its memory. The first "
    "step is right, and every later one can be wrong."
)


def gravest(donations: Iterable[Donation]) -> list[Donation]:
    return sorted(donations, key=lambda each: not each.is_parameter)


def described(donation: Donation) -> str:
    what = f"{'a parameter' if donation.is_parameter else 'an input'} of shape {donation.shape}"
    return f"{donation.argument} of {donation.launch.kernel} ({what})" if donation.launch else what


def _kind(donation: Donation) -> Kind:
    launch = donation.launch
    if launch and launch.failure:
        why = "torch could not analyse the kernel, so it takes every tensor argument to be written."
        cause = cause_of([launch])
        remedy = KIND.remedy if cause.name == "harmless" else explain(cause).remedy
    else:
        why = "The compiler takes the forward to write this tensor, as after any store, even a skipped one."
        remedy = "Do not pass a tensor that backward needs to an argument that the kernel can store to."
    return replace(KIND, cause=f"{why} {_DONATED}", remedy=f"{remedy} Or else {KEEP_THE_WEIGHTS}.")


def finding_of(changed: list[str], donations: Iterable[Donation], where: str, case: Case) -> Finding:
    """`changed` are the tensors whose values were seen to change. `where` opens the summary."""
    donations = gravest(donations)
    at_risk = f"the compiler lets backward write over {listed(map(described, donations), 3)}"
    if changed:
        summary = f"{where}, the step changed {listed(changed, 4)}, which eager leaves alone."
        summary += " That was seen in the values" + f", and its evidence shows why: {at_risk}" * bool(
            donations
        )
    else:
        summary = f"{where}, {at_risk}. That is from the compiler's evidence: no value was seen to change"
    launch = donations[0].launch if donations else None
    kind = _kind(donations[0]) if donations else KIND
    finding = Finding.of(kind, f"{summary}.", case, launch.location if launch else None)
    return replace(
        finding, stage="inductor" if donations else None, seen_in="values" if changed else "evidence"
    )


def weight_overwritten(pairs: list[Pair]) -> list[Finding]:
    """One for each line that leads to it, with a case in which the values show it if there is one."""
    found: dict[str | None, list[Finding]] = {}
    for pair in sorted(filter(loses_a_weight, pairs), key=lambda pair: not newly_overwritten(pair)):
        case = pair[0].case
        for donations in by_place(pair[0].evidence.donations) or [[]]:
            finding = finding_of(newly_overwritten(pair), donations, f"With {case}", case)
            found.setdefault(finding.location, []).append(finding)
    return [replace(group[0], cases_spoiled=len(group)) for group in found.values()]
