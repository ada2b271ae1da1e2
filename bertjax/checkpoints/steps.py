"""A run's checkpoints/STEP folders, written in the background by Orbax."""

import contextlib
import itertools
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import orbax.checkpoint as ocp

from bertjax import files, remote
from bertjax.checkpoints.checksums import checksums
from bertjax.checkpoints.tree_reading import read_tree
from bertjax.config import CheckpointConfig
from bertjax.errors import DamagedError, LaterFormatError, UserError, disk_fault
from bertjax.sharding.hosts import gather, is_leader
from bertjax.sharding.rules import path_name

log = logging.getLogger(__name__)

T = TypeVar("T")

KIND = "checkpoint"
VERSION = 1
TRASH = ".removed"


def saved_steps(run: Path) -> list[int]:
    """Whole checkpoints only: a save ends by naming its folder or, in a bucket, by marking it."""
    steps = [path for path in (run / "checkpoints").glob("*") if path.name.isdecimal()]
    if files.is_remote(run):
        steps = [path for path in steps if (path / remote.COMMITTED).exists()]
    return sorted(int(path.name) for path in steps)


def holds_checkpoints(folder: Path) -> bool:
    """Whether a run, or any run of a sweep, has something to resume from."""
    return folder.is_dir() and any(
        saved_steps(run) for run in (folder, *folder.iterdir()) if (run / "checkpoints").is_dir()
    )


def candidates(run: Path, step: int | None) -> list[int]:
    """The step that is named, or else the best if the run chooses one, or else all from the latest
    down, for `first_whole`."""
    saved = saved_steps(run)
    if not saved:
        raise UserError(f"{run} has no checkpoint yet.")
    if step is None:
        latest, info = first_whole(saved[::-1], lambda step: _info(run, step))
        if not (step := info.get("best")):
            return saved[saved.index(latest) :: -1]
    if step not in saved:
        raise UserError(f"{run} has no step {step}. It has: {', '.join(map(str, saved))}.")
    return [step]


def first_whole(choices: Sequence[int], read: Callable[[int], T]) -> tuple[int, T]:
    """The first step that is not damaged, and what `read` makes of it."""
    damage: list[str] = []
    for step in choices:
        try:
            result = read(step)
        except DamagedError as error:
            damage.append(str(error))
            continue
        if damage:
            log.warning(" ".join([*damage, f"Step {step:,} is used instead."]))
        return step, result
    remedy = "Restore it from a copy. If the run has a whole step, RUN@STEP gives its weights."
    raise DamagedError("\n".join([*damage, remedy]))


def set_aside(run: Path, damaged: Sequence[int]) -> None:
    for step in damaged:
        places = (run / "damaged" / f"{step}-{number}" for number in itertools.count(1))
        aside = next(place for place in places if not place.exists())
        aside.parent.mkdir(exist_ok=True)
        files.move_folder(run / "checkpoints" / str(step), aside)
        log.info(f"Moved the damaged step {step:,} to {aside}.")


class _KeepBest:
    """An Orbax preservation policy."""

    step: int | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        return [checkpoint.step == self.step for checkpoint in checkpoints]


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax logs a full disk once for every array, before it raises the error that we explain."""
    return not disk_fault(f"{record.getMessage()} {record.exc_info}")


class Saver:
    def __init__(self, run: Path, config: CheckpointConfig) -> None:
        logging.getLogger("absl").setLevel(logging.ERROR)
        for library in ("absl", "asyncio"):
            logging.getLogger(library).addFilter(_is_news)
        self._folder = files.absolute(run / "checkpoints")
        policies = ocp.checkpoint_managers
        self._milestone, self._best = config.milestone, _KeepBest()
        # Those of earlier starts stay too, whatever the setting is now.
        milestones = [step for step in saved_steps(run) if _is_milestone(run, step)]
        keep: list[Any] = [
            policies.LatestN(config.keep),
            policies.CustomSteps(milestones),
            self._best,
        ]
        if config.milestone:
            keep.append(policies.EveryNSteps(config.milestone))
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy(keep),
            cleanup_tmp_directories=True,
            # Old steps are moved before they are deleted, so none is ever half there.
            todelete_subdir=TRASH,
        )
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    def save(
        self,
        step: int,
        params: Any,
        moments: Any,
        best: int | None = None,
        threshold: float | None = None,
    ) -> None:
        """Returns once the arrays are copied from the devices. The `best` step so far stays."""
        self.wait()
        self._best.step = best
        info = {"format": f"bertjax-{KIND}", "version": VERSION, "step": step}
        info["heads"] = list(params["heads"])
        info["milestone"] = bool(self._milestone and step % self._milestone == 0)
        info |= {"best": best, "threshold": threshold}
        info["checksums"] = {"params": checksums(params), "optimizer": checksums(moments)}
        items = ocp.args.Composite(
            info=ocp.args.JsonSave(info | {"digest": files.digest(info)}),
            params=ocp.args.PyTreeSave(params),
            optimizer=ocp.args.PyTreeSave(moments),
        )
        with self._writing():
            self._manager.save(step, args=items, force=True)

    def wait(self) -> None:
        with self._writing():
            self._manager.wait_until_finished()
        if is_leader() and not files.is_remote(self._folder):
            shutil.rmtree(self._folder / TRASH, ignore_errors=True)

    def close(self) -> None:
        self.wait()
        self._manager.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (fault := disk_fault(error)):
                raise
            message = f"Cannot save in {self._folder}, where earlier steps are still whole: {fault}"
            raise UserError(message) from None


def saved_heads(run: Path, step: int) -> list[str]:
    return _info(run, step)["heads"]


def saved_checksums(run: Path, step: int) -> dict[str, int]:
    return _info(run, step)["checksums"]["params"]


def saved_threshold(run: Path, step: int) -> float | None:
    """The no-answer threshold that was tuned for these weights, if one was."""
    return _info(run, step).get("threshold")


def _is_milestone(run: Path, step: int) -> bool:
    try:
        return _info(run, step)["milestone"]
    except UserError:
        return True  # What cannot be read is not ours to delete.


def _info(run: Path, step: int) -> dict[str, Any]:
    path = run / "checkpoints" / str(step) / "info" / "metadata"
    try:
        info = files.read_record(path, KIND, VERSION)
    except LaterFormatError:
        raise
    except UserError as error:
        raise _damaged(run, step, str(error)) from None
    if info.pop("digest", None) not in (None, files.digest(info)):
        raise _damaged(run, step, "info/metadata is not as it was saved")
    return info


def _damaged(run: Path, step: int, cause: str) -> DamagedError:
    return DamagedError(f"Step {step:,} of {run} is damaged ({cause.rstrip('.')}).")


def restore(run: Path, step: int, item: str, like: Any) -> Any:
    """Reads the part of `params` or `optimizer` that `like` describes, onto its shardings."""
    saved = _info(run, step)["checksums"][item]
    for path, _ in jax.tree.leaves_with_path(like):
        if path_name(path) not in saved:
            raise UserError(f"Step {step} of {run} lacks {item}/{path_name(path)}.")
    tree, failure = read_tree(files.absolute(run / "checkpoints" / str(step) / item), like)
    # A host reads only its own shards, and all must fall back together.
    if failures := list(filter(None, gather(failure))):
        raise _damaged(run, step, f"cannot read {item}: {failures[0]}")
    if changed := [name for name, found in checksums(tree).items() if found != saved[name]]:
        raise _damaged(run, step, f"{item}/{changed[0]} is not as it was saved")
    return tree
