"""Checks of `pretrain`: on a mesh against one device, and across a kill."""

import dataclasses
import os
import signal
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from bertjax import files, pretrain
from bertjax.check.outcomes import REINSTALL, Outcome
from bertjax.check.samples import sample_run
from bertjax.checkpoints.steps import saved_checksums, saved_steps
from bertjax.config import ComputeConfig, PretrainConfig
from bertjax.kernels.backend import choose_dtype
from bertjax.sharding.hosts import on_leader
from bertjax.training.history import Entry, read_entries

STEPS = 12
SAVE_EVERY = 3
# Adam ignores the scale of a gradient, so a wrong all-reduce may show in its norm alone.
FIGURES = ("loss", "gradient_norm")
TOLERANCES = {"float32": (1e-4, 2e-3), "bfloat16": (5e-3, 5e-2)}
"""The largest relative difference of each figure from float32 on one CPU device."""
FALL = 0.9
"""The last loss must be below this share of the first."""

REMEDY_FOR_TRAINING = (
    "Mend any failure above first. If bertjax check passes with --compute.kernels reference or "
    f"--compute.dtype float32, train with that flag. Or {REINSTALL}."
)
REMEDY_FOR_RESUME = (
    "Give another --folder, to see whether the file system is at fault. If bertjax check passes "
    "with --compute.kernels reference, train with that flag."
)


def on_all_devices(folder: Path, compute: ComputeConfig) -> tuple[PretrainConfig, str]:
    """Returns the sample run's config for this machine, and the dtype that it will compute in."""
    dtype = choose_dtype(compute, jax.local_devices()[0]).name
    return sample_run(folder, jax.devices(), compute), dtype


def as_reference(config: PretrainConfig, folder: Path) -> PretrainConfig:
    """Returns the same run in plain float32 JAX on one device, on the samples in another folder."""
    plain = sample_run(folder, [None], ComputeConfig(kernels="reference", dtype="float32"))
    return dataclasses.replace(plain, batch_size=config.batch_size)


def train(config: PretrainConfig, run: Path, steps: int = STEPS) -> list[Entry]:
    """Trains or resumes up to a step, and returns the run's log."""
    pretrain.run(dataclasses.replace(config, out=str(run), stop_at=steps))
    return on_leader(lambda: read_entries(run, steps))


def compare(found: Sequence[Entry], wanted: Sequence[Entry], mesh: str, dtype: str) -> Outcome:
    """Judges a mesh's log by the reference's."""
    how, gaps = f"on {mesh} in {dtype}", []
    for name, tolerance in zip(FIGURES, TOLERANCES[dtype], strict=True):
        ours, theirs = (np.array([entry[name] for entry in log]) for log in (found, wanted))
        gap = np.abs(ours / theirs - 1)
        if not (close := gap <= tolerance).all():
            at = int(close.argmin())
            reason = (
                f"At step {at + 1}, the {name.replace('_', ' ')} is {ours[at]:.6g} {how}, but "
                f"{theirs[at]:.6g} on one CPU device. Rounding explains {tolerance:.2%} at most."
            )
            return Outcome("failed", reason, REMEDY_FOR_TRAINING)
        gaps.append(gap.max())
    first, last = found[0]["loss"], found[-1]["loss"]
    change = f"from {first:.2f} to {last:.2f} in {len(found)} steps {how}"
    if not last < FALL * first:
        return Outcome("failed", f"The loss did not fall: it went {change}.", REMEDY_FOR_TRAINING)
    reason = f"A BERT's loss fell {change}, within {gaps[0]:.0e} of one CPU device's."
    return Outcome("passed", reason)


def resumable(config: PretrainConfig) -> PretrainConfig:
    checkpoint = dataclasses.replace(config.checkpoint, every=SAVE_EVERY)
    return dataclasses.replace(config, deterministic=True, checkpoint=checkpoint)


def train_until_killed(config: PretrainConfig, run: Path) -> None:
    """Sends this process SIGKILL once it has trained past a checkpoint, as it writes the next."""

    def watch() -> None:
        while _saved_and_passed(config, run) is None:
            time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    pretrain.run(dataclasses.replace(config, out=str(run)))


def _saved_and_passed(config: PretrainConfig, run: Path) -> int | None:
    """Returns the latest checkpoint's step, if the log has gone past any checkpoint."""
    saved = saved_steps(run)
    passed = saved and any(entry["step"] > saved[0] for entry in read_entries(run, config.steps))
    return saved[-1] if passed else None


def check_resume(config: PretrainConfig, killed: Path, whole: Path) -> Outcome | None:
    """Resumes a killed run, and compares it with an uninterrupted one. Returns None if the run
    ended before it was due to be killed."""
    if (saved := on_leader(lambda: _saved_and_passed(config, killed))) is None:
        return None
    end, before = saved + SAVE_EVERY, on_leader(lambda: read_entries(killed, saved))
    resumed, wanted = train(config, killed, end), train(config, whole, end)
    # Entries carry their time, so a step that ran again would show.
    if files.to_json(resumed[:saved]) != files.to_json(before):
        reason = f"The killed run had saved step {saved}, but it did not resume from there."
        return Outcome("failed", reason, REMEDY_FOR_RESUME)
    for ours, theirs in zip(resumed, wanted, strict=True):
        for name in FIGURES:
            if ours[name] != theirs[name]:
                reason = (
                    f"At step {ours['step']}, the {name.replace('_', ' ')} is {ours[name]!r} in a "
                    f"run that resumed from step {saved}, but {theirs[name]!r} in an unbroken run."
                )
                return Outcome("failed", reason, REMEDY_FOR_RESUME)
    if on_leader(lambda: saved_checksums(killed, end) != saved_checksums(whole, end)):
        reason = f"At step {end}, the resumed run's weights differ from an unbroken run's."
        return Outcome("failed", reason, REMEDY_FOR_RESUME)
    reason = f"A killed run resumed from step {saved}, and matched an unbroken run bit for bit."
    return Outcome("passed", reason)
