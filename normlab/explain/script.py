"""Writes a script that shows a fault with nothing but torch and the target."""

import textwrap
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from packaging.version import Version

from normlab.describe.cases import DTYPES, Case, Formula
from normlab.describe.measurement import Measurement
from normlab.describe.modes import MODES
from normlab.describe.privacy import public_path
from normlab.describe.targets import locate
from normlab.run.lab import Lab
from normlab.run.process import JobFailed

from .finding import Finding

_TEMPLATE = Path(__file__).with_name("script.py.j2")
_VIEWS = {
    "transposed": "{0}.transpose(0, -1).contiguous().transpose(0, -1)",
    "sliced": "torch.cat([{0}, 0 * {0}], -1)[..., :width]",
    "stepped": "torch.stack([{0}, 0 * {0}], -1)[..., 0]",
    "expanded": "torch.eye(1, {0}.numel(), device=device, dtype=dtype)[0, 0].expand(shape)",
}


def _import_lines(case: Case) -> str:
    place, name = locate(case.target, case.op)
    if Path(place).name == "notebook_cell.py":
        return f"{Path(place).read_text()}\ntarget = {name}"
    lines, first = [], name.partition(".")[0]
    if place.endswith(".py"):
        file = Path(public_path(place))
        in_package = Path(place).with_name("__init__.py").is_file()
        lines = [f"sys.path.insert(0, {'.' if in_package else str(file.parent)!r})"]
        place = ".".join(file.with_suffix("").parts) if in_package else file.stem
    if all(part.isidentifier() for part in place.split(".")):
        return "\n".join([*lines, f"from {place} import {first}", "", f"target = {name}"])
    return "\n".join([*lines, f"target = __import__({place!r}).{name}"])


def _limits(measurement: Measurement, lab: Lab) -> dict[str, str]:
    """The RMS error that each faulty tensor may have. It depends on the input, not on the target."""
    sound = lab.measure(measurement.case.but(target="torch", mode="eager", formula=Formula(), repeat=False))
    limits = {}
    for name in measurement.faulty or measurement.having("raised") or ("y",):
        own = measurement.tensors[name]
        limit = own.limit_rms or sound.tensors.get(name, own).limit_rms or 0.0
        if own.far_off and own.excess <= 1 and own.max_abs:  # a few elements, which the RMS hides
            limit = min(limit, own.max_abs / own.elements**0.5 * 0.9)
        limits[name] = f"{limit:.2e}"
    return limits


def reproduction(finding: Finding, measurement: Measurement, lab: Lab) -> str | None:
    """None for a target that cannot even be set up."""
    case, environment = finding.case, lab.environment
    try:
        spelling = lab.remembered("spelling", case)
    except JobFailed:
        return None
    operand, _, layout = (case.input.layout or "").partition(" ")
    release = f", Liger {lab.liger_versions[case.target]}" if case.target in lab.liger_versions else ""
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
        imports=_import_lines(case),
        spelling=spelling,
        older_analysis=MODES[case.mode].fallback and Version(environment["torch"]).release >= (2, 12),
        options=MODES[case.mode].options,
        view=f"{operand} = {_VIEWS[layout].format(operand)}" if layout else "",
        limits=_limits(measurement, lab),
        backward=bool(set(measurement.tensors) - {"y"} - set(measurement.having("skipped"))),
    )
