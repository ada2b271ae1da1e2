"""Finds, reads and verifies a run's checkpoints, which are its checkpoints/STEP folders.

Orbax does not notice a changed bit, so every array has a checksum. A failed read is either damage,
after which an earlier step is used, or a fault of the disk or network, after which nothing moves.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from bertjax.errors import DamagedError, LaterFormatError, UnreadableError, UserError, first_line
from bertjax.io import buckets, files
from bertjax.kernels import heap
from bertjax.sharding.hosts import gather
from bertjax.sharding.rules import path_name

log = logging.getLogger(__name__)

T = TypeVar("T")

KIND = "checkpoint"
VERSION = 1
_INFO_KEYS = (
    "format",
    "version",
    "step",
    "heads",
    "milestone",
    "best",
    "lowest",
    "checksums",
    "log",
)
BYTES_READ_BACK_AT_ONCE = 2**29
BYTES_RESTORED_AT_ONCE = 2**26
"""On a CPU, where the buffers of a read share their memory with the arrays."""
_BAD_IN_BUCKET = re.compile(r"[#?*\[\t\r\n]")
# In order: roots that etils takes for buckets, a text that Orbax rewrites, TensorStore's suffix
# for locks and its separator, and bytes that are not UTF-8.
_BAD_ON_DISK = re.compile(r"^/(gs|s3|az|hf)/|gs:/|\.__lock/|\\|[\ud800-\udfff]")
# TensorStore raises ValueError for everything, and names the cause in the text.
_NOT_CONTENT = re.compile(
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|ABORTED|CANCELLED|UNAUTHENTICATED"
    r"|PERMISSION_DENIED|UNKNOWN|INTERNAL): |os_error_code='(?!2')|curl_code="
)
_PARSING_ERRORS = (ValueError, LookupError, TypeError, AttributeError, AssertionError)


class _Failure(NamedTuple):
    cause: str
    is_damage: bool
    """True if the content is wrong or missing, and false if the disk or the network failed."""


def check_path(run: Path) -> None:
    """Raises for a path where Orbax can neither write nor read a checkpoint."""
    path = f"{files.absolute(run)}/"
    if found := (_BAD_IN_BUCKET if files.is_remote(run) else _BAD_ON_DISK).search(path):
        raise UserError(
            f"Orbax cannot keep checkpoints in {path!r}, because of the {found[0]!a} in that path. "
            "Give the run a path without it."
        )


def saved_steps(run: Path) -> list[int]:
    """Returns the steps that were saved in full: a save ends by renaming its folder or, in a
    bucket, by writing a commit file."""
    folder = run / "checkpoints"
    names = [name for name in files.names_in(folder) if name.isdecimal()]
    if files.is_remote(run):
        names = [name for name in names if (folder / name / buckets.COMMITTED).exists()]
    return sorted(map(int, names))


def holds_checkpoints(folder: Path) -> bool:
    """Returns whether a run, or any run of a sweep, has something to resume from."""
    return folder.is_dir() and any(
        saved_steps(run) for run in (folder, *folder.iterdir()) if (run / "checkpoints").is_dir()
    )


def candidates(run: Path, step: int | None) -> list[int]:
    """Returns the steps to try loading: the one that is named, or else the run's best, or else
    all of them from the latest down."""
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
    """Returns the first step that `read` finds undamaged, and what it read."""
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
    """Moves damaged checkpoints to the run's damaged/ folder."""
    for step in damaged:
        places = (run / "damaged" / f"{step}-{number}" for number in itertools.count(1))
        aside = next(place for place in places if not place.exists())
        aside.parent.mkdir(exist_ok=True)
        files.move_folder(run / "checkpoints" / str(step), aside)
        log.info(f"Moved the damaged step {step:,} to {aside}.")


def complete_merges(run: Path) -> None:
    """Writes the array index that Orbax left out where its glob misread the run's path.

    All the arrays of such a checkpoint are there, in each host's own files.
    """
    for step, item in itertools.product(saved_steps(run), ("params", "optimizer")):
        folder = files.absolute(run / "checkpoints" / str(step) / item)
        names = files.names_in(folder)
        if "ocdbt.process_0" in names and not {"manifest.ocdbt", "d"} & {*names}:
            try:
                ocp.PyTreeCheckpointHandler().finalize(buckets.literal_path(folder))
            except Exception as error:  # Reading the step then says what is wrong with it.
                log.warning(f"The index of {folder} is missing: {first_line(error)}")


def saved_heads(run: Path, step: int) -> list[str]:
    return _info(run, step)["heads"]


def saved_shapes(run: Path, step: int, item: str = "params") -> Any:
    """Returns the shapes and types of a step's `params` or `optimizer`, without reading them."""
    folder = files.absolute(run / "checkpoints" / str(step) / item)
    try:
        with contextlib.closing(ocp.PyTreeCheckpointHandler()) as reader:
            tree = reader.metadata(buckets.literal_path(folder)).tree
    except Exception as error:  # Orbax and TensorStore report damage in many ways.
        raise _error(run, step, _failure(error)) from None
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def saved_best(run: Path, step: int) -> int | None:
    """Returns the step that the run stood for when this one was saved, unless simply its latest."""
    return _info(run, step).get("best")


def saved_lowest(run: Path, step: int) -> dict[str, Any] | None:
    """Returns pretraining's record of its lowest held-out loss up to this step."""
    return _info(run, step).get("lowest")


def saved_checksums(run: Path, step: int, item: str = "params") -> dict[str, int]:
    return _info(run, step)["checksums"][item]


def saved_calibration(run: Path, step: int) -> dict[str, Any]:
    """Returns the figures that were fitted to this step's weights, such as a decision threshold."""
    found = {k: x for k, x in _info(run, step).items() if k not in _INFO_KEYS and x is not None}
    return {name: tuple(x) if isinstance(x, list) else x for name, x in found.items()}


def saved_log_lines(run: Path, step: int) -> list[str]:
    """Returns the lines that had not reached the run's metrics.jsonl when this step was saved."""
    return _info(run, step).get("log", [])


def is_milestone(run: Path, step: int) -> bool:
    try:
        return _info(run, step)["milestone"]
    except UserError:
        return True  # What cannot be read is not ours to delete.


def restore(run: Path, step: int, item: str, like: Any) -> Any:
    """Reads the part of `params` or `optimizer` that `like` describes, onto its shardings."""
    check_path(run)
    if not jax.tree.leaves(wanted := as_stored(like)):  # Plain SGD has no state.
        return _from_stored({}, like)
    saved = _info(run, step)["checksums"][item]
    for path, _ in jax.tree.leaves_with_path(wanted):
        if path_name(path) not in saved:
            raise UserError(f"Step {step} of {run} lacks {item}/{path_name(path)}.")
    tree, failure = _read_in_parts(files.absolute(run / "checkpoints" / str(step) / item), wanted)
    # A host reads only its own shards, and all must fall back together.
    if failures := [_Failure(*each) for each in gather(failure) if each]:
        cause, is_damage = min(failures, key=lambda each: each.is_damage)
        raise _error(run, step, _Failure(f"cannot read {item}: {cause}", is_damage))
    _compare(run, step, item, checksums(tree), saved)
    return _from_stored(tree, like)


def read_back(run: Path, step: int, items: dict[str, Any]) -> None:
    """Raises unless every array of these items reads as it was saved.

    One host can do it alone and beside training: it uses no device, and holds few arrays at once.
    """
    saved = _info(run, step)["checksums"]
    for item, like in items.items():
        for part in _parts(like, BYTES_READ_BACK_AT_ONCE):
            tree, failure = _read_tree(files.absolute(run / "checkpoints" / str(step) / item), part)
            if failure:
                raise _error(run, step, failure)
            found = {path_name(at): _host_checksum(x) for at, x in jax.tree.leaves_with_path(tree)}
            _compare(run, step, item, found, saved[item])


def _read_in_parts(folder: Path, like: Any) -> tuple[Any, _Failure | None]:
    if jax.default_backend() != "cpu":
        return _read_tree(folder, like)
    arrays: list[Any] = []
    for part in _parts(like, BYTES_RESTORED_AT_ONCE):
        if arrays:
            heap.release()
        tree, failure = _read_tree(folder, part)
        if failure:
            return None, failure
        arrays += jax.block_until_ready(jax.tree.leaves(tree))
    return jax.tree.unflatten(jax.tree.structure(like), arrays), None


def _parts(like: Any, size: int) -> Iterator[Any]:
    """Yields `like` in parts of bounded size, with None in place of the other parts' leaves."""
    leaves, shape = jax.tree.flatten(like)
    starts = itertools.accumulate((x.size * x.dtype.itemsize for x in leaves[:-1]), initial=0)
    groups = [start // size for start in starts]
    for wanted in dict.fromkeys(groups):
        pairs = zip(leaves, groups, strict=True)
        yield jax.tree.unflatten(shape, [x if group == wanted else None for x, group in pairs])


def _compare(run: Path, step: int, item: str, found: dict[str, int], saved: dict[str, int]) -> None:
    if changed := [name for name in found if found[name] != saved[name]]:
        raise _error(run, step, _Failure(f"{item}/{changed[0]} is not as it was saved", True))


def new_info(step: int, **fields: Any) -> dict[str, Any]:
    """Returns a checkpoint's info record, with a digest of itself."""
    # Every record of version 1 has a threshold, which is null unless one was calibrated.
    info = {"format": f"bertjax-{KIND}", "version": VERSION, "step": step, "threshold": None}
    return info | fields | {"digest": files.digest(info | fields)}


def _info(run: Path, step: int) -> dict[str, Any]:
    path = run / "checkpoints" / str(step) / "info" / "metadata"
    try:
        info = files.read_record(path, KIND, VERSION)
    except LaterFormatError:
        raise
    except Exception as error:  # A bucket's client has errors of its own.
        is_damage = isinstance(error, UserError) and not isinstance(error, UnreadableError)
        raise _error(run, step, _Failure(first_line(error), is_damage)) from None
    if info.pop("digest", None) not in (None, files.digest(info)):
        raise _error(run, step, _Failure("info/metadata is not as it was saved", True))
    return info


def _error(run: Path, step: int, failure: _Failure) -> UserError:
    cause = failure.cause.rstrip(".")
    if failure.is_damage:
        return DamagedError(f"Step {step:,} of {run} is damaged ({cause}).")
    return UnreadableError(
        f"Step {step:,} of {run} cannot be read at present ({cause}). Nothing was moved or "
        "deleted. Check the disk or the network, and run the same command again."
    )


def as_stored(tree: Any) -> Any:
    """Returns a tree of arrays, or of their shapes, in the form that a checkpoint holds.

    Dicts stay as they are. Any other container, such as an Optax state, becomes one dict of its
    arrays by path, so that no checkpoint depends on a library's classes. An array with no
    elements, which Orbax refuses, is left out.
    """
    if isinstance(tree, dict):
        return {str(name): as_stored(x) for name, x in tree.items() if getattr(x, "size", 1)}
    if not jax.tree_util.all_leaves([tree]):
        leaves = jax.tree.leaves_with_path(tree)
        return {path_name(path): as_stored(x) for path, x in leaves if x.size}
    if not _is_random_key(tree):
        return tree
    if isinstance(tree, jax.Array):
        return jax.random.key_data(tree)
    return jax.eval_shape(jax.random.key_data, tree).update(sharding=tree.sharding)


def _from_stored(stored: Any, like: Any) -> Any:
    """Undoes `as_stored`."""
    arrays = {path_name(path): x for path, x in jax.tree.leaves_with_path(stored)}

    def array(path: Any, wanted: Any) -> Any:
        if not wanted.size and path_name(path) not in arrays:
            return jnp.zeros(wanted.shape, wanted.dtype, device=wanted.sharding)
        found = arrays[path_name(path)]
        return jax.random.wrap_key_data(found) if _is_random_key(wanted) else found

    return jax.tree.map_with_path(array, like)


def _is_random_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def checksums(tree: Any) -> dict[str, int]:
    """Returns the sum of each array's bits modulo 2^32, which is the same on any mesh.

    Elements are added as unsigned integers, and those wider than 32 bits as several.
    """
    return {path_name(path): int(_sum(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)}


@jax.jit
def _sum(array: Any) -> Any:
    return _words(array).sum(dtype=jnp.uint32)


def _host_checksum(array: np.ndarray) -> int:
    """Returns the same sum for one array, without using a device."""
    return int(_words(array).sum(dtype=np.uint32))


def _words(array: Any) -> Any:
    return array[None].view(f"uint{8 * min(array.dtype.itemsize, 4)}")


def _read_tree(folder: Path, like: Any) -> tuple[Any, _Failure | None]:
    """Returns the tree that `like` describes, or else the failure of a second attempt.

    A leaf with no sharding is read into the host's memory.
    """
    tree, failure = _attempt(folder, like)
    if failure:
        tree, failure = _attempt(folder, like)
    if failure and failure.is_damage and not files.is_remote(folder):
        try:
            _read_every_file(folder)  # Orbax calls a file that it cannot reach missing.
        except OSError as error:
            if not files.is_missing(error):
                return None, _Failure(files.reason(error), False)
    return tree, failure


def _attempt(folder: Path, like: Any) -> tuple[Any, _Failure | None]:
    logging.getLogger("absl").setLevel(logging.ERROR)
    shape, like = jax.tree.structure(like), _pruned(like)
    wanted = jax.tree.map(_restore_args, like)
    arguments = ocp.args.PyTreeRestore(like, restore_args=wanted, partial_restore=True)
    registry = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, _Arrays()), (np.ndarray, _HostArrays())
    )
    handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
    try:
        # Unlike a Checkpointer, the handler does not wait for a host that has failed.
        with contextlib.closing(handler) as reader:
            tree = reader.restore(buckets.literal_path(folder), args=arguments)
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax and TensorStore report damage in many ways.
        return None, _failure(error)
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array | np.ndarray)]
    if len(arrays) != len(jax.tree.leaves(like)):
        return None, _Failure("an array is missing", True)
    return jax.tree.unflatten(shape, arrays), None


def _restore_args(leaf: Any) -> Any:
    if leaf.sharding is None:
        return ocp.RestoreArgs(restore_type=np.ndarray)
    return ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape, dtype=leaf.dtype)


def _failure(error: BaseException) -> _Failure:
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    root = chain[-1]
    is_content = (
        files.is_missing(root) if isinstance(root, OSError) else isinstance(root, _PARSING_ERRORS)
    )
    is_damage = is_content and not any(_NOT_CONTENT.search(str(each)) for each in chain)
    return _Failure(first_line(root)[:150] or type(root).__name__, is_damage)


def _read_every_file(folder: Path) -> None:
    def fail(error: OSError) -> None:
        raise error

    for parent, _, names in os.walk(folder, onerror=fail):
        for name in names:
            files.file_hash(Path(parent, name))


def _pruned(tree: Any) -> Any:
    """Drops empty dicts, which Orbax takes for leaves and cannot match to a fuller tree."""
    if not isinstance(tree, dict):
        return tree
    return {name: _pruned(part) for name, part in tree.items() if jax.tree.leaves(part)}


class _Draining:
    async def deserialize(self, *arguments: Any, **options: Any) -> Any:
        """After a failure Orbax abandons the other reads, and each would print a traceback."""
        before = asyncio.all_tasks()
        try:
            return await super().deserialize(*arguments, **options)  # type: ignore[misc]
        except Exception:
            while others := asyncio.all_tasks() - before:
                await asyncio.gather(*others, return_exceptions=True)
            raise


class _Arrays(_Draining, ocp.type_handlers.ArrayHandler):
    pass


class _HostArrays(_Draining, ocp.type_handlers.NumpyHandler):
    pass
