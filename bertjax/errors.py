"""Errors that a user can act on."""

import difflib
from collections.abc import Iterable

HOST_LOST = 4
"""The exit status for a lost host or a stalled run."""


class UserError(Exception):
    """A mistake in the input. The message names the cause and the remedy."""


class DivergedError(Exception):
    """Training met a number that is not finite. The message names the step."""


class HostLostError(Exception):
    """Another host of the job has failed."""


class Stopped(KeyboardInterrupt):
    """A signal asked training to stop, and it has saved."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal


def first_line(error: BaseException) -> str:
    """Enough of a library's error to quote in one of ours."""
    return str(error).strip().partition("\n")[0]


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that points from a misspelt name to the nearest known one."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    if nearest:
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(names)}." if len(names) <= 20 else "--help lists them all."
