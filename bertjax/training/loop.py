"""The one training loop."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jax.sharding import Mesh

from bertjax.batching.batches import Batches
from bertjax.checkpoints.saving import Saver
from bertjax.config import CheckpointConfig, TrainingConfig
from bertjax.errors import Stopped
from bertjax.kernels.peak import peak_flops
from bertjax.models.transformer import flops_per_token
from bertjax.sharding.hosts import Votes, gather
from bertjax.tasks.task import Objective, Params
from bertjax.training.log import Entry, Selection
from bertjax.training.memory import fitted
from bertjax.training.monitor import Launched, Monitor, calls, check_finite
from bertjax.training.profile import Profiler
from bertjax.training.programs import Programs
from bertjax.training.signals import explained_errors, stop_requests, watchdog
from bertjax.training.state import State, is_finite

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Phase:
    """A range of steps with one sequence length."""

    steps: range
    batches: Batches
    evaluate: Callable[[Programs, Params], Entry] | None
    """Gives the figures to log, with eval_ before the name of each score."""


def train(
    config: TrainingConfig,
    task: Objective,
    mesh: Mesh,
    phases: Sequence[Phase],
    state: State,
    run: Path,
    start: int,
    selection: Selection | None = None,
) -> Entry:
    """Trains from step `start` to the end or the pause, and returns the last entry of the log.

    A selection keeps the best checkpoint, and may end the run early.
    """
    remaining = _to_run(config, start, min(config.steps, config.stop_at or config.steps))
    end = remaining[-1] + 1 if remaining else start
    size = 1 if config.profile else config.compute.steps_per_call
    pauses = functools.partial(_pauses, config)
    with (
        stop_requests() as stops,
        watchdog(config.hosts) as beat,
        contextlib.closing(Monitor(run, config, start, end)) as monitor,
        contextlib.closing(Saver(run, config.checkpoint)) as saver,
        contextlib.closing(Profiler(run, remaining, config.profile)) as profiler,
        explained_errors(),
    ):
        entries, timing = monitor.history.entries, _SaveTiming(config.checkpoint, mesh)
        for phase in phases:
            steps = _to_run(config, max(start, phase.steps.start), min(end, phase.steps.stop))
            if not steps or (selection and selection.exhausted(entries)):
                continue
            # A pause must not add a candidate that a run without one would never see.
            last = phase.steps.stop if selection else steps[-1] + 1
            programs = Programs(config, task, mesh, phase.batches.layout, state, run)
            ideal_seconds = _announce(config, task, mesh, phase, programs)
            monitor.restart_clock()
            batches, compiled = fitted(programs, state, phase.batches, mesh), 0.0
            for call in calls(batches, phase.steps.start, steps, size, pauses, programs.put):
                profiler.before(call.steps[0], programs.training_program(state, call.batch), state)
                state, metrics = programs.train(state, call.batch, *call.steps)
                done, compiling = call.steps[-1] + 1, programs.compile_seconds - compiled
                compiled = programs.compile_seconds
                monitor.launched(Launched(call, metrics, ideal_seconds, compiling))
                beat()

                stopping, due = timing.agree(done, max(stops, default=0))
                evaluating = done == last or _due(done, config.evaluation.every)
                saving = stopping or due or done == end
                if not (evaluating or saving):
                    continue
                entry = monitor.finish()
                profiler.finish(state)
                if evaluating and phase.evaluate:
                    entry |= _announced(done, phase.evaluate(programs, state.params))
                # Logged first, so that every checkpoint's step is in the log.
                monitor.record(entry)
                best = selection.best(entries) if selection else None
                exhausted = bool(selection and selection.exhausted(entries))
                if saving or best == done or exhausted:
                    check_finite(done, {"a_weight": 0.0 if is_finite(state) else math.nan})
                    uncopied = monitor.history.flush()
                    saver.save(done, *state, best, entry.get("threshold"), uncopied)
                    monitor.history.refresh_plot()
                    timing.saved()
                if exhausted and done < config.steps:
                    log.info(f"Stopping early at step {done:,}. The best was step {best:,}.")
                    break
                if stopping and done < end:
                    saver.wait()
                    raise Stopped(stopping, f"Saved step {done}. The same command resumes.")
                monitor.restart_clock()
                compiled = programs.compile_seconds
        saver.wait(is_last=True)
    if late := max(gather(max(stops, default=0))):  # Or a sweep would start its next run.
        raise Stopped(late, "The last step is saved. The same command does whatever is left.")
    return entries[-1] if entries else {"step": start}


def _pauses(config: TrainingConfig, step: int) -> bool:
    periods = (config.evaluation.every, config.checkpoint.every, config.checkpoint.milestone)
    return any(_due(step, every) for every in periods)


def _announce(
    config: TrainingConfig, task: Objective, mesh: Mesh, phase: Phase, programs: Programs
) -> float:
    """Logs how a phase will run, and returns the seconds that a token takes at an MFU of 1."""
    length, examples = phase.batches.layout.length, sum(map(len, phase.batches.sources))
    epochs = len(phase.steps) * config.batch_size / examples
    log.info(
        f"Steps {phase.steps.start + 1:,} to {phase.steps.stop:,}: {config.batch_size} examples of "
        f"up to {length} tokens a step, {epochs:,.2f} epochs over {examples:,} examples."
    )
    peak, origin = peak_flops(mesh, programs.backend.dtype)
    log.info(f"Kernels: {programs.description}. MFU is of {origin}, {peak / 1e12:,.2f} TFLOP/s.")
    return flops_per_token(config.model, length, task.predicted_share) / peak


def _announced(step: int, figures: Entry) -> Entry:
    check_finite(step, figures)
    scores = {k.removeprefix("eval_"): v for k, v in figures.items() if k.startswith("eval_")}
    log.info(f"Held out at step {step}: " + "  ".join(f"{k} {v:.3f}" for k, v in scores.items()))
    return figures


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _to_run(config: TrainingConfig, start: int, end: int) -> Sequence[int]:
    """Here a step is the count of those before it, and in `skipped` its number from 1."""
    steps = range(start, end)
    left_out = {number - 1 for numbers in config.skipped for number in numbers}
    return [step for step in steps if step not in left_out] if left_out else steps


class _SaveTiming:
    """Signals and clocks differ between hosts, and all must save the same step."""

    def __init__(self, rule: CheckpointConfig, mesh: Mesh) -> None:
        self._rule, self._votes, self._saves = rule, Votes(mesh), 0
        self.saved()

    def saved(self) -> None:
        self._saves, self._since = self._saves + 1, time.monotonic()

    def agree(self, step: int, signal: int) -> tuple[int, bool]:
        """The signal that any host has had, or 0, and whether a checkpoint is due."""
        rule = self._rule
        overdue = rule.minutes is not None and time.monotonic() > self._since + 60 * rule.minutes
        # A vote gives the number of the save that it wants, since it may be counted after it.
        signal, wanted = self._votes.cast([signal, self._saves * overdue])
        return signal, wanted == self._saves or _due(step, rule.every) or _due(step, rule.milestone)
