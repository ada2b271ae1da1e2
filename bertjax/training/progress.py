"""A progress bar on a terminal, and an occasional line anywhere else."""

import datetime
import logging
import time

from rich import progress

from bertjax.terminal import console
from bertjax.training.history import Entry

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 15


class Progress:
    def __init__(self, start: int, end: int) -> None:
        self._end = end
        self._first: tuple[int, float] | None = None
        self._printed = -float("inf")
        columns = (
            progress.MofNCompleteColumn(),
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}"),
        )
        self._bar = progress.Progress(
            *columns, console=console, disable=not console.is_terminal, refresh_per_second=2
        )
        self._task = self._bar.add_task("compiling", completed=start, total=end)
        self._bar.start()

    def show(self, entry: Entry) -> None:
        step, now = entry["step"], time.monotonic()
        self._first = self._first or (step, now)
        status = (
            f"loss {entry['loss']:.3f}  {entry['tokens_per_second']:,.0f} tokens/s  "
            f"MFU {entry['mfu']:.0%}"
        )
        if step > self._first[0]:
            left = (self._end - step) * (now - self._first[1]) / (step - self._first[0])
            status += f"  {datetime.timedelta(seconds=round(left))} left"
        self._bar.update(self._task, completed=step, description=status)
        if not console.is_terminal and now > self._printed + SECONDS_BETWEEN_LINES:
            log.info(f"Step {step}/{self._end}  {status}")
            self._printed = now

    def close(self) -> None:
        if console.is_terminal:
            self._bar.stop()
