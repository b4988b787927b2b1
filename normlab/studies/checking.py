"""Running and checking cases, as notebooks and commands do it."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pandas as pd

from normlab.core.cases import DTYPES, REPORT_SHAPE, Case, Recipe
from normlab.core.errors import UsageError
from normlab.core.measurement import Measurement
from normlab.core.modes import DEFAULT_MODES
from normlab.diagnose.compiling import compiler_findings
from normlab.diagnose.investigation import investigate, pairs_of
from normlab.params.parameters import cases, parse
from normlab.session.session import DEFAULT_TIMEOUT, shared_session
from normlab.show.progress import progress
from normlab.show.results import Results

DIFFERENCE_COLUMNS = ("max_diff", "mean_diff", "differing", "at_value", "spacing")


def environment() -> dict[str, Any]:
    """The device and the versions that cases run on."""
    session = shared_session()
    return session.environment | (
        {"liger": session.liger_versions["liger"]} if "liger" in session.liger_versions else {}
    )


def _measure(chosen: Iterable[Case], timeout: float) -> list[Measurement]:
    session, chosen = shared_session(), list(dict.fromkeys(chosen))
    session.set_timeout(parse("timeout", timeout))
    session.prepare(chosen)
    return [session.measure(case) for case in progress(chosen, "cases", unit="case")]


def judge(chosen: Iterable[Case], timeout: float = DEFAULT_TIMEOUT) -> Results:
    """Judges each case, and reads the compiler's evidence. A case that has run before is not run again."""
    measurements = _measure(chosen, timeout)
    pairs = pairs_of(shared_session(), measurements)
    targets = dict.fromkeys(seen.case.target for seen in measurements)
    by_target = ([pair for pair in pairs if pair[0].case.target == target] for target in targets)
    return Results(
        measurements, [found for own in by_target for found in compiler_findings(own)], environment()
    )


def captured(chosen: Iterable[Case], input_file: Any, layer: str | None = None) -> list[Case]:
    """Each case on each layer of a file of activations, with that layer's shape and eps."""
    file = parse("input_file", input_file)
    layers = shared_session().ask("layers", file, layer)
    return [
        case.but(
            input=Recipe(file=file, layer=each["layer"]), shape=each["shape"], eps=each["eps"] or case.eps
        )
        for case in chosen
        for each in layers
    ]


def check(
    target: Any,
    op: str = "layer_norm",
    dtypes: Any = tuple(DTYPES),
    shape: Any = REPORT_SHAPE,
    modes: Any = DEFAULT_MODES,
    *,
    input_file: Any = None,
    layer: str | None = None,
    huge: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    **settings: Any,
) -> Results:
    """Judges one target, probes it for every known kind of fault, and names the causes."""
    chosen = cases([parse("target", target)], modes, dtypes, shape, op=op, **settings)
    if parse("input_file", input_file):
        chosen = captured(chosen, input_file, layer)
    if parse("huge", huge) and not shared_session().has_gpu:
        raise UsageError("huge: a case of over 2^31 elements needs a GPU")
    measurements = _measure(chosen, timeout)
    with progress(None, "probes", unit=" runs") as bar:
        found = investigate(shared_session(), measurements, parse("huge", huge), bar.update)
    return Results(measurements, found.findings, environment(), found.probes)


def tensors(case: Case | Measurement) -> dict[str, Any]:
    """A case's inputs and outputs as CPU tensors in its dtype, and `y_reference` and so on in float64."""
    import torch

    case = case.case if isinstance(case, Measurement) else case
    shared_session().prepare([case])
    arrays = shared_session().arrays(case)
    dtype = getattr(torch, DTYPES[case.dtype])
    return {
        name: torch.from_numpy(array).to(torch.float64 if name.endswith("_reference") else dtype)
        for name, array in arrays.items()
    }


def differences(named: dict[str, Case]) -> pd.DataFrame:
    """The largest and the mean difference in y, for each pair of cases. NaN where one gave no result."""
    session, chosen = shared_session(), list(named.values())
    if len({replace(case, target="", mode="", eps=0, memory="") for case in chosen}) > 1:
        raise UsageError("cases can be compared only if they have the same dtype, shape, input and seed")
    session.prepare(chosen)
    rows = []
    for first, second in itertools.combinations(named, 2):
        pair = named[first], named[second]
        has_both = all(session.measure(case).tensors["y"].elements for case in pair)
        figures = session.ask("difference", *pair) if has_both else {}
        rows.append({"dtype": chosen[0].dtype, "pair": f"{second} vs {first}"} | figures)
    return pd.DataFrame(rows, columns=["dtype", "pair", *DIFFERENCE_COLUMNS])


def train(chosen: Iterable[Case], steps: int = 40) -> pd.DataFrame:
    """The loss at each step of a small model built around each case's target."""
    session, chosen = shared_session(), list(chosen)
    session.prepare(chosen)
    rows = [
        {"target": case.name, "mode": case.mode, "step": step, "loss": loss}
        for case in progress(chosen, "training", unit="model")
        for step, loss in enumerate(session.remembered("loss_curve", case, parse("steps", steps)))
    ]
    losses = pd.DataFrame(rows)
    losses.attrs["environment"] = environment()
    return losses
