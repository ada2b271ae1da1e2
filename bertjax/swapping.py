"""The system calls that replace a local file or folder whole: locks, renames and permissions."""

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_LONGEST_NAME = 200
"""Bytes. Most file systems allow 255, and a sibling's name is longer than the original."""
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_AT_FDCWD, _EXCHANGE = -100, 2


def sibling(path: Path, purpose: str) -> Path:
    """Returns the hidden path beside `path` that serves as its draft, its lock or the like."""
    name = os.fsencode(path.name)
    stem = path.name if len(name) <= _LONGEST_NAME else hashlib.sha256(name).hexdigest()
    return path.with_name(f".{stem}.{purpose}")


@contextlib.contextmanager
def exclusive_file(path: Path, wait: bool) -> Iterator[BinaryIO]:
    """Yields an empty file that no other writer holds, and removes it unless it was renamed.

    Without `wait`, raises BlockingIOError if another writer holds it. A kill frees the lock.
    """

    def create(name: str, flags: int) -> int:
        return os.open(name, flags & ~os.O_TRUNC | os.O_NOFOLLOW, 0o666)

    while True:
        with open(path, "wb", opener=create) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                if ".unlocked-" not in path.name:  # A name of its own keeps writers apart too.
                    path.unlink(missing_ok=True)
                    path = path.with_suffix(f".unlocked-{secrets.token_hex(8)}{path.suffix}")
                    continue
            if not _is_at(file, path):
                continue  # The writer before has renamed or removed it.
            try:
                file.truncate()
                yield file
            finally:
                if _is_at(file, path):
                    path.unlink()
            return


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def copy_permissions(old: Path, new: Path, also: int = 0) -> None:
    """Gives `new` the owner, mode and access list of `old`, as far as the system allows, and the
    mode bits `also`. Does nothing if there is no `old`."""
    try:
        status = old.stat()
    except (FileNotFoundError, NotADirectoryError):
        return
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(new, owner, group)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            access = "system.posix_acl_access"
            os.setxattr(new, access, os.getxattr(old, access))
    with contextlib.suppress(OSError):  # A mounted bucket has no modes.
        new.chmod(stat.S_IMODE(status.st_mode) | also)


def copy_tree_permissions(old: Path, new: Path) -> None:
    """Copies permissions to each path in `new` from its namesake in `old`. Folders stay writable
    for their owner, who could otherwise not move or delete them."""
    for path in (new, *new.rglob("*")):
        copy_permissions(old / path.relative_to(new), path, stat.S_IRWXU * path.is_dir())


def replace_folder(draft: Path, folder: Path) -> None:
    """Gives the draft the folder's name, and deletes the old folder afterwards.

    Where the file system cannot exchange two names in one step, as on NFS, a kill between two
    renames leaves the old folder whole under a hidden name, for `recover_folder`.
    """
    if not os.path.lexists(folder):
        draft.rename(folder)
    elif _exchange(draft, folder):
        delete(draft)
    else:
        delete(aside := sibling(folder, "replaced"))
        try:
            folder.rename(aside)
            draft.rename(folder)
        finally:
            recover_folder(folder)
        # Under this name, half a folder would be recovered.
        aside.rename(draft)
        delete(draft)


def recover_folder(folder: Path) -> None:
    """Puts back a folder that a killed `replace_folder` had moved aside."""
    if not os.path.lexists(folder) and os.path.lexists(aside := sibling(folder, "replaced")):
        aside.rename(folder)


def _exchange(one: Path, other: Path) -> bool:
    """Swaps two names in one step, and returns whether that worked. Python has no such call."""
    system, first, second = ctypes.CDLL(None), os.fsencode(one), os.fsencode(other)
    if hasattr(system, "renameat2"):  # Linux
        return system.renameat2(_AT_FDCWD, first, _AT_FDCWD, second, _EXCHANGE) == 0
    return hasattr(system, "renamex_np") and system.renamex_np(first, second, _EXCHANGE) == 0


def delete(folder: Path) -> None:
    """Deletes a folder if there is one. Of a link, only the link goes."""
    if folder.is_symlink():
        folder.unlink()
    shutil.rmtree(folder, ignore_errors=True)


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
