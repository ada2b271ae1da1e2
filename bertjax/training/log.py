"""A run's metrics.jsonl, its copies (TensorBoard, a plot, W&B), and the best step that it shows."""

import functools
import importlib
import io
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from bertjax.config import TrainingConfig
from bertjax.errors import UserError, first_line
from bertjax.io import files
from bertjax.sharding.hosts import is_leader
from bertjax.training.entries import Entry as Entry
from bertjax.training.entries import parse_lines, split_name
from bertjax.training.tracker import Tracker

log = logging.getLogger(__name__)

EVENTS = "events.out.tfevents.bertjax"
PLOTTED_SCORES = ("accuracy", "f1", "pearson", "perplexity", "bits_per_byte")
DRAWN_ENTRIES = 5000
NAMED_PARTS = 10
SECONDS_BETWEEN_PLOTS = 600
SECONDS_BETWEEN_COPIES = 60


class History:
    """A run's log. Every host keeps the entries, and host 0 writes them.

    A bucket cannot append, so there the files grow in a local folder and are copied now and then.
    """

    def __init__(self, run: Path, step: int, config: TrainingConfig) -> None:
        """Forgets what followed `step`, since those steps are about to run again."""
        self._run, self._plotted, self._writes = run, time.monotonic(), is_leader()
        # Before its first checkpoint a run may change any setting, so step 0 is scored again too.
        logged = _read_log(run, step or -1)
        self.entries = [entry for entry, _ in logged]
        if not self._writes:
            return
        self._mirror = _Mirror(run) if files.is_remote(run) else None
        folder = self._mirror.folder if self._mirror else run
        self._copied = 0
        self._tracker = Tracker(run, folder, config)
        files.write_atomically(folder / "metrics.jsonl", b"".join(x + b"\n" for _, x in logged))
        self._metrics = (folder / "metrics.jsonl").open("ab")
        (folder / "tensorboard").mkdir(exist_ok=True)
        for earlier in (run / "tensorboard").glob(f"{EVENTS}.*"):
            earlier.unlink()
        # A new name tells a TensorBoard that is already running to read it from the start.
        self._events = _tensorboard().RecordWriter(
            str((folder / "tensorboard").resolve() / f"{EVENTS}.{time.time_ns()}")
        )
        for entry in thinned(self.entries):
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
            image, self._plotted = plot(thinned(self.entries)), time.monotonic()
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


@dataclass(frozen=True)
class Selection:
    """Picks the best step and decides on early stopping, from the log alone, so that both survive
    a resume."""

    metric: str
    patience: int | None = None
    lower_is_better: bool = False

    def merit(self, value: float) -> float:
        """Returns the score with a sign that makes higher better."""
        return -value if self.lower_is_better else value

    def best(self, entries: Sequence[Entry]) -> int | None:
        """Returns the step with the best score. Of equal scores, the latest wins."""
        merits = self._merits(entries)
        return max(reversed(merits), key=merits.__getitem__, default=None)

    def exhausted(self, entries: Sequence[Entry]) -> bool:
        """Returns whether `patience` evaluations have passed with no better score."""
        merits = list(self._merits(entries).values())
        if not merits or self.patience is None:
            return False
        return len(merits) - 1 - merits.index(max(merits)) >= self.patience

    def _merits(self, entries: Sequence[Entry]) -> dict[int, float]:
        key = f"eval_{self.metric}"
        return {entry["step"]: self.merit(entry[key]) for entry in entries if key in entry}


def read_entries(run: Path, last_step: int) -> list[Entry]:
    """Returns the entries up to a step. A last line that a kill cut short is ignored."""
    return [entry for entry, _ in _read_log(run, last_step)]


def thinned(entries: list[Entry]) -> list[Entry]:
    """Returns as many evenly spaced entries as a curve can show, with the first, the last and
    every evaluation."""
    stride, last = -(-len(entries) // DRAWN_ENTRIES), len(entries) - 1
    return [
        entry
        for index, entry in enumerate(entries)
        if index % stride == 0 or index == last or "eval_" in "".join(entry)
    ]


def _read_log(run: Path, last_step: int) -> list[tuple[Entry, bytes]]:
    """Returns each entry with its line, so that a long log need not be encoded again."""
    path = run / "metrics.jsonl"
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    entries = list(parse_lines(lines, path))
    if files.is_remote(run) and last_step > (logged := entries[-1][0]["step"] if entries else 0):
        from bertjax.checkpoints import steps  # Orbax takes seconds to import.

        # The copy of the log failed, so the checkpoint holds the rest.
        if last_step in steps.saved_steps(run):
            saved = parse_lines(map(str.encode, steps.saved_log_lines(run, last_step)), path)
            entries += [(entry, line) for entry, line in saved if entry["step"] > logged]
    return [(entry, line) for entry, line in entries if entry["step"] <= last_step]


def _line(entry: Entry) -> bytes:
    return files.to_json(entry).encode() + b"\n"


def _event(entry: Entry) -> bytes:
    event = _tensorboard().proto.event_pb2.Event(step=entry["step"], wall_time=entry["time"])
    for name, value in entry.items():
        if name not in ("step", "time"):
            event.summary.value.add(tag=name, simple_value=value)
    return event.SerializeToString()


@functools.cache
def _tensorboard() -> Any:
    """Imports tensorboardX without PyTorch, which it would load for seconds if installed."""
    hidden = sys.modules.setdefault("torch", cast(Any, None)) is None
    try:
        return importlib.import_module("tensorboardX")
    finally:
        if hidden:
            del sys.modules["torch"]


def plot(entries: list[dict[str, Any]]) -> bytes:
    """Returns a PNG image of the losses, the scores, the learning rate and the speed."""
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(name for entry in entries for name in entry))
    terms = [name for name in names if name.endswith("_loss") and not name.startswith("eval_")]
    terms = [name.removeprefix("unigram_") for name in terms] or ["loss"]
    scores = [name for name in PLOTTED_SCORES if f"eval_{name}" in names]
    rates = ["learning_rate"] * ("learning_rate" in names)
    panels = [*dict.fromkeys(terms), *scores, *rates, "tokens_per_second"]
    parts = [name for name in names if name.startswith("eval_loss/")]
    columns = len(panels) + bool(parts)
    figure = Figure(figsize=(3.6 * columns, 3.2), layout="constrained")
    every = figure.subplots(1, columns)
    if parts:
        _plot_parts(every[-1], entries, parts)
    styles = {"": ("training", "C0-"), "eval_": ("held out", "C1o-"), "unigram_": ("unigram", "k:")}
    for axes, panel in zip(every, panels, strict=False):
        for prefix, (label, style) in styles.items():
            if points := [(e["step"], e[prefix + panel]) for e in entries if prefix + panel in e]:
                axes.plot(*zip(*points, strict=True), style, label=label, markersize=3, linewidth=1)
        axes.set(title=panel.replace("_", " "), xlabel="step")
        axes.locator_params(axis="x", nbins=5)
        if panel.endswith("loss"):
            axes.legend(frameon=False)
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A source's name may be in any script.
        figure.savefig(image, format="png", dpi=110)
    return image.getvalue()


def _plot_parts(axes: Any, entries: list[Entry], names: list[str]) -> None:
    for name in names:
        points = [(entry["step"], entry[name]) for entry in entries if name in entry]
        label = split_name(name)[1]
        axes.plot(*zip(*points, strict=True), "o-", label=label, markersize=3, linewidth=1)
    axes.set(title="held-out loss of each part", xlabel="step")
    axes.locator_params(axis="x", nbins=5)
    if len(names) <= NAMED_PARTS:
        axes.legend(frameon=False, fontsize="small")


class _Mirror:
    """A local folder whose log files are copied to a run in a bucket."""

    def __init__(self, run: Path) -> None:
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.folder = Path(self._scratch.name)
        self._run, self._thread, self._copied = run, ThreadPoolExecutor(1), time.monotonic()

    def copy(self) -> bool:
        """Returns whether the copy succeeded. Raises only if another job has taken the run over."""
        return self._thread.submit(self._try_to_copy).result()

    def copy_if_due(self) -> None:
        """Copies in the background, ignoring failure: the next checkpoint makes its own copy."""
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
