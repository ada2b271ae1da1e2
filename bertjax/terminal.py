"""The one console for progress, so that log lines and progress bars do not tear each other."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, TypeVar

from rich import progress
from rich.cells import cell_len
from rich.console import Console

T = TypeVar("T")


def discard(stream: IO[str]) -> None:
    """For a stream whose reader has gone. Every later write would fail, even the flush at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Work goes on with nobody to watch it. Rich would exit, before a run could save."""
        discard(self.file)


console = _Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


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


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines with the first column to the left, and the others to the right."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def line(row: Sequence[str]) -> str:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        rest = (gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))
        return "  ".join(["", row[0] + gaps[0], *rest]).rstrip()

    return [line(row) for row in rows]


# MERGED: Progress on stderr: a bar on a terminal, and occasional log lines elsewhere.

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10.0


@contextlib.contextmanager
def show_progress(
    label: str, total: int, unit: str | None = None
) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with how much is done: bytes, unless a unit is named."""
    if not console.is_terminal:
        whole = f"{total:,} {unit}" if unit else f"{total / 1e6:.1f} MB"
        last = time.monotonic()

        def log(done: int) -> None:
            nonlocal last
            if time.monotonic() - last >= SECONDS_BETWEEN_LINES:
                last = time.monotonic()
                logger.info("%s: %.0f%% of %s.", label, 100 * done / (total or 1), whole)

        yield log
        return
    speed = [] if unit else [progress.TransferSpeedColumn()]
    columns = (*progress.Progress.get_default_columns(), *speed)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done)
