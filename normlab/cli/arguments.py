"""The commands and their flags."""

import argparse
import shlex
from pathlib import Path
from typing import NoReturn

from normlab.cli import outputs
from normlab.core.cases import DTYPES, REPORT_SHAPE, shape_text
from normlab.core.errors import UsageError
from normlab.core.modes import DEFAULT_MODES, MODES
from normlab.core.targets import FORMS
from normlab.session.session import DEFAULT_TIMEOUT


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; {' '.join(self.format_usage().split())}")


def _add_reporting(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--allow", metavar="KIND,...", action="append", help="kinds of fault that count as notes"
    )
    command.add_argument(
        "--strict",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="exit 2 if a requested mode, dtype or gradient has no verdict; the default",
    )
    command.add_argument("--json", metavar="FILE", type=Path, help="save the measurements and findings")
    command.add_argument(
        "--scripts", metavar="DIR", type=Path, help="save a script that reproduces each fault"
    )


def _parser() -> _Parser:
    parser = _Parser(prog="normlab", description="Did torch.compile change a kernel's result, and why?")
    parser.set_defaults(json=None, scripts=None)
    commands = parser.add_subparsers(dest="command", required=True)

    check = commands.add_parser("check", help="judge one target, and name the cause of any fault")
    check.add_argument("target", help=", ".join(FORMS))
    check.add_argument("--reference", metavar="FILE.py:NAME", help="plain torch with the target's signature")
    check.add_argument(
        "--example", metavar="FILE.py:NAME", help="its arguments, or a function of the device that gives them"
    )
    check.add_argument("--op", help="without a reference: layer_norm (default) or rms_norm")
    check.add_argument("--dtypes", help=f"default: those of the example or file, or else {','.join(DTYPES)}")
    check.add_argument("--parameter-dtype", metavar="DTYPE", help="keep the parameters in this, such as fp32")
    check.add_argument("--autocast", action="store_true", help="call it under autocast, with fp32 parameters")
    check.add_argument(
        "--shape", help=f"width last; several as 4x8,2x16; default: {shape_text(REPORT_SHAPE)}"
    )
    check.add_argument(
        "--modes", default=",".join(DEFAULT_MODES), help=f"from {', '.join(MODES)}; default: %(default)s"
    )
    check.add_argument("--forward-only", dest="backward", action="store_false", help="judge no gradient")
    check.add_argument("--eps", help="default: 1e-5")
    check.add_argument("--seed", default="42", help="default: %(default)s")
    check.add_argument(
        "--input", metavar="FILE", help="activations (.safetensors, .pt, .pth, .npy or .npz), or gpt2"
    )
    check.add_argument("--layer", help="one layer of that file; default: all")
    check.add_argument("--vary", help="any of sizes,values,configs,layouts,calls, or none; default: all")
    check.add_argument("--effort", help="multiplies the number of generated cases; default: 1")
    check.add_argument(
        "--huge", action="store_true", help="also probe over 2^31 elements (needs 65 GB of GPU memory)"
    )
    check.add_argument(
        "--timeout", default=DEFAULT_TIMEOUT, help="seconds for each case; default: %(default)s"
    )
    _add_reporting(check)

    audit = commands.add_parser(
        "audit", help="judge a compiled or patched model, and name the module at fault"
    )
    audit.add_argument(
        "model", metavar="FILE.py:NAME", help="a function of the device that returns (model, example)"
    )
    audit.add_argument(
        "--reference", metavar="FILE.py:NAME", help="a model to compare with, built in the same way"
    )
    audit.add_argument("--modes", help="as for check; default: compiled,replay, or none with a reference")
    audit.add_argument(
        "--vary", help="sizes (a second batch shape), calls (inference), or none; default: both"
    )
    audit.add_argument("--forward-only", dest="backward", action="store_false", help="judge no gradient")
    audit.add_argument("--seed", help="default: 42")
    audit.add_argument("--timeout", help="seconds for each compile and its runs; default: 1800")
    _add_reporting(audit)

    watch = commands.add_parser(
        "watch",
        help="run a script, and report each kernel that the compiler lost",
        usage="%(prog)s [-h] [--mode MODE] [--json FILE] SCRIPT.py [ARGS ...]",
    )
    watch.add_argument("--mode", default="compiled", help="compiled (default) or replay")
    watch.add_argument("--json", metavar="FILE", type=Path, help="save the findings")
    watch.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT.py", help="and its own arguments")

    doctor = commands.add_parser("doctor", help="what compiling breaks with the installed torch and Liger")
    doctor.add_argument("--mode", default="compiled", help="compiled (default) or replay")
    doctor.add_argument("--json", metavar="FILE", type=Path, help="save the outcome of each call")

    render = commands.add_parser("render", help="run a batch of notebooks into a results folder")
    render.add_argument(
        "batch", nargs="?", type=Path, help="a batch file or one notebook; default: normlab's own notebooks"
    )
    render.add_argument("--out", metavar="DIR", type=Path, help="default: results/<device>-torch<version>")
    render.add_argument(
        "--only", metavar="NAME", action="append", default=[], help="a run or a notebook; repeatable"
    )
    render.add_argument(
        "-p", nargs=2, metavar=("NAME", "VALUE"), action="append", default=[], help="set a parameter"
    )
    render.add_argument("--resume", action="store_true", help="run only what is missing or out of date")
    render.add_argument(
        "--help-notebook", action="store_true", help="show the notebooks' parameters, and stop"
    )

    diff = commands.add_parser("diff", help="what changed between two results folders or data files")
    diff.add_argument("old", type=Path)
    diff.add_argument("new", type=Path)

    notebooks = commands.add_parser("notebooks", help="copy the notebooks and batch files out for editing")
    notebooks.add_argument(
        "folder", type=Path, nargs="?", default=Path("notebooks"), help="default: %(default)s"
    )

    emulate = commands.add_parser(
        "emulate",
        help="run a script or a module whose Triton kernels would need a GPU",
        usage="%(prog)s [-h] (SCRIPT.py | -m MODULE) [ARGS ...]",
    )
    emulate.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its own arguments"
    )
    emulate.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT.py", help="and its own arguments")
    return parser


def _named_outputs(argv: list[str]) -> tuple[Path | None, Path | None]:
    """Those of a command line that is wrong in some other way."""
    if not argv or argv[0] not in ("check", "audit", "watch", "doctor"):
        return None, None
    parser = _Parser(add_help=False)
    for flag in ("--json", "--scripts"):
        parser.add_argument(flag, type=Path, nargs="?")
    if argv[0] == "watch":  # flags after the script's name are the script's own
        parser.add_argument("--mode", nargs="?")
        parser.add_argument("words", nargs=argparse.REMAINDER)
    named, _ = parser.parse_known_args(argv[1:])
    return named.json, named.scripts if argv[0] in ("check", "audit") else None


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    """Also removes what an earlier run left under the names of this one's outputs."""
    try:
        arguments = _parser().parse_args(argv)
    except UsageError:
        outputs.remove_old(*_named_outputs(argv))
        raise
    outputs.remove_old(arguments.json, arguments.scripts)
    outputs.refuse_unwritable(arguments.json, arguments.scripts)
    arguments.line = shlex.join(["normlab", *(word for word in argv if word != "--resume")])
    return arguments
