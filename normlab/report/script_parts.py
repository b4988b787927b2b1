"""What every reproducer has: its header, the user's code, and the zip file of its tensors."""

import base64
import io
import pickle
import re
import textwrap
import zipfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from normlab.core.cases import Case
from normlab.core.finding import Finding
from normlab.core.modes import MODES
from normlab.core.sources import package_root
from normlab.core.targets import live_folder, locate, surroundings_of
from normlab.params.live_source import Written, search_line
from normlab.session.session import Session
from normlab.subjects.source import rendered

PACKAGE = Path(__file__).parents[1]
MOST_EMBEDDED_BYTES = 16 * 2**20
_BESIDE = 'saved = zipfile.ZipFile(__file__.removesuffix(".py") + ".zip")'
_EMBEDDED = 'saved = zipfile.ZipFile(io.BytesIO(__import__("base64").urlsafe_b64decode("{}")))'


@dataclass
class UsersCode:
    statements: list[str] = field(default_factory=list)
    expressions: dict[str, str] = field(default_factory=dict)  # for each role
    files: dict[str, bytes] = field(default_factory=dict)
    is_live: bool = False


def _named(code: UsersCode, role: str, target: str, op: str) -> None:
    place, name = locate(target, op)
    if place.endswith(".py"):
        code.statements.append(search_line(Path(place)))
        place = ".".join(
            Path(place).relative_to(package_root(Path(place))).with_suffix("").parts
        ).removesuffix(".__init__")
    first = name.partition(".")[0]
    if all(part.isidentifier() for part in place.split(".")):
        code.statements.append(f"from {place} import {first}" + f" as {role}" * (first != role))
        code.expressions[role] = role + name.removeprefix(first)
    else:
        code.expressions[role] = f"__import__('importlib').import_module({place!r}).{name}"


def _in_its_own_scope(written: Written, role: str, taken: dict[str, list[str]]) -> Written:
    """Two lambdas or models use the same names for different things. Saved ones need global classes."""
    shared = [f"global {name}" for name, own in written.definitions.items() if taken.get(name, own) == own]
    body = textwrap.indent("\n".join([*shared, *written.statements, f"return {written.expression}"]), "    ")
    return Written(f"make_{role}()", [f"def make_{role}():\n{body}"], files=written.files)


def _written(folder: str) -> Written:
    return pickle.loads(Path(folder, "source.pickle").read_bytes())


def users_code(sources: dict[str, str], op: str) -> UsersCode:
    code, taken = UsersCode(), dict[str, list[str]]()
    if folder := live_folder(surroundings_of(sources.values())):
        written = _written(folder)
        code.statements, code.files, taken = written.statements, written.files, written.definitions
        code.statements += [written.expression] * bool(written.expression)
    for role, target in sources.items():
        if folder := live_folder(target):
            written = _written(folder)
            if any(taken.get(name, own) != own for name, own in written.definitions.items()):
                written = _in_its_own_scope(written, role, taken)
            taken |= written.definitions
            code.statements += written.statements
            code.expressions[role], code.is_live = written.expression, True
            code.files |= written.files
        else:
            _named(code, role, target, op)
    code.statements = [
        each for each in dict.fromkeys(code.statements) if each not in ("import torch", "import sys")
    ]
    return code


def comment_lines(paragraphs: list[str]) -> list[str]:
    return [line for paragraph in paragraphs for line in textwrap.wrap(" ".join(paragraph.split()), 108)]


def _header(finding: Finding, session: Session) -> list[str]:
    case, environment = finding.case, session.environment
    release = (
        f", Liger {session.liger_versions[case.target]}" if case.target in session.liger_versions else ""
    )
    return comment_lines(
        [
            f"{finding.kind} in {case.name}. {finding.summary}",
            *(f"{line.location}: {line.why}" for line in finding.lines[:2]),
            "Seen on {device} ({kernels} kernels), torch {torch}, Triton {triton}, Python {python}".format(
                **environment
            )
            + f"{release}.",
            "Without a GPU, run it as: normlab emulate THIS_FILE",
        ]
    )


def _zipped(files: dict[str, bytes]) -> bytes:
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
    return stream.getvalue() if files else b""


def assembled(
    finding: Finding,
    session: Session,
    template: str,
    case: Case,
    roles: Any,
    files: dict[str, bytes],
    **values: Any,
) -> Finding:
    """The finding with its script. Small data is embedded, so that the script's text is enough to run it."""
    templates, mode = Path(__file__).with_name("templates"), MODES[case.mode]
    code = users_code({role: source for role, source in case.sources.items() if role in roles}, case.op)
    files = files | code.files
    if mode.fallback:
        files["replay.py"] = (PACKAGE / "hooks" / "replay.py").read_bytes()
    body = rendered(templates / template, kind=finding.kind, case=case, mode=mode, **values)
    data = _zipped(files)
    is_embedded = len(data) <= MOST_EMBEDDED_BYTES
    opening = _EMBEDDED.format(base64.urlsafe_b64encode(data).decode()) if is_embedded else _BESIDE
    frame = {
        "header": _header(finding, session),
        "code": code,
        "body": body.strip(),
        "saved": opening * bool(data),
    }
    script = rendered(templates / "frame.py.j2", case=case, uses_normlab="import failing_on" in body, **frame)
    return replace(finding, script=re.sub(r"\n{4,}", "\n\n\n", script).rstrip() + "\n", script_data=data)


def with_data_beside_it(script: str) -> str:
    return re.sub(r"(?m)^saved = zipfile.*$", _BESIDE, script, count=1)
