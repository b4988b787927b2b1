"""`watch`: runs a script, and reports what the compiler did to its Triton kernels."""

import functools
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from normlab.core.errors import unknown
from normlab.core.privacy import public_path
from normlab.core.tested import untested
from normlab.report import script_findings
from normlab.report.watched import Watched
from normlab.session import scripts
from normlab.session.session import Session

WATCHED_MODES = ("compiled", "replay")


@functools.cache
def _environment(python: str) -> dict[str, Any]:
    """From a worker that is gone before the script starts, and so holds none of the GPU's memory."""
    with closing(Session(python)) as session:
        return session.environment


def _failure(run: scripts.ScriptRun) -> str:
    problems = [process.problem for process in run.processes if process.problem]
    unwatched = [f"A process of the script could not be watched ({problem})." for problem in problems[:1]]
    return " ".join([run.failure, *unwatched]).strip()


def watch(
    script: str | Path, arguments: Sequence[str] = (), mode: str = "compiled", python: str = sys.executable
) -> Watched:
    """Reports each failed analysis and dropped launch. The script shares this process's input and output."""
    if mode not in WATCHED_MODES:
        raise unknown("mode", mode, WATCHED_MODES)
    scripts.require(script)
    environment = _environment(python)
    run = scripts.run(script, arguments, mode, python)
    case = script_findings.ScriptCase(public_path(script), mode)
    launches = [launch for process in run.processes for launch in process.analysed + process.failed]
    return Watched(
        [],
        script_findings.findings(run.processes, case),
        environment,
        call=f"python {case.target}",  # without the arguments, which may hold secrets
        further_gaps=untested(environment) + script_findings.gaps(run.processes),
        kernels=tuple(dict.fromkeys(launch.kernel for launch in launches)),
        failure=_failure(run),
        nothing_judged=script_findings.nothing_judged(run.processes),
    )
