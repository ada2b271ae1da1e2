"""Reads each step's metrics one step late, so that the device never waits for the host."""

import datetime
import functools
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from rich import progress

from bertjax.batching.batches import Batch, Batches, prefetch
from bertjax.config import TrainingConfig
from bertjax.errors import DivergedError
from bertjax.terminal import console
from bertjax.training.log import Entry, History
from bertjax.training.step import Terms

log = logging.getLogger(__name__)

# MERGED: A phase's steps as calls of a compiled program, loaded ahead. A call may hold several
# MERGED: steps.


class Call(NamedTuple):
    steps: list[int]
    """For each, the count of the steps before it."""
    batch: Batch
    """On the devices. Several steps' batches are stacked."""
    tokens: list[int]


def calls(
    batches: Batches,
    first: int,
    steps: Iterable[int],
    size: int,
    ends_call: Callable[[int], bool],
    put: Callable[[Batch], Batch],
) -> Iterator[Call]:
    """A call has `size` steps or one, so that only two programs are compiled. `first` is the
    phase's first step, and `ends_call` says whether the loop needs the state after a step."""
    load = functools.partial(_load, batches, first, size, put)
    return itertools.chain.from_iterable(prefetch(load, _groups(steps, size, ends_call)))


def _groups(
    steps: Iterable[int], size: int, ends_call: Callable[[int], bool]
) -> Iterator[list[int]]:
    group: list[int] = []
    for step in steps:
        group.append(step)
        if (step + 1) % size == 0 or len(group) == size or ends_call(step + 1):
            yield group
            group = []
    if group:
        yield group


def _load(
    batches: Batches, first: int, size: int, put: Callable[[Batch], Batch], steps: list[int]
) -> list[Call]:
    rows, tokens = zip(*(batches.load(step - first) for step in steps), strict=True)
    if len(steps) == size > 1 and len({batch.shapes for batch in rows}) == 1:
        return [Call(steps, put(jax.tree.map(lambda *each: np.stack(each), *rows)), list(tokens))]
    return [Call([s], put(batch), [n]) for s, batch, n in zip(steps, rows, tokens, strict=True)]


# MERGED: A progress bar on a terminal, and an occasional line anywhere else.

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


class Launched(NamedTuple):
    """A call that the device may still be running."""

    call: Call
    metrics: Terms
    ideal_seconds: float
    """What a token would take at the hardware's peak."""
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

    def launched(self, call: Launched) -> None:
        self._compiling += call.compile_seconds
        if self._pending and self._is_logged(entry := self.finish()):
            self.record(entry)
        self._pending = call

    def finish(self) -> Entry:
        """Waits for the call that was launched last, and gives its last step's entry. The steps of
        one call share its speed."""
        assert self._pending
        (call, metrics, ideal_seconds, _), self._pending = self._pending, None
        columns = {name: np.ravel(values) for name, values in jax.device_get(metrics).items()}
        self._tokens += sum(call.tokens)
        self._ideal += sum(call.tokens) * ideal_seconds
        seconds = max(time.perf_counter() - self._since - self._compiling, 1e-9)
        speed = {"tokens_per_second": self._tokens / seconds, "mfu": self._ideal / seconds}
        for index, (step, tokens) in enumerate(zip(call.steps, call.tokens, strict=True)):
            figures = {name: float(values[index]) for name, values in columns.items()}
            check_finite(step + 1, figures)
            entry = {"step": step + 1, "loss": figures["loss"], **figures, "tokens": tokens}
            entry |= speed | {"time": time.time()}
            if self._compiling:
                entry["compile_seconds"] = self._compiling
            if step != call.steps[-1] and self._is_logged(entry):
                self.record(entry)
        self._progress.show(entry)
        return entry

    def _is_logged(self, entry: Entry) -> bool:
        return entry["step"] == 1 or entry["step"] % self._every == 0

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
