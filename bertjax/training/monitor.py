"""Reads each step's metrics one step late, so that the device never waits for the host."""

import datetime
import math
import time
from pathlib import Path

import jax
import numpy as np

from bertjax.config import TrainingConfig
from bertjax.errors import DivergedError
from bertjax.terminal import ProgressBar
from bertjax.training.entries import Entry, totals
from bertjax.training.log import History
from bertjax.training.programs import Call, Programs
from bertjax.training.step import Terms


class Monitor:
    """Turns the metrics of each call into log entries and a progress bar.

    Speed counts all the time between two entries, less compiling, evaluating and saving.
    """

    def __init__(self, run: Path, config: TrainingConfig, start: int, end: int) -> None:
        self.history = History(run, start, config)
        self._bar = ProgressBar("compiling", end, start, lasting=True)
        self._config, self._end = config, end
        self._pending: tuple[Call, Terms] | None = None
        *_, so_far = (0, 0.0), *totals(self.history.entries, config.skipped)
        self._total_tokens, self._total_seconds = so_far
        self._first_shown: tuple[int, float] | None = None

    def start_phase(self, programs: Programs, ideal_seconds: float) -> None:
        """`ideal_seconds` is what a token would take at the hardware's peak."""
        self._programs, self._ideal_seconds = programs, ideal_seconds
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since, self._tokens = time.perf_counter(), 0
        self._compiled_before = self._programs.compile_seconds
        self._seconds_before = self._total_seconds

    def launched(self, call: Call, metrics: Terms) -> None:
        """Notes a call that the devices may still be running, and logs the one before it."""
        if self._pending and is_logged(self._config, (entry := self.finish())["step"]):
            self.record(entry)
        self._pending = call, metrics

    def finish(self) -> Entry:
        """Waits for the latest call, and returns its last step's entry. A call's steps share one
        figure for speed."""
        assert self._pending
        (call, metrics), self._pending = self._pending, None
        columns = {name: np.ravel(values) for name, values in jax.device_get(metrics).items()}
        self._tokens += sum(call.tokens)
        compiling = self._programs.compile_seconds - self._compiled_before
        seconds = max(time.perf_counter() - self._since - compiling, 1e-9)
        rate, self._total_seconds = self._tokens / seconds, self._seconds_before + seconds
        speed = {"tokens_per_second": rate, "mfu": rate * self._ideal_seconds}
        for index, (step, tokens) in enumerate(zip(call.steps, call.tokens, strict=True)):
            figures = {name: float(values[index]) for name, values in columns.items()}
            if figures.get("update_skipped"):  # optax.apply_if_finite left the weights alone.
                figures = {name: x for name, x in figures.items() if math.isfinite(x)}
            check_finite(step + 1, figures)
            loss_first = sorted(figures.items(), key=lambda figure: figure[0] != "loss")
            entry = {"step": step + 1, **dict(loss_first), "tokens": tokens}
            self._total_tokens += tokens
            entry["total_tokens"] = self._total_tokens
            entry["total_seconds"] = self._total_seconds - sum(call.tokens[index + 1 :]) / rate
            entry |= speed | {"time": time.time()}
            if compiling:
                entry["compile_seconds"] = compiling
            if step != call.steps[-1] and is_logged(self._config, step + 1):
                self.record(entry)
        self._show(entry)
        return entry

    def record(self, entry: Entry) -> None:
        self.restart_clock()
        self.history.add(entry)

    def record_start(self, scores: Entry) -> None:
        """Logs the scores from before the first step, which have no loss or speed beside them."""
        entry = {"step": 0, "total_tokens": 0, "total_seconds": 0.0, "time": time.time()}
        compiling = self._programs.compile_seconds - self._compiled_before
        self.record(entry | {"compile_seconds": compiling} | scores)

    def close(self) -> None:
        self._bar.close()
        self.history.close()

    def _show(self, entry: Entry) -> None:
        step, now = entry["step"], time.monotonic()
        first_step, first_time = self._first_shown = self._first_shown or (step, now)
        status = (
            f"loss {entry.get('loss', math.nan):.3f}  {entry['tokens_per_second']:,.0f} tokens/s  "
            f"MFU {entry['mfu']:.0%}"
        )
        if step > first_step:
            left = (self._end - step) * (now - first_time) / (step - first_step)
            status += f"  {datetime.timedelta(seconds=round(left))} left"
        self._bar.update(step, status, f"Step {step}/{self._end}  {status}")


def is_logged(config: TrainingConfig, step: int) -> bool:
    """Returns whether a step has a log entry even if it is neither evaluated nor saved."""
    return step == 1 or step % config.log.every == 0


def check_finite(step: int, metrics: dict[str, float]) -> None:
    """Raises DivergedError for a NaN or an infinity. The loss is named before any other."""
    for name in sorted(metrics, key=lambda name: name != "loss"):
        if not math.isfinite(metrics[name]):
            raise DivergedError(
                f"At step {step}, {name.replace('_', ' ')} is {metrics[name]}. That step was not "
                "saved. A lower learning rate or a longer warm-up usually helps: start a new run, "
                "from an earlier checkpoint if there is one."
            )
