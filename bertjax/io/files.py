"""Paths, atomic writes that survive a kill, versioned JSON records, and locks on output folders."""

import contextlib
import ctypes
import errno
import fcntl
import hashlib
import json
import os
import secrets
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from bertjax import upgrades
from bertjax.errors import DamagedError, LaterFormatError, UnreadableError, UserError, disk_fault
from bertjax.io import buckets, limits
from bertjax.io.buckets import is_remote as is_remote

_LONGEST_NAME = 200
"""The longest name, in bytes, that `sibling` extends. Most file systems allow 255."""
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_AT_FDCWD, _EXCHANGE = -100, 2
_claims: dict[Path, str | None] = {}
"""The marker of each bucket folder that this process holds, and what it has written there."""
_CLAIMS_LOCK = threading.Lock()
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP)


def local_path(path: str | os.PathLike[str]) -> Path:
    if "://" in str(path):
        raise UserError(f"{path} is a remote address. Here, give a local or a mounted path.")
    return Path(os.path.expanduser(path))  # Unlike pathlib, it takes ~name for a name.


def any_path(path: str | os.PathLike[str]) -> Path:
    """Returns a local path, or a path in a bucket."""
    if is_remote(path):
        return buckets.bucket_path(os.fspath(path))
    if "://" in str(path):
        raise UserError(f"Of remote addresses, only gs:// works. Copy or mount {path}.")
    return local_path(path)


def output_path(out: str, bucket: bool = False) -> Path:
    if not out:
        raise UserError("There is nowhere to write. Give --out FOLDER.")
    return any_path(out) if bucket else local_path(out)


def absolute(path: Path) -> Path:
    return path if is_remote(path) else Path(os.path.realpath(path))


def reason(error: OSError) -> str:
    """Returns an error's cause in words. A bucket's errors have no `strerror`."""
    missing = isinstance(error, FileNotFoundError)
    return error.strerror or ("No such file or directory" if missing else str(error))


def is_missing(error: OSError) -> bool:
    """Whether the error says that there is no such file, and not that reading one failed."""
    return isinstance(error, FileNotFoundError) or error.errno in _NO_SUCH_FILE


def digest(value: Any) -> str:
    """Returns a content hash of any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def to_json(value: Any, indent: int | None = None) -> str:
    """Returns JSON, with null for any number that is not finite."""
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:
        return json.dumps(
            json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent
        )


@contextlib.contextmanager
def atomic_file(path: Path, wait: bool = True) -> Iterator[BinaryIO]:
    """Yields a draft that takes the place and the permissions of `path` only once it is whole.

    Writers of one path take turns. Without `wait`, the second gets a BlockingIOError.
    """
    try:
        with exclusive_file(sibling(path, "partial"), wait) as file:
            draft = Path(file.name)
            copy_permissions(path, draft, also=stat.S_IWUSR)
            yield file
            file.flush()
            os.fsync(file.fileno())
            copy_permissions(path, draft)
            draft.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # These name no file.
            error.filename = str(path)
        raise


def write_atomically(path: Path, content: bytes) -> None:
    if is_remote(path):
        path.write_bytes(content)
        return
    with atomic_file(path) as file:
        file.write(content)


def check_output_file(path: Path, overwrite: bool, inputs: Iterable[str | Path] = ()) -> None:
    """Raises unless a command may write its result to this file."""
    check_inputs_survive([path, sibling(absolute(path), "partial")], inputs)
    if os.path.exists(path) and not path.is_file():
        raise UserError(f"{path} is a folder, a pipe or a device. Give a file's name.")
    if os.path.exists(path) and not overwrite:
        raise UserError(f"{path} exists. Give another name, or --overwrite.")


@contextlib.contextmanager
def output_file(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """Yields the draft of a command's result, and refuses a second writer. Links are followed."""
    target = absolute(path)
    with contextlib.ExitStack() as stack:
        with writing(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                target.stat()  # A name that the system refuses shows before the work.
            file = stack.enter_context(atomic_file(target, wait=False))
        check_output_file(path, overwrite)
        yield file
        check_output_file(path, overwrite)  # Another program may have made it since.


def check_inputs_survive(written: Iterable[Path], inputs: Iterable[str | Path]) -> None:
    """Raises if a file or folder that a command replaces or removes is one of its inputs, holds
    one, or lies in a folder that is one. Links and other spellings of a path count."""
    present = [path for path in written if is_remote(path) or os.path.exists(path)]
    places = [(path, str(absolute(path)).rstrip("/") + "/") for path in present]
    for source in inputs if places else ():
        names = [os.fspath(source)]
        if not is_remote(source):
            if not os.path.exists(local := Path(os.path.expanduser(source))):
                continue
            names = [str(absolute(local)), str(absolute(local.parent) / local.name)]
        names = [os.path.normpath(name).replace("gs:/", "gs://") + "/" for name in names]
        for path, place in places:
            linked = not (is_remote(path) or is_remote(source)) and path.samefile(local)
            if linked or place == names[0]:
                raise UserError(f"{path} is the input {source}. Give another --out.")
            if place.startswith(names[0]) or any(name.startswith(place) for name in names):
                raise UserError(
                    f"Writing {path} would replace or remove the input {source}. Move the input, "
                    "or give another --out."
                )


@contextlib.contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields a local draft that takes the place and the permissions of `folder` only once it is
    whole. Writers of one folder take turns.

    In a bucket the folder is whole once its record is there.
    """
    if is_remote(folder):
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
            confirm_claims()
            buckets.remove_folder(folder)
            buckets.upload_folder(Path(scratch), folder)
        return
    draft = sibling(folder, "partial")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with exclusive_file(sibling(folder, "lock"), wait=True):
        recover_folder(folder)
        delete(draft)
        draft.mkdir()
        try:
            copy_tree_permissions(folder, draft)
            yield draft
            for path in draft.rglob("*"):
                if path.is_file():
                    with path.open("rb") as file:
                        os.fsync(file.fileno())
            copy_tree_permissions(folder, draft)
            replace_folder(draft, folder)
        finally:
            delete(draft)


def check_replaceable(folder: Path) -> None:
    """Raises for an output folder that `atomic_folder` could not swap."""
    if is_remote(folder):
        raise UserError(f"A bucket cannot swap {folder} in one step. Give another --out.")
    if (real := absolute(folder)) == Path.cwd() or os.path.ismount(real):
        raise UserError(
            f"{folder} would be replaced whole, so --out cannot be the working directory or a "
            "mount point. Give a folder inside it."
        )


def remove_folder(folder: Path) -> None:
    """Removes a folder. It is renamed first, so a kill never leaves half of it under its name."""
    if is_remote(folder):
        confirm_claims()
        buckets.remove_folder(folder)
        return
    delete(doomed := sibling(folder, "removed"))
    if folder.exists():
        folder.rename(doomed)
        delete(doomed)


def copy_folder(folder: Path, target: Path) -> None:
    """Copies a folder whose files never change in place, by hard links where there are any."""
    if is_remote(folder):
        confirm_claims()
        buckets.copy_folder(folder, target)
    else:
        shutil.copytree(folder, target, copy_function=link_or_copy)


def names_in(folder: Path) -> list[str]:
    """Returns the names in a folder, or none if it is missing. Unlike a glob, it hides no error."""
    with _reading(folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return sorted(path.name for path in folder.iterdir() if path.name)
    return []


def move_folder(folder: Path, target: Path) -> None:
    if is_remote(folder):
        confirm_claims()
        buckets.copy_folder(folder, target)
        buckets.remove_folder(folder)
    else:
        folder.rename(target)


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_settings(path: Path) -> bytes:
    """Returns the bytes of a config or a vocabulary, within the limit on their size."""
    with _reading(path):
        if not is_remote(path):
            limits.check_settings_file(path)
        return path.read_bytes()


def read_json(path: Path) -> dict[str, Any]:
    return _json_object(read_settings(path), path)


def _json_object(content: bytes, path: Path) -> dict[str, Any]:
    try:
        value = limits.parse_json(content)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save the file as UTF-8.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return value


class _Record(dict[str, Any]):
    """A stored record, in which a missing key is reported as damage."""

    path: Path

    def __missing__(self, key: str) -> None:
        raise DamagedError(f"{self.path} is damaged: it has no {key!r}. Restore it from a copy.")


def write_record(path: Path, kind: str, version: int, body: dict[str, Any]) -> None:
    """Writes a JSON object atomically, with its kind and format version."""
    record = {"format": f"bertjax-{kind}", "version": version, **body}
    write_atomically(path, (to_json(record, indent=2) + "\n").encode())


def read_record(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Reads what `write_record` wrote, in `version` or an earlier one, which is upgraded."""
    with _reading(path):  # With no limit, since a manifest may list millions of files.
        record = _Record(_json_object(path.read_bytes(), path))
    record.path = path
    if record.get("format") != f"bertjax-{kind}" or not isinstance(record.get("version"), int):
        raise UserError(f"{path} does not describe a bertjax {kind}.")
    if record["version"] > version:
        raise LaterFormatError(
            f"{path} has format version {record['version']}, and this bertjax reads up to "
            f"{version}. Upgrade bertjax."
        )
    upgrades.upgrade(record, kind, version, path)
    return record


def is_record(path: Path, kind: str) -> bool:
    try:
        return read_json(path).get("format") == f"bertjax-{kind}"
    except UnreadableError:
        raise  # A caller would take the folder for unused.
    except UserError:
        return False


def marker_of(folder: Path, kind: str) -> Path:
    """Returns the hidden file that shows a folder to be bertjax's output of this kind."""
    return folder / f".bertjax-{kind}"


def mark_folder(folder: Path, kind: str, record: str) -> None:
    """Creates an output folder with its marker. It must be new, empty, or an output of this kind.

    `record` names the file that a finished folder has. An unfinished one has only the marker.
    """
    marker = marker_of(folder, kind)
    if not is_remote(folder):
        with writing(folder):
            recover_folder(absolute(folder))
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give a new or empty folder.")
    # In this order, since another worker may be marking it at this moment.
    used = folder.exists() and (
        buckets.listing(folder) if is_remote(folder) else os.listdir(folder)
    )
    if used and not (marker.exists() or is_record(folder / record, kind)):
        prefix = marker_of(folder, "").name
        found = (f"a bertjax {x.removeprefix(prefix)}" for x in used if x.startswith(prefix))
        raise UserError(
            f"{folder} holds {next(found, 'files')}, and is not a bertjax {kind}. Give a new or "
            "empty folder."
        )
    with writing(folder):
        absolute(folder).mkdir(parents=True, exist_ok=True)  # A link may lead to a new folder.
        if not marker.exists():
            marker.write_bytes(b"")


@contextlib.contextmanager
def claim_folder(folder: Path, kind: str, record: str) -> Iterator[None]:
    """Creates an output folder, and keeps other bertjax processes out of it.

    A bucket has no lock that a dead process would release, so there the latest claim wins. It
    counts only from the first `confirm_claims`, so that a start which is refused stops nobody.
    On a disk, a new folder is removed again if the command is refused before it writes there.
    """
    is_new = not is_remote(folder) and not os.path.exists(folder)
    mark_folder(folder, kind, record)
    marker = marker_of(folder, kind)
    with contextlib.ExitStack() as stack:
        with writing(folder):
            if is_remote(folder):
                stack.callback(_release, marker)
                _claims[marker] = None
            else:
                stack.enter_context(filelock.FileLock(marker.with_suffix(".lock"), blocking=False))
        try:
            yield
        except UserError:
            if is_new:
                _remove_if_unused(absolute(marker))
            raise


def _remove_if_unused(marker: Path) -> None:
    """Removes a folder that holds only its marker and its lock."""
    with contextlib.suppress(OSError):
        if (held := {*marker.parent.iterdir()}) <= {marker, marker.with_suffix(".lock")}:
            for path in held:
                path.unlink()
            marker.parent.rmdir()


def confirm_claims() -> None:
    """Raises if another process has claimed one of our bucket folders. Call it before writing."""
    with _CLAIMS_LOCK:
        for marker, token in list(_claims.items()):
            if token is None:
                marker.write_text(token := secrets.token_hex(8))
                _claims[marker] = token
            elif not marker.exists() or marker.read_text() != token:
                raise UserError(
                    f"Another bertjax process has taken over {marker.parent}, so this one stops."
                )


def _release(marker: Path) -> None:
    with _CLAIMS_LOCK:
        _claims.pop(marker, None)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = UserError if is_missing(error) else UnreadableError
        raise kind(f"Cannot read {path}: {reason(error)}.") from None


@contextlib.contextmanager
def writing(folder: Path | str) -> Iterator[None]:
    """Turns a failure to write or to take a lock into a UserError that names the folder."""
    try:
        yield
    except (filelock.Timeout, BlockingIOError):
        raise UserError(f"Another bertjax process is writing to {folder}.") from None
    except OSError as error:
        cause = disk_fault(error) or f"{reason(error)}."
        raise UserError(f"Cannot write to {folder}: {cause}") from None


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
