"""The experiments that trace a dropped kernel to its cause, as sentences."""

import re
from collections.abc import Mapping, Sequence

import pandas as pd

from normlab.core.finding import listed
from normlab.core.measurement import Measurement
from normlab.report import wording
from normlab.report.results import Results

_STAGES = {
    "eager": "eager itself",
    "dynamo": "Dynamo",
    "aot_eager": "AOTAutograd",
    "compiled": "Inductor, as installed",
    "replay": f"Inductor, in {wording.mode('replay')}",
}


def first_stage(ladder: Results) -> str:
    """`ladder` holds one case in each mode, from eager to replay."""
    eager = ladder.one(mode="eager")
    broken = next((each for each in ladder if each.first.verdict not in ("ok", "skipped")), None)
    if not broken:
        unreached = (
            "" if ladder.one(mode="replay").evidence.lowered else " None of its kernels reaches Inductor."
        )
        return f"No stage goes wrong with {wording.name(eager.case.name)}.{unreached}"
    expected = set(eager.evidence.launches)
    kept = expected & set(broken.evidence.launches)
    return (
        f"The first stage that goes wrong is {_STAGES[broken.case.mode]}: it launches {len(kept)} of the "
        f"{len(expected)} kernels that eager does."
    )


def root_cause(ladder: Results) -> str:
    replay = ladder.one(mode="replay")
    dropped = next((launch for launch in replay.evidence.analysed if launch.dropped and launch.failure), None)
    if not dropped or not dropped.failure:
        return first_stage(ladder)
    return (
        f"The line {dropped.failure.source_line} ({dropped.location}) makes torch's analysis of the "
        f"kernel fail, so Inductor in {wording.OLD_TORCH} takes the kernel to write nothing and removes "
        "it as dead code."
    )


def swallowed_error(replay: Measurement) -> str:
    return "".join(
        f"In replay, torch's analysis raises {each.exception} at {each.location}. "
        f"All that it logs is “{each.log_line}”."
        for each in replay.evidence.analysis_failures[:1]
    )


def lucky_pass(outputs: pd.DataFrame) -> str:
    lucky = outputs[(outputs["max_diff_from_eager"] == 0) & (outputs["verdict"] == "unwritten")]
    return " ".join(
        f"Over a {memory}, the unwritten output is identical to eager's, so a plain comparison passes."
        for memory in lucky["memory"]
    )


def both_faults(verdicts: pd.DataFrame) -> str:
    """`verdicts` has a row for each cast and a column for each fallback."""
    failing = [
        f"{cast} under the {fallback}"
        for fallback in verdicts
        for cast in verdicts.index[verdicts[fallback] != "ok"]
    ]
    told = f"In a tiny kernel of our own, what fails is {listed(failing) or 'nothing'}."
    if len(failing) == 1:
        told += " The bug needs both the cast and the old compiler, so fixing either one cures it."
    return told


def training(losses: pd.DataFrame) -> str:
    curves = [
        f"from {curve['loss'].iloc[0]:.2g} to {curve['loss'].iloc[-1]:.2g} with "
        f"{wording.name(str(target))} in {mode}{f', with {remedy}' if remedy else ''}, where the mean "
        f"weight ends at {curve['mean_weight'].iloc[-1]:.2f}"
        for (target, mode, remedy), curve in losses.groupby(["target", "mode", "remedy"], sort=False)
    ]
    return f"Over {losses['step'].nunique()} steps, a small model's loss goes {'; '.join(curves)}."


def remedies(tried: Mapping[str, Measurement]) -> str:
    right = {name: each for name, each in tried.items() if each.having("ok") == tuple(each.tensors)}
    cures = [name for name, each in right.items() if not each.evidence.donations]
    others = "".join(f" Not shown to work: {name}." for name in tried if name not in cures)
    told = "The remedies that give the right result and gradients, and keep the weight safe"
    return f"{told}: {'; '.join(cures) or 'none'}.{others}"


def lost_weight(results: Results) -> str:
    """For one compiled case between other layers, on a torch that keeps a launch whose analysis fails."""
    (case,) = (each.case for each in results)
    release = wording.torch_release(results.environment) if case.mode != "mended" else wording.MENDED
    faults = [finding for finding in results.faults if finding.kind == "weight-overwritten"]
    if not faults:
        safe = f"no weight of {wording.name(case.name)} is at risk"
        if case.mode != "mended":
            return f"With {release}, {safe}."
        # The donation is made by the rest of the compiler, which is the installed one.
        installed = wording.torch_release(results.environment)
        return f"With {release} put into {installed}, {safe}, which does not show that torch 2.11 is safe."
    return f"With {release}, the kernel is kept, but {wording.weight_fate(faults[0].seen_in)}."


def safe_casts(forms: Mapping[str, Measurement]) -> str:
    unsafe = [
        form for form, each in forms.items() if each.first.verdict != "ok" or each.evidence.analysis_failures
    ]
    widened = [form for form, each in forms.items() if each.evidence.widened and form not in unsafe]
    safe = [form for form in forms if form not in unsafe + widened]
    told = f"Scalar forms that are safe here: {'; '.join(safe) or 'none'}."
    told += f" Not safe: {'; '.join(unsafe) or 'none'}."
    return told + f" Right, but widened to fp64: {'; '.join(widened)}." * bool(widened)


def _fate(results: Results, mode: str) -> str:
    runs = [each for each in results if each.case.mode == mode]
    if any(each.faulty and any(launch.dropped for launch in each.evidence.analysed) for each in runs):
        return "dropped"
    return "kept" if all(each.first.verdict == "ok" for each in runs) else ""


def still_dropped(kernel: str, results: Results) -> str:
    """For a check in modes compiled and mended."""
    stacks = {"compiled": wording.torch_release(results.environment), "mended": wording.MENDED}
    if stacks["compiled"].startswith("torch 2.11."):
        del stacks["mended"]
    if results.unchecked:
        return f"A kernel that {kernel} could not be tried here. {results.unchecked}"
    fates = [
        f"{fate} by {names}"
        for fate in ("dropped", "kept")
        if (names := listed(stack for mode, stack in stacks.items() if _fate(results, mode) == fate))
    ]
    return f"A kernel that {kernel} is {', and '.join(fates) or 'neither dropped nor right'}."


def drops(checks: Mapping[str, Results]) -> pd.DataFrame:
    """Which of these kernels the installed torch drops. An index tells of them as `other_drops`."""
    return pd.DataFrame(
        {"kernel": kernel, "torch": each.environment["torch"], "device": each.environment["device"]}
        for kernel, each in checks.items()
        if _fate(each, "compiled") == "dropped"
    )


def other_drops(rows: Sequence[Mapping[str, str]]) -> str:
    """From the rows of `drops`, of any number of runs. It tells of the newest torch among them."""
    if not rows:
        return ""
    newest = max(rows, key=lambda row: [int(part) for part in re.findall(r"\d+", row["torch"])[:3]])
    kernels = listed(f"one that {row['kernel']}" for row in rows if row["torch"] == newest["torch"])
    where = "a CPU run" if newest["device"] == "cpu" else f"run on {newest['device']}"
    return f"With nothing logged, {wording.torch_release(newest)} drops other kernels: {kernels} ({where})."
