"""Reads each step's metrics one step late, so that the device never waits for the host."""

import logging
import math
import time
from pathlib import Path
from typing import NamedTuple

import jax

from bertjax.config import TrainingConfig
from bertjax.errors import DivergedError
from bertjax.training.history import Entry, History
from bertjax.training.progress import Progress
from bertjax.training.step import Terms

log = logging.getLogger(__name__)


class Launched(NamedTuple):
    """A step that the device may still be running."""

    step: int
    metrics: Terms
    tokens: int
    ideal_seconds: float
    """What it would take at the hardware's peak."""
    compile_seconds: float


class Monitor:
    """Speed counts all the time between two entries but compiling, evaluating and saving."""

    def __init__(self, run: Path, config: TrainingConfig, start: int, end: int) -> None:
        self.history, self._progress = History(run, start, config), Progress(start, end)
        self._every = config.log.every
        self._pending: Launched | None = None
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since, self._tokens, self._ideal, self._compiling = time.perf_counter(), 0, 0.0, 0.0

    def launched(self, step: Launched) -> None:
        self._compiling += step.compile_seconds
        if self._pending:
            entry = self.finish()
            if entry["step"] == 1 or entry["step"] % self._every == 0:
                self.record(entry)
        self._pending = step

    def finish(self) -> Entry:
        """Waits for the step that was launched last."""
        assert self._pending
        done, self._pending = self._pending, None
        metrics = {name: float(value) for name, value in jax.device_get(done.metrics).items()}
        check_finite(done.step, metrics)
        self._tokens += done.tokens
        self._ideal += done.ideal_seconds
        seconds = max(time.perf_counter() - self._since - self._compiling, 1e-9)
        entry = {
            "step": done.step,
            "loss": metrics["loss"],
            **metrics,
            "tokens": done.tokens,
            "tokens_per_second": self._tokens / seconds,
            "mfu": self._ideal / seconds,
            "time": time.time(),
        }
        if self._compiling:
            entry["compile_seconds"] = self._compiling
        self._progress.show(entry)
        return entry

    def record(self, entry: Entry) -> None:
        self.restart_clock()
        self.history.add(entry)

    def close(self) -> None:
        self._progress.close()
        self.history.close()


def check_finite(step: int, metrics: dict[str, float]) -> None:
    for name in sorted(metrics, key=lambda name: name != "loss"):
        if not math.isfinite(metrics[name]):
            raise DivergedError(
                f"At step {step}, {name.replace('_', ' ')} is {metrics[name]}. That step was not "
                "saved. A lower learning rate or a longer warm-up usually helps: start a new run, "
                "from an earlier checkpoint if there is one."
            )
