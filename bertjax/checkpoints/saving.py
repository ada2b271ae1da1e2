"""Writes checkpoints in the background, and deletes old ones once a later one is read back."""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from bertjax.checkpoints import steps
from bertjax.checkpoints.steps import checksums
from bertjax.config import CheckpointConfig
from bertjax.errors import DamagedError, UnreadableError, UserError, disk_fault, first_line
from bertjax.io import buckets, files
from bertjax.sharding.hosts import is_leader, on_leader

log = logging.getLogger(__name__)

UNSAVED = ".no-checkpoint-yet"
"""A file that a run holds from its first step to its first checkpoint."""


class Saver:
    """Saves a run's checkpoints. Every host must make the same calls."""

    def __init__(self, run: Path, config: CheckpointConfig) -> None:
        logging.getLogger("absl").setLevel(logging.ERROR)
        for library in ("absl", "asyncio"):
            logging.getLogger(library).addFilter(_is_news)
        self._run, self._config = run, config
        self._folder = files.absolute(run / "checkpoints")
        saved = steps.saved_steps(run) if is_leader() else []
        # Earlier milestones are kept too, whatever checkpoint.milestone is now.
        self._milestones = {step for step in saved if steps.is_milestone(run, step)}
        if saved:
            (run / UNSAVED).unlink(missing_ok=True)
        elif is_leader():
            files.write_atomically(run / UNSAVED, b"")
        self._thread = ThreadPoolExecutor(1)
        self._written: Future[None] | None = None
        self._checked: Future[None] | None = None
        # With these options Orbax deletes no finished step.
        options = ocp.CheckpointManagerOptions(cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(buckets.literal_path(self._folder), options=options)

    def save(
        self,
        step: int,
        params: Any,
        optimizer: Any,
        best: int | None = None,
        calibrated: Mapping[str, Any] | None = None,
        log_lines: Sequence[str] = (),
        lowest: Mapping[str, Any] | None = None,
    ) -> None:
        """Starts a save, and returns once the arrays are copied from the devices.

        The run stands for its `best` step, which is never deleted. Nor is the step in `lowest`,
        pretraining's record of its lowest held-out loss. `calibrated` holds figures that were
        fitted to these weights, and `log_lines` those that the run's metrics.jsonl still lacks.
        """
        self.wait()
        trees = steps.as_stored({"params": params, "optimizer": optimizer})
        info = steps.new_info(
            step,
            heads=list(params["heads"]),
            milestone=self._is_milestone(step),
            best=best,
            **(calibrated or {}),
            checksums={item: checksums(tree) for item, tree in trees.items()},
            **({"log": list(log_lines)} if log_lines else {}),
            **({"lowest": lowest} if lowest else {}),
        )
        # Orbax refuses a tree with no arrays, as plain SGD's state is.
        trees = {item: tree for item, tree in trees.items() if jax.tree.leaves(tree)}
        items = ocp.args.Composite(
            info=ocp.args.JsonSave(info),
            **{item: ocp.args.PyTreeSave(tree) for item, tree in trees.items()},
        )
        with self._writing():
            self._manager.save(step, args=items, force=True)
        self._written = written = self._thread.submit(self._manager.wait_until_finished)
        if is_leader():
            shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), trees)
            kept = lowest["step"] if lowest else best
            self._checked = self._thread.submit(self._check, written, step, shapes, kept)

    def wait(self, is_last: bool = False) -> None:
        """Returns once the latest step is written and read back. A transient read error is
        only logged, unless this step is the run's last."""
        if self._await_write():
            on_leader(lambda: self._await_check(is_last))

    def close(self) -> None:
        """Finishes this host's work. It waits for no other host, which may not be stopping."""
        with self._thread:
            self._await_write()
            self._await_check(is_last=False)
        with self._writing():
            self._manager.close()

    def _await_write(self) -> bool:
        written, self._written = self._written, None
        if written:
            with self._writing():
                written.result()
        return written is not None

    def _await_check(self, is_last: bool) -> None:
        checked, self._checked = self._checked, None
        try:
            if checked:
                checked.result()
        except DamagedError as error:
            raise DamagedError(
                f"{error} It was saved just now, so check the disk. No earlier step was deleted, "
                "and the same command resumes from the latest whole one."
            ) from None
        except UnreadableError as error:
            if is_last:
                raise
            log.warning(f"Earlier steps stay until a later one has been read back. {error}")

    def _check(self, written: Future[None], step: int, shapes: Any, best: int | None) -> None:
        if written.exception():
            return
        with contextlib.suppress(Exception):  # The next save tries again.
            (self._run / UNSAVED).unlink(missing_ok=True)
        steps.read_back(self._run, step, shapes)
        try:
            self._delete_old_steps(step, best)
        except Exception as error:  # The network's errors are of many kinds.
            log.warning(f"Old steps stay in {self._folder} for now: {first_line(error)}")

    def _delete_old_steps(self, latest: int, best: int | None) -> None:
        saved = [step for step in steps.saved_steps(self._run) if step <= latest]
        for step in saved[: -self._config.keep]:
            if step != best and step not in self._milestones and not self._is_milestone(step):
                files.remove_folder(self._folder / str(step))
        if not files.is_remote(self._folder):
            for half_deleted in self._folder.glob("*.removed"):
                files.delete(half_deleted)

    def _is_milestone(self, step: int) -> bool:
        return bool(self._config.milestone and step % self._config.milestone == 0)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (fault := disk_fault(error)):
                raise
            message = f"Cannot save in {self._folder}, where earlier steps are still whole: {fault}"
            raise UserError(message) from None


def check_never_saved(run: Path) -> None:
    """Raises if a run with no checkpoints once had some: a new start would replace its log."""
    metrics, found = run / "metrics.jsonl", []
    if metrics.exists() and not (run / UNSAVED).exists() and metrics.read_bytes():
        found.append(metrics.name)
    if (run / "results.json").exists():
        found.append("results.json")
    if found:
        raise UserError(
            f"{run} holds a run whose checkpoints are gone, and a new start would replace its "
            f"{' and '.join(found)}. Put checkpoints/ back to resume, or give another --out. To "
            f"start again here, first move {' and '.join(found)} away."
        )


def _is_news(record: logging.LogRecord) -> bool:
    """Filters out the line that Orbax logs for every array on a full disk, before it raises."""
    return not disk_fault(f"{record.getMessage()} {record.exc_info}")
