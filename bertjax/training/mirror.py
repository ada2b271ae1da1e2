"""A local folder whose log files are copied to a run in a bucket."""

import logging
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bertjax import files
from bertjax.errors import UserError, first_line

log = logging.getLogger(__name__)

SECONDS_BETWEEN_COPIES = 60


class Mirror:
    def __init__(self, run: Path) -> None:
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.folder = Path(self._scratch.name)
        self._run, self._thread, self._copied = run, ThreadPoolExecutor(1), time.monotonic()

    def copy(self) -> bool:
        """Returns whether the copy succeeded. Raises only if another job has taken the run over."""
        return self._thread.submit(self._try_to_copy).result()

    def copy_if_due(self) -> None:
        """In the background, and never fatal: the next checkpoint waits for a copy of its own."""
        if time.monotonic() > self._copied + SECONDS_BETWEEN_COPIES:
            self._copied = time.monotonic()
            self._thread.submit(self._try_to_copy)

    def close(self) -> None:
        with self._scratch, self._thread:
            self.copy()

    def _copy(self) -> None:
        files.confirm_claims()
        for path in (self.folder / "metrics.jsonl", *self.folder.glob("tensorboard/*")):
            target = self._run / path.relative_to(self.folder).as_posix()
            files.write_atomically(target, path.read_bytes())

    def _try_to_copy(self) -> bool:
        try:
            self._copy()
        except UserError:
            raise
        except Exception as error:  # The network's errors are of many kinds.
            log.warning(f"The log was not copied to {self._run}: {first_line(error)}")
            return False
        return True
