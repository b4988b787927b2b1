"""Measures what compiling does to each Liger release under each torch release."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from packaging.version import Version

from normlab.describe.cache import cache_folder
from normlab.describe.cases import Case
from normlab.describe.errors import UsageError
from normlab.describe.files import write_whole
from normlab.describe.targets import own_fingerprint
from normlab.run import environments
from normlab.run.lab import Lab
from normlab.run.releases import liger_releases

from .compiling import dropped_kernels

FIRST_LIGER = Version("0.5.10")
OUTCOMES = ("kernel dropped", "wrong", "analysis failed", "could not run", "correct", "correct, not compiled")
SHAPE = (8, 64)  # no padding and few rows, so that only compiling is on trial


def chosen_releases(wanted: Sequence[str]) -> list[str]:
    named = set(wanted) - {"all", "newest"}
    if "all" in wanted:
        named |= {release for release in liger_releases() if Version(release) >= FIRST_LIGER}
    if "newest" in wanted:
        named.add(liger_releases()[-1])
    return sorted(named, key=Version)


def _outcome(lab: Lab, case: Case) -> tuple[str, str]:
    compiled, eager = lab.measure(case), lab.measure(case.but(mode="eager"))
    failures = "; ".join(f"{each.location}: {each.exception}" for each in compiled.evidence.analysis_failures)
    if dropped := dropped_kernels(compiled, eager):
        return "kernel dropped", f"{', '.join(dropped)}; {failures}"
    if broken := compiled.having("raised", "crashed") or (() if compiled.ran else ("y",)):
        return "could not run", compiled.tensors[broken[0]].detail
    if compiled.faulty:
        return "wrong", f"{compiled.faulty[0]}: {compiled.tensors[compiled.faulty[0]].detail}"
    if failures:
        return "analysis failed", failures
    if not compiled.evidence.lowered:
        return "correct, not compiled", next(
            iter(compiled.evidence.graph_breaks), "no kernel reached Inductor"
        )
    return "correct", ""


def _cell(lab: Lab, liger: str, mode: str, dtype: str) -> dict[str, Any]:
    """Saved as soon as it is measured, which is how a stopped scan resumes."""
    case = Case(f"liger=={liger}", mode, dtype, SHAPE)
    stack = {name: lab.environment[name] for name in ("device", "torch", "triton", "python")}
    key = hashlib.sha256(
        repr((stack, case, own_fingerprint("describe", "measure", "run", "explain"))).encode()
    )
    saved = cache_folder("version-map") / f"{key.hexdigest()[:24]}.json"
    if saved.exists():
        return json.loads(saved.read_text())
    try:
        outcome, detail = _outcome(lab, case)
    except UsageError as error:
        outcome, detail = "could not run", str(error)
    cell = stack | {"torch": stack["torch"].partition("+")[0], "mode": mode, "liger": liger}
    cell |= {"outcome": outcome, "detail": detail}
    if outcome != "could not run":  # that may be the network, so it is tried again
        write_whole(saved, json.dumps(cell))
    return cell


def scan_installed(lab: Lab, ligers: Sequence[str], dtype: str) -> Iterator[dict[str, Any]]:
    return (_cell(lab, liger, mode, dtype) for mode in ("compiled", "replay") for liger in ligers)


def scan_torch(version: str, ligers: Sequence[str], dtype: str) -> Iterator[dict[str, Any]]:
    try:
        lab = Lab(environments.python_with_torch(version))
        _ = lab.environment
    except UsageError as error:
        broken = {"torch": version, "mode": "compiled", "outcome": "could not run", "detail": str(error)}
        yield from (broken | {"liger": liger} for liger in ligers)
        return
    with closing(lab):
        yield from (_cell(lab, liger, "compiled", dtype) for liger in ligers)
