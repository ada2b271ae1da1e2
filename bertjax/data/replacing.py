"""Replaces a token store by one that was built inside it, so that a kill leaves one of the two.

Writing the manifest is the swap, on a disk and in a bucket alike. It first names the new shards
where they were built, and then again once they are linked or copied to their usual places.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from bertjax import files, remote, swapping
from bertjax.data import building, store
from bertjax.errors import LaterFormatError, UnreadableError, UserError

STAGED = "next"
_STAGED_SHARD = f"{STAGED}/shards/"


def staging_folder(folder: Path) -> Path:
    return folder / "shards" / STAGED


def holds_work(folder: Path) -> bool:
    """Whether a store is finished, or has a finished shard."""
    names = files.names_in(folder / "shards")
    return (folder / store.MANIFEST).exists() or any(
        name.isdecimal() or name.startswith("part-") for name in names
    )


def other_work_error(folder: Path) -> UserError:
    return UserError(
        f"{folder} holds a token store of other text, another tokenizer or other settings. Give "
        "another --out, or --overwrite. Runs on the old store then cannot resume."
    )


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yields the folder to build the replacement in. After an error it stays only if the next
    attempt could use some of it."""
    staged = staging_folder(folder)
    try:
        yield staged
    except Exception:
        if not holds_work(staged):
            files.remove_folder(staged)
        raise


def tokenizer_folder(token_store: store.TokenStore) -> Path:
    """The folder of the store's tokenizer, even if a kill has interrupted its replacement."""
    folder = token_store.folder
    return (staging_folder(folder) if _is_swapping(token_store) else folder) / "tokenizer"


def swap(folder: Path) -> store.TokenStore:
    """Makes the finished store in the staging folder the store in `folder`."""
    staged = store.open_store(staging_folder(folder))
    if not files.is_remote(folder):
        swapping.copy_tree_permissions(folder, staged.folder)
    files.confirm_claims()
    _write_manifest(folder, staged, _STAGED_SHARD)
    finish_swap(folder)
    return store.open_store(folder)


def finish_swap(folder: Path) -> None:
    """Moves a swapped store's files to their usual places. Does nothing if they are there."""
    if not ((staged := _finished(staging_folder(folder))) and (current := _finished(folder))):
        return
    if _is_swapping(current):
        _settle(folder, staged)
    elif current.fingerprint != staged.fingerprint:
        return
    files.remove_folder(staged.folder)


def _finished(folder: Path) -> store.TokenStore | None:
    is_finished = (folder / store.MANIFEST).exists()
    try:
        return store.open_store(folder) if is_finished else None
    except (UnreadableError, LaterFormatError):
        raise
    except UserError:
        return None  # `prepare` writes a damaged manifest again.


def _settle(folder: Path, staged: store.TokenStore) -> None:
    _copy_tokenizer(remote.local_copy(staged.folder / "tokenizer"), folder / "tokenizer")
    (folder / building.JOURNAL).unlink(missing_ok=True)
    for name in files.names_in(folder / "shards"):
        if name != STAGED:
            files.remove_folder(folder / "shards" / name)
    for name in files.names_in(staged.folder / "shards"):
        files.copy_folder(staged.folder / "shards" / name, folder / "shards" / name)
    if (journal := staged.folder / building.JOURNAL).exists():
        files.write_atomically(folder / building.JOURNAL, journal.read_bytes())
        if not files.is_remote(folder):
            swapping.copy_permissions(journal, folder / building.JOURNAL)
    _write_manifest(folder, staged, "")


def _is_swapping(token_store: store.TokenStore) -> bool:
    return any(shard.name.startswith(_STAGED_SHARD) for shard in token_store.shards)


def _copy_tokenizer(new: Path, folder: Path) -> None:
    """Leaves the same files alone, since the folder may be the command's --tokenizer.source."""
    contents = {name: (new / name).read_bytes() for name in files.names_in(new)}
    if any(
        not (folder / n).exists() or (folder / n).read_bytes() != x for n, x in contents.items()
    ):
        with files.atomic_folder(folder) as draft:
            for name, content in contents.items():
                (draft / name).write_bytes(content)


def _write_manifest(folder: Path, staged: store.TokenStore, prefix: str) -> None:
    store.write_manifest(
        folder,
        [dataclasses.replace(shard, name=prefix + shard.name) for shard in staged.shards],
        tokenizer=staged.tokenizer,
        separator=staged.separator,
        sources=staged.sources,
    )
