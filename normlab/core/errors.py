"""The errors that users see as one line, and help in wording them."""

import difflib
from collections.abc import Iterable

USE_A_REFERENCE = (
    "say what it should compute with --reference and --example (reference= and example= in Python)"
)


class UsageError(ValueError):
    """Bad input. The message is one line that names the cause."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [f"UsageError: {self}"]


class HostError(UsageError):
    """The machine broke the run, as with a full disk. That says nothing of the target."""


class JobFailed(RuntimeError):
    """A job raised, or the worker died or ran out of time."""


class NotApplicable(UsageError):
    """The reference can't take this case. A probe is then skipped, and a case that was asked for refused."""


class CannotEmulate(Exception):
    """The kernel uses something that only a GPU can run. That is a gap in the check, not a fault."""


def unknown(what: str, given: object, choices: Iterable[str]) -> UsageError:
    valid = list(choices)
    nearest = difflib.get_close_matches(str(given).lower(), valid, n=1)
    hint = f" (did you mean {nearest[0]}?)" if nearest else ""
    advice = f"choose from {', '.join(valid)}" if valid else "there is none to choose from"
    return UsageError(f"unknown {what} {str(given)[:80]!r}{hint}; {advice}")
