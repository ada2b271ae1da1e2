"""Errors that a user can act on."""

import difflib
import re
from collections.abc import Iterable, Sequence

HOST_LOST = 4
"""The exit status for a lost host or a stalled run."""
_DISK_FAULTS = {
    "No space left on device|quota exceeded|File too large": "Free some space",
    "Read-only file system|Permission denied": "Check the folder's permissions",
}


class UserError(Exception):
    """A mistake in the input. The message names the cause and the remedy."""


class DamagedError(UserError):
    """Something that bertjax stored is not as it was written."""


class UnreadableError(UserError):
    """The disk or the network failed to give a file, whose content may well be sound."""


class LaterFormatError(UserError):
    """Something was stored by a later bertjax."""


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


def disk_fault(error: BaseException | str) -> str | None:
    """The cause and the remedy, if a disk is full or closed. Libraries pass on only the words."""
    for pattern, remedy in _DISK_FAULTS.items():
        if found := re.search(pattern, str(error)):
            return f"{found[0]}. {remedy}, and run the same command again."
    return None


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that points from a misspelt name to the nearest known one, or else lists them."""
    names = sorted(known)
    return did_you_mean(name, names) or f"Choose from: {some_of(names)}."


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Empty if no known name is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"Did you mean {nearest[0]}?" if nearest else ""


def some_of(names: Sequence[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)
