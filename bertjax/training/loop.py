"""The one training loop, for pretraining and fine-tuning alike."""

import functools
import logging
import math
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from jax.sharding import Mesh

from bertjax.batching.batches import Batches
from bertjax.checkpoints.saving import Saver
from bertjax.config import CheckpointConfig, TrainingConfig
from bertjax.errors import Stopped
from bertjax.kernels.heap import flat_peak
from bertjax.kernels.peak import peak_flops
from bertjax.models.transformer import flops_per_token
from bertjax.sharding.hosts import Votes, gather
from bertjax.tasks.task import Objective, Params
from bertjax.training.best_step import BestStep, HeldOutSet
from bertjax.training.callbacks import Callbacks, Verdict
from bertjax.training.entries import by_part, split_name
from bertjax.training.log import Entry, Selection
from bertjax.training.memory import fit_to_memory
from bertjax.training.monitor import Monitor, check_finite, is_logged
from bertjax.training.profile import Profiler
from bertjax.training.programs import LARGE_ON_CPU, Programs, load_calls
from bertjax.training.signals import explained_errors, stop_requests, watchdog
from bertjax.training.state import State, bytes_per_device, is_finite

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Phase:
    """A range of steps with one sequence length."""

    steps: range
    batches: Batches
    evaluate: Callable[[Programs, Params], Entry] | None
    """Returns the scores, each with eval_ before its name, or half_ if it is of half of the set.
    Any other figure that it returns was calibrated for these weights, as a decision threshold is,
    and is saved in their checkpoint. A tuple of such figures is not logged."""
    baselines: Entry = field(default_factory=dict)
    """Constant figures to log beside each evaluation."""
    early_evaluations: Collection[int] = ()
    """The steps after which to evaluate, besides the regular ones."""
    evaluates_start: bool = False
    """Whether the weights are evaluated before the first step too. That is logged as step 0, which
    has no checkpoint, and so is never the best."""
    epochs: Callable[[int], Entry] | None = None
    """Returns how far each source of a mixture has been read after so many steps."""


def train(
    config: TrainingConfig,
    task: Objective,
    mesh: Mesh,
    phases: Sequence[Phase],
    state: State,
    run: Path,
    start: int,
    selection: Selection | None = None,
    lowest: BestStep | None = None,
    callbacks: Callbacks | None = None,
) -> Entry:
    """Trains from step `start` to the end or to config.stop_at, and returns the last log entry.

    With a `selection`, the run stands for its best checkpoint and may stop early. With `lowest`,
    it stands for its best only if it ends clearly worse. If a callback stops the run, the entry
    that is returned has `stopped`.
    """
    remaining = _steps_between(config, start, min(config.steps, config.stop_at or config.steps))
    end = remaining[-1] + 1 if remaining else start
    per_call = 1 if config.profile else config.compute.steps_per_call
    callbacks = callbacks if callbacks and callbacks.on_any_host() else None
    verdict, stopped = Verdict(), False
    with (
        stop_requests() as signals,
        watchdog(config.hosts) as heartbeat,
        closing(Monitor(run, config, start, end)) as monitor,
        closing(Saver(run, config.checkpoint)) as saver,
        closing(Profiler(run, remaining, config.profile)) as profiler,
        explained_errors(),
        flat_peak() if mesh.devices.flat[0].platform == "cpu" else nullcontext(),
    ):
        history, timer = monitor.history, _SaveTimer(config.checkpoint, mesh)
        for phase in phases:
            first = phase.steps.start
            steps = _steps_between(config, max(start, first), min(end, phase.steps.stop))
            if not steps or verdict.stops or (selection and selection.exhausted(history.entries)):
                continue
            # A pause must not add a candidate for the best step that an unpaused run would lack.
            last = phase.steps.stop if selection else steps[-1] + 1
            programs = Programs(config, task, mesh, phase.batches.layout, state, run)
            monitor.start_phase(programs, _announce(config, task, mesh, phase, programs))
            batches = fit_to_memory(programs, state, phase.batches, mesh, run)
            if phase.evaluates_start and start == 0:
                monitor.record_start(_evaluate_start(phase, programs, state))
                heartbeat()

            ends_call = functools.partial(_needs_state, config, phase, bool(callbacks))
            for call in load_calls(batches, first, steps, per_call, ends_call, programs.put):
                # Train. This returns at once, while the devices work.
                profiler.before(call.steps[0], programs.training_program(state, call.batch), state)
                state, metrics = programs.train(state, call.batch, *call.steps)
                monitor.launched(call, metrics)
                heartbeat()

                done = call.steps[-1] + 1
                signal, save_is_due = timer.agree(done, max(signals, default=0))
                is_planned = _is_evaluated(config, phase, done)
                evaluating = done == last or is_planned
                saving = bool(signal) or save_is_due or done == end
                # Saves by the clock or a signal get no callback, since their steps vary.
                calling = callbacks and (evaluating or done == end or ends_call(done))
                if not (evaluating or saving or calling):
                    continue

                # Evaluate and log, before saving, so that every checkpoint's step is in the log.
                entry = monitor.finish()
                if evaluating or saving:
                    profiler.finish(state)
                scores: Entry = {}
                calibrated: Entry = {}
                if evaluating and phase.evaluate:
                    scores, calibrated = _report(done, phase.evaluate(programs, state.params))
                    entry |= scores | _numbers(calibrated) | phase.baselines
                if phase.epochs and (evaluating or saving):
                    entry |= phase.epochs(done)
                if callbacks and calling:
                    verdict = callbacks.call(
                        config, mesh, run, state.params, entry, history.entries, calibrated
                    )
                    saving |= verdict.stops
                    heartbeat()
                    # Pretraining is evaluated where it pauses, as it is at stop_at.
                    pauses = verdict.stops and not (verdict.error or evaluating or selection)
                    if pauses and phase.evaluate:
                        entry |= _report(done, phase.evaluate(programs, state.params))[0]
                        entry |= phase.baselines
                    if phase.epochs and verdict.stops:
                        entry |= phase.epochs(done)
                if evaluating:
                    _report_parts(entry)
                monitor.record(entry)
                best = selection.best(history.entries) if selection else None
                exhausted = selection and selection.exhausted(history.entries)
                if lowest and scores and is_planned:
                    held_out = _compare_alike(lowest, phase, programs, state, saver)
                    saving |= lowest.offer(done, scores, held_out, done == config.steps)
                    best = lowest.in_place_of(scores) if done == config.steps else None

                # Save, in the background.
                if saving or best == done or exhausted:
                    check_finite(done, {"a_weight": 0.0 if is_finite(state) else math.nan})
                    notes = best, calibrated, history.flush(), lowest.record if lowest else None
                    saver.save(done, state.params, state.optimizer, *notes)
                    if programs.on_cpu and bytes_per_device(state) >= LARGE_ON_CPU:
                        saver.wait()  # Its buffers then take the place of a step's scratch.
                    history.refresh_plot()
                    timer.saved()

                # Stop, if the scores have stalled, a signal has come or a callback has asked.
                if exhausted and done < config.steps:
                    log.info(f"Stopping early at step {done:,}. The best was step {best:,}.")
                    break
                if verdict.stops:
                    stopped = done < config.steps
                    break
                if signal and done < end:
                    saver.wait()
                    raise Stopped(signal, f"Saved step {done}. The same command resumes.")
                monitor.restart_clock()
        saver.wait(is_last=True)
    last_entry = history.entries[-1] if history.entries else {"step": start}
    saved = f"Saved step {last_entry['step']:,}. The same call resumes."
    if verdict.error:
        verdict.error.add_note(f"A callback raised this. {saved}")
        raise verdict.error
    if stopped:
        log.info(f"A callback stopped the run. {saved}")
    # A signal during the last save must still stop a sweep from starting its next run.
    if signal := max(gather(max(signals, default=0))):
        raise Stopped(signal, "The last step is saved. The same command does whatever is left.")
    return last_entry | {"stopped": True} if stopped else last_entry


def _steps_between(config: TrainingConfig, start: int, end: int) -> Sequence[int]:
    """Returns the steps to run, counted from 0, less those of --skip, which counts from 1."""
    steps = range(start, end)
    skipped = {number - 1 for numbers in config.skipped for number in numbers}
    return [step for step in steps if step not in skipped] if skipped else steps


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _is_evaluated(config: TrainingConfig, phase: Phase, step: int) -> bool:
    """Returns whether a run that never pauses evaluates after this many steps."""
    is_regular = step == phase.steps.stop or _is_due(step, config.evaluation.every)
    return is_regular or step in phase.early_evaluations


def _needs_state(config: TrainingConfig, phase: Phase, calling: bool, step: int) -> bool:
    """Returns whether an evaluation, a checkpoint or a callback is due after this many steps."""
    if calling and is_logged(config, step):
        return True
    periods = (config.evaluation.every, config.checkpoint.every, config.checkpoint.milestone)
    return step in phase.early_evaluations or any(_is_due(step, every) for every in periods)


def _compare_alike(
    lowest: BestStep, phase: Phase, programs: Programs, state: State, saver: Saver
) -> HeldOutSet:
    """Returns the phase's held-out set, having scored the best step on it if need be."""
    assert phase.evaluate
    held_out = HeldOutSet(phase.batches.layout.length, phase.baselines["held_out_examples"])
    if not lowest.is_comparable(held_out):
        saver.wait()
        lowest.score_again(held_out, functools.partial(phase.evaluate, programs), state.params)
    return held_out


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


def _report(step: int, figures: Entry) -> tuple[Entry, Entry]:
    """Logs an evaluation, and returns its scores and its calibrated figures apart."""
    check_finite(step, _numbers(figures))
    scores = {name: x for name, x in figures.items() if name.startswith(("eval_", "half_"))}
    whole = {k: x for k, x in scores.items() if k.startswith("eval_") and not split_name(k)[1]}
    shown = (f"{name.removeprefix('eval_')} {x:.3f}" for name, x in whole.items())
    log.info(f"Held out at step {step}: {'  '.join(shown)}")
    return scores, {name: x for name, x in figures.items() if name not in scores}


def _numbers(figures: Entry) -> Entry:
    return {name: x for name, x in figures.items() if not isinstance(x, tuple)}


def _report_parts(entry: Entry) -> None:
    """Logs a line for each source, and for each entry of --eval-data."""
    for part, figures in by_part(entry).items():
        figures.pop("held_out_examples", None)
        shown = (f"{name.removeprefix('eval_')} {x:.3f}" for name, x in figures.items())
        log.info(f"  {part}: {'  '.join(shown)}")


def _evaluate_start(phase: Phase, programs: Programs, state: State) -> Entry:
    assert phase.evaluate
    entry = _report(0, phase.evaluate(programs, state.params))[0] | phase.baselines
    _report_parts(entry)
    return entry | phase.epochs(0) if phase.epochs else entry


class _SaveTimer:
    """Makes all hosts stop or save at the same step, although their signals and clocks differ."""

    def __init__(self, config: CheckpointConfig, mesh: Mesh) -> None:
        self._config, self._votes, self._saves = config, Votes(mesh), 0
        self.saved()

    def saved(self) -> None:
        self._saves, self._since = self._saves + 1, time.monotonic()

    def agree(self, step: int, signal: int) -> tuple[int, bool]:
        """Returns the signal that any host has had, or 0, and whether a checkpoint is due."""
        minutes, periods = self._config.minutes, (self._config.every, self._config.milestone)
        overdue = minutes is not None and time.monotonic() > self._since + 60 * minutes
        # Votes are read a step late, so each names the save it asks for, which may be done by then.
        signal, wanted = self._votes.cast([signal, self._saves * overdue])
        return signal, wanted == self._saves or any(_is_due(step, every) for every in periods)
