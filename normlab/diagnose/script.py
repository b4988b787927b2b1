"""Writes a script that shows a fault with nothing but torch and the target."""

import textwrap
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from packaging.version import Version

from normlab.core.cases import DTYPES, Formula
from normlab.core.finding import Finding
from normlab.core.measurement import Measurement
from normlab.core.modes import MODES
from normlab.core.privacy import public_path
from normlab.diagnose.script_imports import import_lines
from normlab.session.process import JobFailed
from normlab.session.session import Session

_TEMPLATE = Path(__file__).with_name("script.py.j2")
_VIEWS = {
    "transposed": "{0}.transpose(0, -1).contiguous().transpose(0, -1)",
    "sliced": "torch.cat([{0}, 0 * {0}], -1)[..., :width]",
    "stepped": "torch.stack([{0}, 0 * {0}], -1)[..., 0]",
    "expanded": "torch.eye(1, {0}.numel(), device=device, dtype=dtype)[0, 0].expand(shape)",
}


def _limits(measurement: Measurement, session: Session) -> dict[str, str]:
    """The RMS error that each faulty tensor may have. It depends on the input, not on the target."""
    sound = session.measure(
        measurement.case.but(target="torch", mode="eager", formula=Formula(), repeat=False)
    )
    limits = {}
    for name in measurement.faulty or measurement.having("raised") or ("y",):
        own = measurement.tensors[name]
        limit = own.limit_rms or sound.tensors.get(name, own).limit_rms or 0.0
        if own.far_off and own.excess <= 1 and own.max_abs:  # a few elements, which the RMS hides
            limit = min(limit, own.max_abs / own.elements**0.5 * 0.9)
        limits[name] = f"{limit:.2e}"
    return limits


def reproduction(finding: Finding, measurement: Measurement, session: Session) -> str | None:
    """None for a target that cannot even be set up."""
    case, environment = finding.case, session.environment
    try:
        spelling = session.remembered("spelling", case)
    except JobFailed:
        return None
    operand, _, layout = (case.input.layout or "").partition(" ")
    release = (
        f", Liger {session.liger_versions[case.target]}" if case.target in session.liger_versions else ""
    )
    header = [
        f"{finding.kind} in {case.name}. {finding.summary}",
        f"Seen on {environment['device']} ({environment['kernels']} kernels), torch {environment['torch']}, "
        f"Triton {environment['triton']}, Python {environment['python']}{release}.",
    ]
    jinja = Environment(
        undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    return jinja.from_string(_TEMPLATE.read_text()).render(
        header=[line for paragraph in header for line in textwrap.wrap(" ".join(paragraph.split()), 100)],
        kind=finding.kind,
        case=case,
        recipe=case.input,
        file=public_path(case.input.file or ""),
        dtypes=DTYPES,
        imports=import_lines({"target": case.target}, case.op),
        spelling=spelling,
        older_analysis=MODES[case.mode].fallback and Version(environment["torch"]).release >= (2, 12),
        options=MODES[case.mode].options,
        view=f"{operand} = {_VIEWS[layout].format(operand)}" if layout else "",
        limits=_limits(measurement, session),
        backward=bool(set(measurement.tensors) - {"y"} - set(measurement.having("skipped"))),
    )
