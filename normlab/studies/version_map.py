"""Measures what compiling does to each Liger release under each torch release."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from packaging.version import Version

from normlab.core.cache import cache_folder
from normlab.core.cases import Case
from normlab.core.errors import UsageError
from normlab.core.files import write_whole
from normlab.diagnose.dropped import dropped_kernels
from normlab.session import environments
from normlab.session.releases import liger_releases
from normlab.session.session import Session
from normlab.session.sources import own_fingerprint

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


def _outcome(session: Session, case: Case) -> tuple[str, str]:
    compiled, eager = session.measure(case), session.measure(case.but(mode="eager"))
    failures = "; ".join(f"{each.location}: {each.exception}" for each in compiled.evidence.analysis_failures)
    if dropped := dropped_kernels(compiled, eager):
        return "kernel dropped", f"{', '.join(dropped)}; {failures}"
    if broken := compiled.having("raised", "crashed") or (() if compiled.ran else (case.output,)):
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


def _cell(session: Session, liger: str, mode: str, dtype: str) -> dict[str, Any]:
    """Saved as soon as it is measured, which is how a stopped scan resumes."""
    case = Case(f"liger=={liger}", mode, dtype, SHAPE)
    stack = {name: session.environment[name] for name in ("device", "torch", "triton", "python")}
    key = hashlib.sha256(
        repr((stack, case, own_fingerprint("core", "compare", "ops", "worker", "diagnose"))).encode()
    )
    saved = cache_folder("version-map") / f"{key.hexdigest()[:24]}.json"
    if saved.exists():
        return json.loads(saved.read_text())
    try:
        outcome, detail = _outcome(session, case)
    except UsageError as error:
        outcome, detail = "could not run", str(error)
    cell = stack | {"torch": stack["torch"].partition("+")[0], "mode": mode, "liger": liger}
    cell |= {"outcome": outcome, "detail": detail}
    if outcome != "could not run":  # that may be the network, so it is tried again
        write_whole(saved, json.dumps(cell))
    return cell


def scan_installed(session: Session, ligers: Sequence[str], dtype: str) -> Iterator[dict[str, Any]]:
    return (_cell(session, liger, mode, dtype) for mode in ("compiled", "replay") for liger in ligers)


def scan_torch(version: str, ligers: Sequence[str], dtype: str) -> Iterator[dict[str, Any]]:
    try:
        session = Session(environments.python_with_torch(version))
        _ = session.environment
    except UsageError as error:
        broken = {"torch": version, "mode": "compiled", "outcome": "could not run", "detail": str(error)}
        yield from (broken | {"liger": liger} for liger in ligers)
        return
    with closing(session):
        yield from (_cell(session, liger, "compiled", dtype) for liger in ligers)
