"""A run's metrics.jsonl, and the TensorBoard events and plot that are drawn from it."""

import json
import logging
import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bertjax import files
from bertjax.config import TrainingConfig
from bertjax.errors import first_line
from bertjax.sharding.hosts import is_leader
from bertjax.training.curves import plot
from bertjax.training.mirror import Mirror
from bertjax.training.tracking import Tracker

log = logging.getLogger(__name__)

Entry = dict[str, Any]

EVENTS = "events.out.tfevents.bertjax"
SECONDS_BETWEEN_PLOTS = 600


def read_entries(run: Path, last_step: int) -> list[Entry]:
    """The entries up to a step. A kill may have cut the last line, but never one that was saved."""
    path = run / "metrics.jsonl"
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    entries = _entries(lines)
    if files.is_remote(run) and last_step > (logged := entries[-1]["step"] if entries else 0):
        from bertjax.checkpoints import steps  # Orbax takes seconds to import.

        # The copy of the log failed, so the checkpoint holds the rest.
        if last_step in steps.saved_steps(run):
            entries += [
                e for e in _entries(steps.saved_log_lines(run, last_step)) if e["step"] > logged
            ]
    return [entry for entry in entries if entry["step"] <= last_step]


def _entries(lines: Iterable[str | bytes]) -> list[Entry]:
    entries = []
    for line in lines:
        try:
            entry = json.loads(line)
        except ValueError:
            continue
        entries.append({key: math.nan if value is None else value for key, value in entry.items()})
    return entries


class History:
    """Every host keeps the entries, and host 0 writes them.

    A bucket cannot append, so there the files grow in a local folder and are copied now and then.
    """

    def __init__(self, run: Path, step: int, config: TrainingConfig) -> None:
        """Forgets what followed `step`, since those steps are about to run again."""
        from tensorboardX.record_writer import RecordWriter

        self._run, self._plotted, self._writes = run, time.monotonic(), is_leader()
        self.entries = read_entries(run, step)
        if not self._writes:
            return
        self._mirror = Mirror(run) if files.is_remote(run) else None
        folder = self._mirror.folder if self._mirror else run
        self._copied = 0
        self._tracker = Tracker(run, folder, config)
        files.write_atomically(folder / "metrics.jsonl", b"".join(map(_line, self.entries)))
        self._metrics = (folder / "metrics.jsonl").open("ab")
        (folder / "tensorboard").mkdir(exist_ok=True)
        for earlier in (run / "tensorboard").glob(f"{EVENTS}.*"):
            earlier.unlink()
        # A new name tells a TensorBoard that is already running to read it from the start.
        self._events = RecordWriter(
            str((folder / "tensorboard").resolve() / f"{EVENTS}.{time.time_ns()}")
        )
        for entry in self.entries:
            self._events.write(_event(entry))

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        if not self._writes:
            return
        self._tracker.add(entry)
        self._metrics.write(_line(entry))
        self._metrics.flush()
        self._events.write(_event(entry))
        self._events.flush()
        if self._mirror:
            self._mirror.copy_if_due()

    def flush(self) -> list[str]:
        """Copies the log to a run in a bucket. Returns the lines that may not have arrived, for the
        checkpoint to hold, since a resumed run finds its best step from the log."""
        if not (self._writes and self._mirror):
            return []
        if self._mirror.copy():
            self._copied = len(self.entries)
        return [files.to_json(entry) for entry in self.entries[self._copied :]]

    def refresh_plot(self, force: bool = False) -> None:
        due = force or time.monotonic() > self._plotted + SECONDS_BETWEEN_PLOTS
        if self._writes and self.entries and due:
            image, self._plotted = plot(self.entries), time.monotonic()
            try:
                files.write_atomically(self._run / "curves.png", image)
            except Exception as error:  # The network's errors are of many kinds.
                log.warning(f"The plot was not written to {self._run}: {first_line(error)}")

    def close(self) -> None:
        if self._writes:
            self._metrics.close()
            self._events.close()
            self._tracker.close()
            if self._mirror:
                self._mirror.close()
        self.refresh_plot(force=True)


def _line(entry: Entry) -> bytes:
    return files.to_json(entry).encode() + b"\n"


def _event(entry: Entry) -> bytes:
    from tensorboardX.proto import event_pb2

    event: Any = event_pb2.Event(step=entry["step"], wall_time=entry["time"])
    for name, value in entry.items():
        if name not in ("step", "time"):
            event.summary.value.add(tag=name, simple_value=value)
    return event.SerializeToString()
