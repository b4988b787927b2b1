"""The command line. Exit codes: 0 fine, 1 a fault or a regression, 2 bad usage or a broken run."""

import atexit
import signal
import sys
import traceback
from contextlib import suppress
from typing import Any

from normlab.core.errors import UsageError
from normlab.report.terminal import say

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _run(argv: list[str]) -> int:
    # Imported here, so that an interrupt during the imports is handled, and --help does not wait for pandas.
    from normlab.cli.arguments import parse_arguments
    from normlab.session.session import shared_session

    arguments = parse_arguments(argv)
    if arguments.command == "check" and arguments.vary is None:  # they start while pandas is imported
        shared_session().expect_many_cases()
    from normlab.cli.commands import COMMANDS

    code = COMMANDS[arguments.command](arguments)
    atexit.register(shared_session().close)  # or else the workers are stopped one after the other
    return code


def _complaint(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"normlab: {error.filename}: {error.strerror}"
    if isinstance(error, UsageError | OSError):
        return f"normlab: {' '.join(str(error).split())}"
    return "".join(traceback.format_exception(error)).rstrip()


def main(argv: list[str] | None = None) -> int:
    received: list[int] = []

    def interrupt(number: int, _frame: Any) -> None:
        received.append(number)
        raise KeyboardInterrupt

    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except (Exception, KeyboardInterrupt) as error:  # Python's own exit code would be 1, which means a fault
        with suppress(OSError, KeyboardInterrupt):
            # A library may have turned the interrupt into another error.
            if received or isinstance(error, KeyboardInterrupt):
                say("\r" * sys.stderr.isatty() + "normlab: interrupted", sys.stderr)  # over the echoed ^C
            else:
                say(_complaint(error), sys.stderr)
    finally:
        for number in _STOP_SIGNALS:  # the last handler to be added runs first, so none breaks the cleanup
            atexit.register(signal.signal, number, signal.SIG_IGN)
    return 2
