"""Progress through a corpus, on stderr: a bar on a terminal, and occasional log lines elsewhere."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from rich import progress

from bertjax.terminal import console

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10.0


@contextlib.contextmanager
def show_progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the number of bytes done."""
    if not console.is_terminal:
        last = time.monotonic()

        def log(done: int) -> None:
            nonlocal last
            if time.monotonic() - last >= SECONDS_BETWEEN_LINES:
                last = time.monotonic()
                logger.info("%s: %.0f%% of %.1f MB.", label, 100 * done / (total or 1), total / 1e6)

        yield log
        return
    columns = (*progress.Progress.get_default_columns(), progress.TransferSpeedColumn())
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done)
