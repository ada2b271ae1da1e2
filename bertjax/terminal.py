"""The one console for progress, so that log lines and progress bars do not tear each other."""

import logging
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console

T = TypeVar("T")

console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        console.print("Warning: " * warning + self.format(record), style="yellow" * warning or None)


def show_log() -> None:
    """Sends the package's log to stderr, unless the program has set up the bertjax logger."""
    logger = logging.getLogger("bertjax")
    if not logger.handlers and logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
        logger.addHandler(_Handler())
        logger.propagate = False


def counted(items: Iterable[T], unit: str) -> Iterator[T]:
    """Shows a running count on a terminal, for work whose size is not known beforehand."""
    if not console.is_terminal:
        yield from items
        return
    with console.status("compiling") as status:
        for count, item in enumerate(items, 1):
            status.update(f"{count:,} {unit}")
            yield item
