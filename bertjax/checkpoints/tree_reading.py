"""Reads a tree of arrays with Orbax, in a way that a run can go on from if it fails."""

import asyncio
import contextlib
import logging
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from bertjax import files, remote
from bertjax.errors import first_line

# TensorStore raises ValueError for everything, and names the cause in the text.
_NOT_CONTENT = re.compile(
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|ABORTED|CANCELLED|UNAUTHENTICATED"
    r"|PERMISSION_DENIED|UNKNOWN|INTERNAL): |os_error_code='(?!2')|curl_code="
)
_PARSING_ERRORS = (ValueError, LookupError, TypeError, AttributeError, AssertionError)


class Failure(NamedTuple):
    cause: str
    is_damage: bool
    """True if the content is wrong or missing, and false if the disk or the network failed."""


def read_tree(folder: Path, like: Any) -> tuple[Any, Failure | None]:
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
                return None, Failure(files.reason(error), False)
    return tree, failure


def _attempt(folder: Path, like: Any) -> tuple[Any, Failure | None]:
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
            tree = reader.restore(remote.literal_path(folder), args=arguments)
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax and TensorStore report damage in many ways.
        return None, _failure(error)
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array | np.ndarray)]
    if len(arrays) != len(jax.tree.leaves(like)):
        return None, Failure("an array is missing", True)
    return jax.tree.unflatten(shape, arrays), None


def _restore_args(leaf: Any) -> Any:
    if leaf.sharding is None:
        return ocp.RestoreArgs(restore_type=np.ndarray)
    return ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape, dtype=leaf.dtype)


def _failure(error: BaseException) -> Failure:
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    root = chain[-1]
    is_content = (
        files.is_missing(root) if isinstance(root, OSError) else isinstance(root, _PARSING_ERRORS)
    )
    is_damage = is_content and not any(_NOT_CONTENT.search(str(each)) for each in chain)
    return Failure(first_line(root)[:150] or type(root).__name__, is_damage)


def _read_every_file(folder: Path) -> None:
    def fail(error: OSError) -> None:
        raise error

    for parent, _, names in os.walk(folder, onerror=fail):
        for name in names:
            files.file_hash(Path(parent, name))


def _pruned(tree: Any) -> Any:
    """Orbax takes an empty dict for a leaf, and fails where the stored tree has more."""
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
