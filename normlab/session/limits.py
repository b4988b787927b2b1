"""How large a case may be on a machine, and how long it may take."""

from typing import Any

from normlab.core.cases import NORMS, Case

LIVE_TENSORS = 15  # of a norm: its two large inputs, a call's copies of them, and the results of three calls
INTERPRETED_ROWS_PER_SECOND = 50
INTERPRETED_LIMITS = {"rows": 2**17, "elements": 2**27}
MAX_ELEMENTS_BROUGHT_BACK = 2**24
MAX_ELEMENTS_SIDE_BY_SIDE = 2**23


def _most_elements(case: Case, environment: dict[str, Any]) -> int:
    return environment["memory_bytes"] // (LIVE_TENSORS * (4 if case.dtype == "fp32" else 2))


def side_by_side(case: Case, environment: dict[str, Any]) -> int:
    """How many workers may each hold a norm of this size, and leave half of the memory free."""
    return _most_elements(case, environment) // (2 * max(case.elements, 1))


def too_large(case: Case, environment: dict[str, Any]) -> str:
    if case.op not in NORMS:  # its largest input says little of its size, so the worker decides
        return ""
    has_gpu = environment["device"] != "cpu"
    limits = {"elements": _most_elements(case, environment)}
    if not has_gpu:
        limits = {name: min(most, limits.get(name, most)) for name, most in INTERPRETED_LIMITS.items()}
    for name, most in limits.items():
        if getattr(case, name) > most:
            return f"the limit on this {'GPU' if has_gpu else 'CPU'} is {most:,} {name} in {case.dtype}"
    return ""


def cannot_run(case: Case, environment: dict[str, Any]) -> str:
    if not environment["can_compile"] and case.mode not in ("eager", "dynamo", "aot_eager"):
        return "Inductor needs a C++ compiler on a CPU, and there is none; install g++"
    return too_large(case, environment)


def can_share_device(case: Case) -> bool:
    return case.elements <= MAX_ELEMENTS_SIDE_BY_SIDE


def seconds_for(case: Case, timeout: float, has_gpu: bool) -> float:
    if has_gpu:
        return timeout * (1 + case.elements // 2**29)
    return timeout + case.rows // 1024 * 1024 / INTERPRETED_ROWS_PER_SECOND + case.elements // 2**18
