"""Judging cases that the caller has chosen, and looking closer at them."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pandas as pd

from normlab.core.cases import SIXTEEN_BITS, Case, Recipe
from normlab.core.cures import cure_named
from normlab.core.errors import UsageError
from normlab.core.profile import Layer
from normlab.engine.compiled import pairs_of
from normlab.params.parameters import MAX_CASES, parse
from normlab.report.notes import compiler_findings
from normlab.report.progress import progress
from normlab.report.results import Results
from normlab.session.session import DEFAULT_TIMEOUT, shared_session
from normlab.worker.jobs import Difference, ListLayers, Train

DIFFERENCE_COLUMNS = ("max_diff", "mean_diff", "differing", "at_value", "spacing")


def environment() -> dict[str, Any]:
    """The device and the versions that cases run on."""
    session = shared_session()
    liger = {"liger": session.liger_versions["liger"]} if "liger" in session.liger_versions else {}
    return session.environment | liger


def judge(chosen: Iterable[Case], timeout: float = DEFAULT_TIMEOUT) -> Results:
    """Judges each case, and reads the compiler's evidence. A case that has run before is not run again."""
    session, chosen = shared_session(), list(dict.fromkeys(chosen))
    with session.time_limit(parse("timeout", timeout)):
        session.prepare(chosen)
        measurements = [session.measure(case) for case in progress(chosen, "cases", unit="case")]
        pairs = pairs_of(session.measure, measurements)
    targets = dict.fromkeys(case.target for case in chosen)
    by_target = ([pair for pair in pairs if pair[0].case.target == target] for target in targets)
    return Results(
        measurements, [found for own in by_target for found in compiler_findings(own)], environment()
    )


def on_layer(case: Case, file: str, layer: Layer) -> Case:
    eps = case.eps if layer.eps is None else layer.eps
    case = case.but(input=Recipe(file=file, layer=layer.name), shape=layer.shape, eps=eps)
    keeps_master_weights = layer.parameter_dtype == "fp32" and case.dtype in SIXTEEN_BITS
    if not case.usage.parameter_dtype and (keeps_master_weights or case.dtype == layer.dtype):
        return case.but(parameter_dtype=layer.parameter_dtype)
    return case


def within_limit(on_layers: Iterable[Case]) -> list[Case]:
    chosen = list(itertools.islice(on_layers, MAX_CASES + 1))
    if len(chosen) > MAX_CASES:
        raise UsageError(f"the input file's layers make more than {MAX_CASES} cases; choose one layer")
    return chosen


def captured(chosen: Iterable[Case], input_file: Any, layer: str | None = None) -> list[Case]:
    """Each case on each layer of a file of activations, with that layer's shape, eps and parameter dtype."""
    file = parse("input_file", input_file)
    layers = shared_session().ask(ListLayers(file, parse("layer", layer)))
    return within_limit(on_layer(case, file, each) for case in chosen for each in layers)


def differences(named: dict[str, Case]) -> pd.DataFrame:
    """The largest and the mean difference in the output, for each pair of cases. NaN where one gave none."""
    session, chosen = shared_session(), list(named.values())
    if len({replace(case, target="", mode="eager", eps=0, memory="poison") for case in chosen}) > 1:
        raise UsageError("cases can be compared only if they have the same dtype, shape, input and seed")
    session.prepare(chosen)
    rows = []
    for first, second in itertools.combinations(named, 2):
        pair = named[first], named[second]
        has_both = all(session.measure(case).first.elements for case in pair)
        figures = session.ask(Difference(*map(session.measure_job, pair))) if has_both else {}
        rows.append({"dtype": chosen[0].dtype, "pair": f"{second} vs {first}"} | figures)
    return pd.DataFrame(rows, columns=["dtype", "pair", *DIFFERENCE_COLUMNS])


def train(chosen: Iterable[Case], steps: int = 40) -> pd.DataFrame:
    """The loss and the norm's mean weight, at each step of a small model built around each case's target."""
    session, chosen = shared_session(), list(chosen)
    session.prepare(chosen)
    rows = [
        {
            "target": case.name,
            "mode": case.mode,
            "remedy": cure_named(case.usage.cure).words if case.usage.cure else "",
            "step": step,
        }
        | figures
        for case in progress(chosen, "training", unit="model")
        for step, figures in enumerate(session.remembered(Train(case, parse("steps", steps))))
    ]
    losses = pd.DataFrame(rows)
    losses.attrs["environment"] = environment()
    return losses
